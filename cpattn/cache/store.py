"""What an `InferenceParams` holds: the page table, this rank's pools, and the current step."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cpattn_kernels.indexing.ranges import cdiv
from cpattn_kernels.indexing.rows import Rows
from cpattn_kernels.runtime import uploads

from ..distributed import agreement
from ..distributed.group_spec import GroupSpec
from ..distributed.sharding import Sharding
from ..sequence.layout import of_runs
from ..utils import limits
from .pages import PageTable, Step
from .tokens import TokenTables


class KeyFormat(NamedTuple):
    dtype: torch.dtype
    heads: int
    k_dim: int
    v_dim: int


@dataclass
class Layer:
    k: Tensor  # `[1, this rank's rows, kv_heads, dim]`
    v: Tensor
    step: int = 0  # the last that it has stored
    is_captured: bool = False  # whether a CUDA graph runs it, so that the host no longer sees which steps it stores


class Store:
    """It takes its process group and device from the first attention call that uses it."""

    def __init__(self, table: PageTable, key_format: KeyFormat, most_sequences: int, longest: int) -> None:
        self.table = table
        self.layers: dict[int, Layer | None] = {}  # `None` until the device is known
        self.group_spec: GroupSpec | None = None
        self._device: torch.device | None = None
        self._format = key_format
        self._most_sequences = most_sequences
        self._longest = longest
        self._step: Step | None = None
        self._tokens: TokenTables | None = None

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "team" in state:  # a pickle of 53f05df
            state["group_spec"] = state.pop("team")
        vars(self).update(state)

    @property
    def step(self) -> Step:
        if self._step is None:
            raise ValueError("call inference_params.pre_step({sequence id: new tokens}) before each call of the model")
        return self._step

    @property
    def rank(self) -> int:
        return 0 if self.group_spec is None else self.group_spec.rank()

    def go_on_from(
        self,
        layers: dict[int, Layer | None],
        step: Step | None,
        group_spec: GroupSpec | None,
        device: torch.device | None,
    ) -> None:
        """For a cache that an earlier release pickled."""
        self.layers, self._step, self.group_spec, self._device = layers, step, group_spec, device

    def advance(self, new: Mapping[Hashable, int]) -> None:
        if self._tokens is not None:
            uploads.refuse_if_capturing(self._tokens.device)
        self._step = self.table.advance(new)
        if self._tokens is not None:
            self._tokens.announce(self._step)

    def reset(self) -> None:
        self.advance({})
        self._step = None

    def allocate(self, number: int) -> None:
        """A layer's pools, as soon as the device is known."""
        self.layers.setdefault(number, None)
        if self._device is None or self.layers[number] is not None:
            return
        rows = cdiv(self.table.count, self.table.ranks) * self.table.size
        dtype, heads, k_dim, v_dim = self._format
        with torch.inference_mode(False):  # so that it can be written in either mode
            k = torch.empty(1, rows, heads, k_dim, dtype=dtype, device=self._device)
            v = torch.empty(1, rows, heads, v_dim, dtype=dtype, device=self._device)
        self.layers[number] = Layer(k, v)

    def _settle(self, device: torch.device, group_spec: GroupSpec | None, ranks: int) -> None:
        """`group_spec` is `None` for the known one."""
        if self._device is None:
            self._device, self.group_spec, self.table.ranks = device, group_spec, ranks
            for waiting in self.layers:
                self.allocate(waiting)
        known_groups = None if self.group_spec is None else self.group_spec.group_names
        if device != self._device or (group_spec is not None and group_spec.group_names != known_groups):
            raise ValueError("the cache was first used on another device or group of ranks; make a new one")

    def layer_for(self, number: int, k: Tensor, v: Tensor, group_spec: GroupSpec | None, ranks: int) -> Layer:
        """The layer's memory, after refusing a call that does not fit it."""
        step = self.step
        given = k.dtype, k.shape[-2], k.shape[-1], v.shape[-1]
        if given != self._format:
            raise ValueError(
                f"the cache's dtype, num_heads_kv and head dims are {tuple(self._format)}, but the keys' are {given}"
            )
        self._settle(k.device, group_spec, ranks)
        self.allocate(number)
        layer = self.layers[number]
        assert layer is not None
        if layer.is_captured:
            return layer
        if layer.step == step.number:
            raise ValueError(
                f"layer {number} has already run in this step. Call pre_step before each call of the model, "
                "and give each DotProductAttention its own layer_number."
            )
        if layer.step != step.number - 1 and any(step.past_counts):
            raise ValueError(f"layer {number} missed a step, so it lacks tokens; run every layer after each pre_step")
        return layer

    def token_tables(self, device: torch.device) -> TokenTables:
        """Made at the first decoding step. From then on, `advance` keeps them current."""
        if self._tokens is None:
            tables = TokenTables(
                rank=self.rank,
                ranks=self.table.ranks,
                page_size=self.table.size,
                slots=self._most_sequences,
                pages_per_slot=min(cdiv(self._longest, self.table.size), self.table.count),
                device=device,
            )
            tables.announce(self.step)
            self._tokens = tables
        return self._tokens

    def _find_keys(self) -> tuple[Rows, Sharding | None]:
        step, ranks = self.step, self.table.ranks
        limits.check("the step's sequences together", int(step.lengths.sum()), "tokens")
        held = step.held(self.rank, ranks)
        rows = Rows(held.row, held.row + held.stop - held.start)
        if self.group_spec is None:
            return rows, None
        owners, pages = step.runs(ranks)
        return rows, Sharding(self.group_spec, self.rank, of_runs(pages.stop - pages.start, owners, ranks), None)

    def keys(self) -> tuple[Rows, Sharding | None]:
        """This rank's rows of all sequences laid end to end, and the sharding of those."""
        return self.step.derive("keys", self._find_keys)

    def shared_fields(self) -> agreement.Fields:
        step = self.step
        arrays = {"new tokens": step.new, "cached tokens": step.past, "pages": step.pages}
        return step.derive("fields", lambda: {f"the step's {name}": agreement.short(x) for name, x in arrays.items()})
