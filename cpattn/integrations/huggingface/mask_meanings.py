"""cpattn knows the mask functions of transformers by name. Sample pairs show that each still means what it did.

A function is tried on the CPU, with samples in place of the tensors and functions that it holds.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from types import CellType, FunctionType
from typing import Any

import numpy as np
import torch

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
    "mask_functions": (_first, _second),
    "mask_function": _first,
    "packed_sequence_mask": _DOCUMENTS,
    "position_ids": _POSITIONS,
    "block_sequence_ids": _BLOCKS,
    "left_padding": _PADDING,
}
# From the batch row, the query, the key, and the one number that the function holds.
_MEANINGS: dict[str, Callable[..., Any]] = {
    "and_masks": lambda b, q, kv, _: _first(b, 0, q, kv) & _second(b, 0, q, kv),
    "or_masks": lambda b, q, kv, _: _first(b, 0, q, kv) | _second(b, 0, q, kv),
    "remap_positions_for_packed_sequence": lambda b, q, kv, _: _first(b, 0, _POSITIONS[b, q], _POSITIONS[b, kv]),
    "packed_sequence_mask_function": lambda b, q, kv, _: _DOCUMENTS[b, q] == _DOCUMENTS[b, kv],
    "bidirectional_mask_function": lambda b, q, kv, _: q >= 0,
    "causal_mask_function": lambda b, q, kv, _: kv <= q,
    "sliding_window_overlay": lambda b, q, kv, window: q - kv < window,
    "sliding_window_bidirectional_overlay": lambda b, q, kv, window: abs(q - kv) <= window,
    "chunked_overlay": lambda b, q, kv, size: (q - _PADDING[b]) // size == (kv - _PADDING[b]) // size,
    "blockwise_overlay": lambda b, q, kv, _: (_BLOCKS[b, q] == _BLOCKS[b, kv]) & (_BLOCKS[b, q] >= 0),
}
_passed: set[tuple[Any, ...]] = set()


def _with_samples(function: Any) -> Callable[..., Any]:
    cells = []
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        sample = _SAMPLES.get(name)
        sample = torch.from_numpy(sample) if isinstance(sample, np.ndarray) else sample
        cells.append(cell if sample is None else CellType(sample))
    return FunctionType(function.__code__, function.__globals__, None, function.__defaults__, tuple(cells))


def _means(function: Any, maker: str, held: Mapping[str, Any]) -> bool:
    size = held.get("sliding_window", held.get("chunk_size", 1))
    tokens = np.arange(_TOKENS)
    if not any(getattr(_SAMPLES.get(name), "ndim", 0) == 2 for name in held):  # it takes any position
        edges = np.array([0, size, 2 * size, 2**10, 2**20])
        tokens = (edges[:, None] + np.arange(-3, 6)).ravel().clip(min=0)
    b, h, q, kv = np.meshgrid(np.arange(2), np.arange(2), tokens, tokens, indexing="ij")
    shown = _with_samples(function)(*map(torch.from_numpy, (b, h, q, kv)))
    return np.array_equal(shown.numpy(), _MEANINGS[maker](b, q, kv, size))


def check(function: Any, maker: str, held: Mapping[str, Any]) -> None:
    """`maker` is the function that made it, and `held` is its closure."""
    others = [x for name, x in held.items() if name not in _SAMPLES]
    key = function.__code__, *others
    is_constant = all(type(x) is int for x in others)
    if maker not in _MEANINGS or (is_constant and key in _passed):
        return
    refusal = NotImplementedError(
        f"the model's mask uses a {maker} that does not show the pairs which cpattn knows by that name; "
        "undo the patch that changed it, or install a transformers that cpattn was tested with"
    )
    try:
        is_same = _means(function, maker, held)
    except (IndexError, TypeError, ValueError, RuntimeError, AttributeError) as error:
        raise refusal from error
    if not is_same:
        raise refusal
    if is_constant:
        _passed.add(key)
