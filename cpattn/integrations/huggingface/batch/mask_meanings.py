"""cpattn knows the mask functions of transformers by name. Sample pairs show that each still means what it did.

A function is tried on the CPU, with samples in place of the tensors and functions that it holds.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from .. import internals

_TOKENS = 12  # of the samples
_DOCUMENTS = np.array([[0, 0, 0, 1, 1, 1, 1, 1, 2, 3, 3, 3], [0] * 5 + [1] * 7])
_POSITIONS = np.array([[0, 1, 2, 0, 1, 2, 3, 4, 0, 0, 1, 2], [*range(5), *range(7)]])
_BLOCKS = np.array([[-1, -1, 0, 0, 0, -1, 1, 1, 2, 2, -1, 0], [0] * 3 + [-1] * 6 + [1] * 3])
_PADDING = np.array([0, 3])


def _first(b: Any, h: Any, q: Any, kv: Any) -> Any:
    return (q + 2 * kv + b) % 3 != 0


def _second(b: Any, h: Any, q: Any, kv: Any) -> Any:
    return (q // 2 + kv) % 2 == 0


_SAMPLES: dict[str, Any] = {
    "parts": (_first, _second),
    "inner": _first,
    "documents": _DOCUMENTS,
    "positions": _POSITIONS,
    "blocks": _BLOCKS,
    "padding": _PADDING,
}
# From the batch row, the query, the key, and the one number that the function holds.
_MEANINGS: dict[str, Callable[..., Any]] = {
    "and": lambda b, q, kv, _: _first(b, 0, q, kv) & _second(b, 0, q, kv),
    "or": lambda b, q, kv, _: _first(b, 0, q, kv) | _second(b, 0, q, kv),
    "within documents": lambda b, q, kv, _: _first(b, 0, _POSITIONS[b, q], _POSITIONS[b, kv]),
    "documents": lambda b, q, kv, _: _DOCUMENTS[b, q] == _DOCUMENTS[b, kv],
    "full": lambda b, q, kv, _: q >= 0,
    "causal": lambda b, q, kv, _: kv <= q,
    "window": lambda b, q, kv, window: q - kv < window,
    "window on both sides": lambda b, q, kv, window: abs(q - kv) <= window,
    "chunks": lambda b, q, kv, size: (q - _PADDING[b]) // size == (kv - _PADDING[b]) // size,
    "blocks": lambda b, q, kv, _: (_BLOCKS[b, q] == _BLOCKS[b, kv]) & (_BLOCKS[b, q] >= 0),
}
_passed: set[tuple[Any, ...]] = set()


def _means(function: Any, kind: str, held: Mapping[str, Any]) -> bool:
    size = held.get("size", 1)
    tokens = np.arange(_TOKENS)
    if not any(getattr(_SAMPLES.get(name), "ndim", 0) == 2 for name in held):  # it takes any position
        edges = np.array([0, size, 2 * size, 2**10, 2**20])
        tokens = (edges[:, None] + np.arange(-3, 6)).ravel().clip(min=0)
    b, h, q, kv = np.meshgrid(np.arange(2), np.arange(2), tokens, tokens, indexing="ij")
    samples = {name: torch.from_numpy(x) if isinstance(x, np.ndarray) else x for name, x in _SAMPLES.items()}
    shown = internals.mask_holding(function, samples)(*map(torch.from_numpy, (b, h, q, kv)))
    return np.array_equal(shown.numpy(), _MEANINGS[kind](b, q, kv, size))


def _refusal(maker: str) -> NotImplementedError:
    return NotImplementedError(
        f"the model's mask uses a {maker} that does not show the pairs which cpattn knows by that name; "
        f"undo the patch that changed it, or {internals.cure('transformers')}"
    )


def check(function: Any, opened: internals.OpenedMask) -> None:
    maker, kind, held = opened
    others = [x for name, x in held.items() if name not in _SAMPLES]
    key = function.__code__, *others
    is_constant = all(type(x) is int for x in others)
    if kind is None or (is_constant and key in _passed):
        return
    try:
        is_same = _means(function, kind, held)
    except (IndexError, TypeError, ValueError, RuntimeError, AttributeError) as error:
        raise _refusal(maker) from error
    if not is_same:
        raise _refusal(maker)
    if is_constant:
        _passed.add(key)
