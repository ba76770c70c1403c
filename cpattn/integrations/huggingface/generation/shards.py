"""What a model's layers meet while it generates: the prompts' shard, which keeps what they need, and a token's."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn.functional import pad

from cpattn_kernels.indexing.ranges import Ints

from ....recurrent import decoding
from ....recurrent.functional import causal_conv1d, layer_of
from ....sequence.mask import Mask
from ....utils.torch_state import untraced
from ..batch.masks import Edges, Function, edges_of
from ..batch.placement import InOneRow
from ..batch.shard import Shard
from ..batch.structure import Structure
from ..batch.whole import WholeCall, WholeShard
from .keys import Keys
from .visible import VisibleKeys


class State:
    """That of a scan, or the latest inputs of a convolution, for each row. Every rank has it whole."""

    def __init__(self, x: Tensor) -> None:
        self.x = x

    @property
    def tensors(self) -> list[Tensor]:
        return [self.x]

    def reorder(self, rows: Tensor) -> None:
        self.x = self.x.index_select(0, rows.to(self.x.device))


def _distinct(k: Tensor, v: Tensor) -> list[Tensor]:
    return [k] if v is k else [k, v]


def _as_key(latent: Tensor, k_rope: Tensor) -> Tensor:
    return torch.cat([latent, k_rope], dim=2)[:, :, None]


class PromptShard(WholeShard):
    """This rank's part of the prompts.

    Attributes:
        kept_by_layers: For each call of attention or of a recurrence, in their order.
    """

    placement: InOneRow

    def __init__(self, structure: Structure, call: WholeCall, made: Any) -> None:
        if structure.has_holes or not structure.real[:, -1].all():
            raise ValueError(
                "huggingface.generate takes prompts that are padded on the left; set padding_side='left', "
                "and pass attention_mask if a prompt has the padding token in it"
            )
        if (structure.starts.sum(axis=1) > 1).any():
            raise ValueError("the position_ids of a prompt restart; give each prompt a row of its own")
        super().__init__(structure, call, made)
        self.kept_by_layers: list[Keys | State] = []
        self._by_memory: dict[Any, Keys] = {}

    @untraced
    def attend(self, q: Tensor, k: Tensor, v: Tensor, mask: Mask, **options: Any) -> Tensor:
        memory = tuple((StorageWeakRef(x.untyped_storage()), x.storage_offset(), x.shape) for x in (k, v))
        if memory not in self._by_memory:  # as in Gemma 4, a layer may take an earlier one's keys
            self._by_memory[memory] = Keys(_distinct(k, v), v.shape[3])
        self.kept_by_layers.append(self._by_memory[memory])
        return super().attend(q, k, v, mask, **options)

    @untraced
    def attend_to_latent(self, q: Tensor, parts: tuple[Tensor, Tensor, Tensor], mask: Mask, **options: Any) -> Tensor:
        latent, k_rope, _ = parts
        self.kept_by_layers.append(Keys([_as_key(latent, k_rope)], latent.shape[2]))
        return super().attend_to_latent(q, parts, mask, **options)

    @untraced
    def recur(self, layer: Callable[..., Tensor], per_token: Mapping[str, Tensor], **others: Any) -> Tensor:
        described = layer_of(layer, {**per_token, **others})
        if layer is causal_conv1d:
            width = others["weight"].shape[1]
            latest = self.placement.gather_last(described.per_token[0], width)
            out, state = super().recur(layer, per_token, **others), pad(latest, (0, 0, width - latest.shape[1], 0))
        else:
            out, state = decoding.scan_prompts(described, self.with_padding, self.sharding, self.placement.cp)
        self.kept_by_layers.append(State(state))
        return out


class PromptCall(WholeCall):
    def _new_shard(self, structure: Structure, made: Any) -> WholeShard:
        return PromptShard(structure, self, made)


class TokenShard(Shard):
    """One new token in each row, which every rank has. Its masks are `Edges`.

    `cache_size` is the most keys that transformers' own cache would show a layer. In Moshi only that makes the window.

    Attributes:
        column: That of the running token, in the padded batch.
    """

    def __init__(self, prompts: PromptShard, cache_size: int | None) -> None:
        self.for_others = prompts.for_others
        self.kept_by_layers = prompts.kept_by_layers
        self.first_real: Ints = prompts.structure.real.argmax(axis=1)
        self.column = prompts.structure.shape[1] - 1
        self._placement, self._cache_size = prompts.placement, cache_size
        self._visible: dict[Edges, VisibleKeys] = {}
        self._waiting: Iterator[Keys | State] = iter(())
        self._handed: Edges | None = None

    def advance(self) -> None:
        self.column += 1
        self._waiting, self._handed = iter(self.kept_by_layers), None

    def hand_over(self, made: Any) -> None:
        self._handed = made.resolve()

    def own_places(self) -> Ints:
        return np.array([self.column])

    def mask(self, function: Function) -> Any:
        """An image's tokens see each other, but a new token is in none."""
        return self._handed or edges_of(function)._replace(blocks=None)

    def _next(self, kind: type) -> Any:
        kept = next(self._waiting, None)
        if not isinstance(kept, kind):
            raise NotImplementedError(
                "the model runs other layers for a new token than for the prompt; use model.generate"
            )
        return kept

    def _attend(self, q: Tensor, arriving: Sequence[Tensor], edges: Edges, options: Mapping[str, Any]) -> Tensor:
        if edges.window is None and self._cache_size is not None:
            edges = edges._replace(window=(self._cache_size - 1, -1))
        if edges not in self._visible:
            self._visible[edges] = VisibleKeys(self._placement, self.first_real, edges)
        keys, visible = self._next(Keys), self._visible[edges]
        if visible.column < self.column:
            visible.advance(self.column)
        keys.add(arriving, visible)
        return keys.attend(q, visible, **options)

    @untraced
    def attend(self, q: Tensor, k: Tensor, v: Tensor, mask: Any, **options: Any) -> Tensor:
        return self._attend(q, _distinct(k, v), mask, options)

    @untraced
    def attend_to_latent(self, q: Tensor, parts: tuple[Tensor, Tensor, Tensor], mask: Any, **options: Any) -> Tensor:
        """In the absorbed form, so that no key is expanded."""
        latent, k_rope, up_proj = parts
        plain_dim = q.shape[3] - k_rope.shape[2]
        to_keys, to_values = up_proj.to(q.dtype).unflatten(0, (q.shape[2], -1)).tensor_split([plain_dim], dim=1)
        absorbed = torch.cat([torch.einsum("bthd,hdl->bthl", q[..., :plain_dim], to_keys), q[..., plain_dim:]], dim=3)
        options["scale"] = q.shape[3] ** -0.5 if options.get("scale") is None else options["scale"]
        out = self._attend(absorbed, [_as_key(latent, k_rope)], mask, options)
        return torch.einsum("bthl,hdl->bthd", out, to_values).contiguous()

    @untraced
    def recur(self, layer: Callable[..., Tensor], per_token: Mapping[str, Tensor], **others: Any) -> Tensor:
        state, step = self._next(State), decoding.convolve_token if layer is causal_conv1d else decoding.scan_token
        out, state.x = step(layer_of(layer, {**per_token, **others}), state.x)
        return out
