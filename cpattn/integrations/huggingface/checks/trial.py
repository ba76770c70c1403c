"""Trying a model on eight tokens, whole and in parts, to learn whether splitting its input is exact."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from .. import quirks, zero
from ..batch.masks import Function, edges_of
from ..batch.shard import running
from ..batch.structure import IGNORED, Structure
from ..quirks import Numbering
from .keywords import meant_for_others

_LENGTH = 8
_PARTS = ([5, 2, 7, 0, 3], [1, 4, 6])  # of unlike lengths, and with unlike numbers of labels
_LABELS = ([3, 9, IGNORED, 4, 12, IGNORED, 1, 7], [5, 2, 8, 6, IGNORED, 11, 3, IGNORED])


def can_run_alone(model: nn.Module) -> bool:
    are_plain = all(type(weight.data) is Tensor and not weight.is_meta for weight in model.parameters())
    return are_plain and not zero.is_partitioned(model)


class OwnValue:
    """Stands in for attention and recurrent layers: each token's result depends on its own inputs alone."""

    highest_position = _LENGTH - 1
    position_ids: Tensor | None = None
    for_others: frozenset[str] = frozenset()

    def mask(self, function: Function) -> None:
        edges_of(function)  # for its refusals

    def attend(self, q: Tensor, k: Tensor, v: Tensor, mask: None, **options: Any) -> Tensor:
        k, v = (x.repeat_interleave(q.shape[2] // x.shape[2], 2) for x in (k, v))
        return (v * (1 + (q + k).mean(3, keepdim=True).tanh())).contiguous()

    def attend_to_latent(self, q: Tensor, parts: tuple[Tensor, Tensor, Tensor], mask: None, **options: Any) -> Tensor:
        latent, k_rope, up_proj = parts
        expanded = torch.nn.functional.linear(latent, up_proj).unflatten(2, (q.shape[2], -1))
        plain, v = expanded.tensor_split([q.shape[3] - k_rope.shape[2]], dim=3)
        return self.attend(q, torch.cat([plain, k_rope[:, :, None].expand(*q.shape[:3], -1)], dim=3), v, mask)

    def recur(self, layer: Callable[..., Tensor], per_token: Mapping[str, Tensor], **others: Any) -> Tensor:
        first = next(iter(per_token.values()))  # the result is like it
        total = torch.stack([x.flatten(2).mean(2) for x in per_token.values()]).sum(0)
        return (first.movedim((0, 1), (-2, -1)) * (1 + torch.tanh(total))).movedim((-2, -1), (0, 1)).to(first.dtype)


class Trial:
    """`forward` is that of `model` or of its backbone, without cpattn's wrapper."""

    def __init__(self, model: Any, forward: Callable[..., Any]) -> None:
        self._model = model
        self._forward = forward
        self._shard = OwnValue()
        weight = model.get_input_embeddings().weight
        self._device = weight.device
        self.tokens = (torch.arange(_LENGTH, device=weight.device)[None] + 11) % zero.shape_of(weight)[0]
        self.numbering: Numbering = quirks.by_place
        self._rows = list(range(_LENGTH))  # those of the running call
        self._is_half = weight.element_size() <= 2 or torch.is_autocast_enabled(weight.device.type)

    @contextmanager
    def evaluating(self, for_others: frozenset[str] = frozenset()) -> Iterator[None]:
        modes = {module: module.training for module in self._model.modules()}
        try:
            for module in modes:
                module.training = False
            # Casts that autocast keeps from a call without gradients would have none later.
            is_cast = torch.is_autocast_enabled(self._device.type)
            casts = torch.autocast(self._device.type, enabled=is_cast, cache_enabled=False)
            self._shard.for_others = for_others
            with torch.no_grad(), casts, running(self._shard):
                yield
        finally:
            for module, mode in modes.items():
                module.training = mode

    def run(self, rows: list[int] | None, keywords: Mapping[str, Any]) -> Any:
        """On some of the tokens at their positions, or on all with the model's own positions."""
        self._rows = rows or list(range(_LENGTH))
        whole = {"input_ids": self.tokens, "attention_mask": torch.ones_like(self.tokens), **keywords}
        if rows is not None:
            whole["position_ids"] = self.numbering(self._model, self.tokens, whole["attention_mask"])
        part = {name: x[:, self._rows] if isinstance(x, Tensor) else x for name, x in whole.items()}
        self._shard.position_ids = part.get("position_ids")
        return self._forward(**part, use_cache=False)

    def _per_token(self, rows: list[int] | None, **keywords: Any) -> Tensor:
        results = self.run(rows, keywords)
        results = results.values() if isinstance(results, Mapping) else results
        results = [results] if isinstance(results, Tensor) else results
        return next(x for x in results if isinstance(x, Tensor) and x.ndim)[0].float()  # a router's loss comes first

    def _are_apart(self, first: Tensor, second: Tensor) -> bool:
        return bool((first - second).norm() > (2e-2 if self._is_half else 1e-4) * first.norm())

    def why_not_numbered_by(self, numbering: Numbering) -> str | None:
        """On a row that begins with padding."""
        real = (torch.arange(_LENGTH, device=self._device) >= 3)[None].long()
        given = numbering(self._model, self.tokens, real)
        with self.evaluating():
            own = self._per_token(None, attention_mask=real)
            numbered = self._per_token(None, attention_mask=real, position_ids=given)
        return (
            "it numbers its tokens in a way that cpattn does not know"
            if self._are_apart(own[3:], numbered[3:])
            else None
        )

    def why_not_per_token(self, with_any_numbering: bool = False) -> str | None:
        """Apart from attention, a token's result must depend only on the token and its position."""
        rows = _PARTS[0]
        try:
            for numbering in quirks.numberings_of(self._model) if with_any_numbering else ():
                if (reason := self.why_not_numbered_by(numbering)) is None:
                    self.numbering = numbering
                    break
            if with_any_numbering and reason is not None:
                return reason
            with self.evaluating():
                whole, part = self._per_token(None), self._per_token(rows)
        except NotImplementedError as error:
            return str(error)
        except (AttributeError, TypeError, IndexError, ValueError) as error:
            return f"a trial call on eight tokens of text failed with {type(error).__name__}: {error}"
        if whole.ndim < 2 or (len(whole), len(part)) != (_LENGTH, len(rows)):
            return "its head pools the sequence, of which a rank has only a part; use huggingface.parallelize"
        if self._are_apart(whole[rows], part):
            return "it mixes tokens outside attention, or its positions are not position_ids that count from 0"
        return None

    def spreads_nan(self) -> bool:
        """Whether a NaN in the first token reaches another. It shows a recurrence, however weak it is untrained."""

        def poison(module: nn.Module, inputs: Any, embedded: Tensor) -> Tensor:
            return embedded.index_fill(1, self.tokens.new_zeros(1), torch.nan)

        with self.evaluating(), self._model.get_input_embeddings().register_forward_hook(poison):
            return bool(self._per_token(None)[1:].isnan().any())

    def _telling_logits(self, module: nn.Module, inputs: Any, logits: Tensor) -> Tensor:
        """An untrained model's loss hardly depends on its labels. That of these logits does."""
        if logits.shape[:-1] != (1, len(self._rows)):
            return logits
        table = torch.randn(_LENGTH, logits.shape[-1], generator=torch.Generator().manual_seed(0), device="cpu")
        return 4 * table[None, self._rows].to(logits.device)

    def _has_exact_loss(self, labels: Tensor, others: Mapping[str, Any], is_shifted: bool) -> bool:
        given = {"labels": labels, "shift_labels": labels} if is_shifted else {"labels": labels}
        whole = self.run(None, {**others, **given})
        shifted = Structure({"input_ids": self.tokens, **given}).shifted_labels(given)
        assert shifted is not None
        count = float((shifted != IGNORED).sum())
        sharded = {**others, "labels": shifted, "shift_labels": shifted, "num_items_in_batch": count}
        whole, *parts = (_loss_of(result) for result in (whole, *(self.run(rows, sharded) for rows in _PARTS)))
        if whole is None:  # the caller computes it
            return True
        tolerance = 5e-3 if self._is_half else 1e-5
        return bool((sum(parts) - whole).abs() <= tolerance * whole.abs())

    def why_not_its_loss(self, others: Mapping[str, Any], is_shifted: bool) -> str | None:
        """With the keywords of `shard_batch`, the parts' losses must add up to the whole's.

        `others` are a real call's further keywords, and `is_shifted` tells whether its batch had `shift_labels`.
        """
        first_tokens = torch.arange(_LENGTH)
        others = {name: x[:1, first_tokens % x.shape[1]] if isinstance(x, Tensor) else x for name, x in others.items()}
        head = self._model.get_output_embeddings()
        classes = getattr(self._model.config, "num_labels", 2) if head is None else self.tokens.max() + 1
        with self.evaluating(meant_for_others(self._model, others)), ExitStack() as stack:
            if head is not None:
                stack.enter_context(head.register_forward_hook(self._telling_logits))
            for row in _LABELS:
                labels = torch.tensor([row], device=self._device)
                try:
                    is_exact = self._has_exact_loss(labels.where(labels < 0, labels % classes), others, is_shifted)
                except NotImplementedError:
                    raise
                except (TypeError, IndexError, ValueError, RuntimeError) as error:
                    return f"a trial of its loss, with a label for each token, failed: {error}"
                if not is_exact:
                    return (
                        "its loss is not a sum over next tokens that heeds shift_labels and num_items_in_batch, "
                        "so the ranks' losses would not add up to it"
                    )
        return None


def _loss_of(result: Any) -> Any:
    first = result.get("loss") if isinstance(result, Mapping) else result if isinstance(result, Tensor) else result[0]
    return first.float() if isinstance(first, Tensor) and first.ndim == 0 else None
