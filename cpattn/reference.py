"""The oracle: plain two-pass attention. It shares no code with the bands, the planner or the backends."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import reduce
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from cpattn_kernels.reference import dense_attention

from .cache.params import InferenceParams
from .sequence.mask import Mask, combination_of, has_tree, is_derived, regions_of, tree_of

MaskFunction = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]


def _spans(documents: Any, boundaries: Any) -> Any:
    """For each batch row, or once for all, the `(start, stop)` of each document."""
    if documents is None:
        return None if boundaries is None else [list(pairwise(boundaries))]
    is_one_list = all(len(each) and isinstance(each[0], int) for each in documents)
    return [documents] if is_one_list else documents


def _documents(mask: Mask, q_len: int, kv_len: int) -> tuple[int, Iterator[tuple[int, slice, slice, Tensor]]]:
    """The mask's batch rows, and each document's row, queries, keys, and the key on each query's diagonal."""
    queries = _spans(mask.documents, mask.cu_seqlens)
    keys = _spans(mask.documents_kv, mask.cu_seqlens_kv) or queries or [[(0, kv_len)]]
    queries = queries or [[(0, q_len)]]

    def walk() -> Iterator[tuple[int, slice, slice, Tensor]]:
        for row, spans in enumerate(zip(queries, keys, strict=True)):
            for (q0, q1), (k0, k1) in zip(*spans, strict=True):
                if q1 > q_len or k1 > kv_len:
                    raise ValueError(f"the mask's documents reach past the {q_len} queries or the {kv_len} keys")
                offset = (k1 - k0) - (q1 - q0) if mask.bottom_right else 0
                yield row, slice(q0, q1), slice(k0, k1), torch.arange(q1 - q0).unsqueeze(1) + offset

    return len(queries), walk()


def _dense_tree(lengths: list[int], parents: list[int], window: Any, q_len: int, kv_len: int) -> Tensor:
    visible = torch.zeros(1, 1, q_len, kv_len, dtype=torch.bool)
    paths: list[list[int]] = []
    for stop, length, parent in zip(accumulate(lengths), lengths, parents, strict=True):
        path = list(paths[parent]) if parent >= 0 else []
        for token in range(stop - length, stop):
            path.append(token)
            visible[0, 0, token, path if window is None else path[-1 - window[0] :]] = True
        paths.append(path)
    return visible


def _dense_regions(regions: Any) -> Tensor:
    ahead = torch.arange(regions.kv_len) - torch.arange(regions.q_len).unsqueeze(1)
    visible = torch.zeros(regions.batch or 1, 1, regions.q_len, regions.kv_len, dtype=torch.bool)
    for q0, q1, k0, k1, lo, hi, b0, b1 in regions.bands:
        visible[b0:b1, :, q0:q1, k0:k1] |= ((lo <= ahead) & (ahead <= hi))[q0:q1, k0:k1]
    return visible


def dense_mask(mask: Mask, q_len: int, kv_len: int) -> Tensor:
    """`mask` as a boolean `[batch or 1, 1, q_len, kv_len]`, True where visible."""
    if (combination := combination_of(mask)) is not None:
        parts = [dense_mask(each, q_len, kv_len) for each in combination.operands]
        return reduce(torch.logical_and if combination.operator == "&" else torch.logical_or, parts)
    if (tree := tree_of(mask)) is not None:
        return _dense_tree(tree.lengths.tolist(), tree.parents.tolist(), mask.window, q_len, kv_len)
    if (regions := regions_of(mask)) is not None:
        return _dense_regions(regions)
    rows, documents = _documents(mask, q_len, kv_len)
    left, right = mask.window or (-1, -1)
    visible = torch.zeros(rows, 1, q_len, kv_len, dtype=torch.bool)
    for number, (row, queries, keys, diagonal) in enumerate(documents):
        key = torch.arange(keys.stop - keys.start)
        sees = torch.ones(len(diagonal), len(key), dtype=torch.bool)
        if mask.causal:
            prefix = mask.prefix[number] if isinstance(mask.prefix, tuple) else mask.prefix or 0
            sees &= (key <= diagonal) | (key < prefix)
        if left >= 0:
            sees &= key >= diagonal - left
        if right >= 0:
            sees &= key <= diagonal + right
        if mask.chunk:
            sees &= key // mask.chunk == diagonal // mask.chunk
        visible[row, :, queries, keys] = sees
    if mask.bands is not None:
        ahead = torch.arange(kv_len) - torch.arange(q_len).unsqueeze(1)
        shown = torch.zeros(q_len, kv_len, dtype=torch.bool)
        for q0, q1, k0, k1, lo, hi in mask.bands:
            shown[q0:q1, k0:k1] |= ((lo <= ahead) & (ahead <= hi))[q0:q1, k0:k1]
        visible &= shown
    return visible


def _distances(mask: Mask, q_len: int, kv_len: int) -> Tensor:
    """How far each key is from the query's diagonal, `[batch or 1, 1, q_len, kv_len]`."""
    if has_tree(mask):
        raise ValueError("ALiBi does not follow a tree's paths; pass its distances as bias=")
    rows, documents = _documents(mask, q_len, kv_len)
    distances = torch.zeros(rows, 1, q_len, kv_len, dtype=torch.int64)
    for row, queries, keys, diagonal in documents:
        distances[row, :, queries, keys] = (torch.arange(keys.stop - keys.start) - diagonal).abs()
    return distances


def dropout_pattern(seed: int, p: float, shape: tuple[int, ...]) -> Tensor:
    """Which of `[batch, heads, queries, keys]` survive, by the function in docs/design.md."""

    def scramble(x: Any) -> Any:
        x = x * np.uint32(0x7FEB352D)
        return (x ^ x >> 15) * np.uint32(0x846CA68B)

    def absorb(state: Any, index: Any) -> Any:
        x = state + np.asarray(index).astype(np.uint32)
        x = scramble(x ^ x >> 16)
        return x ^ x >> 16

    batch, head, query, key = np.ix_(*map(np.arange, shape))
    state = absorb(absorb(np.ones(1, dtype=np.uint32), seed % 2**32), (seed >> 32) % 2**32)
    draw = scramble(absorb(absorb(absorb(state, batch), head), query) ^ absorb(~state, key))
    return torch.from_numpy(draw.view(np.int32).astype(np.int64) + 2**31 >= int(p * 2**32))


def _from_cache(q: Tensor, cache: InferenceParams, layer_number: int, mask: Any) -> tuple[Tensor, Tensor, Mask]:
    """Keys and values in the form of `q`, and the mask with each sequence as a document."""
    mask = Mask() if mask is None else mask
    if not isinstance(mask, Mask) or is_derived(mask) or (mask.cu_seqlens, mask.documents, mask.bands) != (None,) * 3:
        raise TypeError("with a cache, mask must be a Mask without documents or bands; visible= takes a tensor")
    lengths = list(cache.sequences.values())
    new = [length - past for length, past in zip(lengths, cache.get_seqlens_pre_step().tolist(), strict=True)]
    sides = [[x.to(q.dtype) for x in side] for side in zip(*cache.gather(layer_number), strict=True)]
    if q.ndim == 3:
        k, v = map(torch.cat, sides)
        spans: list[Any] = [list(pairwise(accumulate(side, initial=0))) for side in (new, lengths)]
    else:
        k, v = (pad_sequence(side, batch_first=True) for side in sides)
        spans = [[[(0, length)] for length in side] for side in (new, lengths)]
    edges = {name: getattr(mask, name) for name in ("causal", "window", "prefix", "chunk")}
    return k, v, Mask(**edges, bottom_right=True, documents=spans[0], documents_kv=spans[1])


def reference_attention(
    q: Tensor,
    k: Tensor | InferenceParams,
    v: Tensor | InferenceParams | None = None,
    mask: Mask | Tensor | MaskFunction | None = None,
    *,
    layer_number: int | None = None,
    scale: float | None = None,
    dropout_p: float = 0.0,
    seed: int | Tensor | None = None,
    sinks: Tensor | None = None,
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    bias: Tensor | None = None,
    visible: Tensor | None = None,
    return_lse: bool = False,
    return_max_logit: bool = False,
) -> Any:
    """Attention as textbooks write it, on whole sequences, in quadratic memory and the inputs' precision.

    It shares no code with the planner or the backends. The arguments that are not listed are those of `attention`.

    Args:
        q: `[batch, seq, heads, dim]` or `[tokens, heads, dim]`.
        k: The keys, or an `InferenceParams` whose layer has run in this step. `q` then has the step's new tokens,
            padded on the right or packed, and each sequence is a document whose diagonal ends at the bottom right.
            All ranks of a sharded cache must make the call.
        v: The values; `None` with a cache.
        mask: A `Mask`, a boolean tensor that broadcasts to `[batch, heads, queries, keys]`, or a function of such
            broadcast indices `(batch, head, query, key)`. True is visible.
        layer_number: Which layer of a cache; by default 1.

    Returns:
        What `attention` returns.

    Raises:
        ValueError: If the shapes or the mask do not fit.
    """
    if isinstance(k, InferenceParams) and (v is None or v is k):
        k, v, mask = _from_cache(q, k, 1 if layer_number is None else layer_number, mask)
    elif layer_number is not None:
        raise ValueError("layer_number picks a layer of a cache; drop it, or pass an InferenceParams as k")
    if not isinstance(k, Tensor) or not isinstance(v, Tensor):
        raise TypeError("k and v must be two tensors, or one InferenceParams; with a cache, pass mask by keyword")
    if q.ndim not in (3, 4) or not q.ndim == k.ndim == v.ndim or q.shape[-2] % k.shape[-2]:
        raise ValueError(
            "q, k and v must be [batch, seq, heads, dim] or [tokens, heads, dim], with the heads of k dividing "
            f"those of q; got {tuple(q.shape)}, {tuple(k.shape)} and {tuple(v.shape)}"
        )
    packed = q.ndim == 3
    if packed:
        q, k, v = q[None], k[None], v[None]
    shape = len(q), q.shape[2], q.shape[1], k.shape[1]
    structure = mask if isinstance(mask, Mask) else Mask()
    if mask is None or isinstance(mask, Mask):
        mask = dense_mask(structure, *shape[2:])
    elif callable(mask):
        batch, head, query, key = (torch.arange(size, device=q.device) for size in shape)
        mask = mask(batch.view(-1, 1, 1, 1), head.view(-1, 1, 1), query.view(-1, 1), key)
    if not isinstance(mask, Tensor) or mask.dtype != torch.bool:
        raise TypeError("mask must be a Mask, a boolean tensor, or a function that returns one")
    shown = mask.to(q.device) if visible is None else mask.to(q.device) & visible

    precise = torch.promote_types(q.dtype, torch.float32)
    dropout = None
    if alibi_slopes is not None:
        penalty = alibi_slopes[..., None, None].to(precise) * _distances(structure, *shape[2:]).to(q.device)
        bias = -penalty if bias is None else bias - penalty
    if dropout_p:
        seed = torch.randint(2**62, (), device=q.device) if seed is None else seed
        dropout = dropout_pattern(int(seed), dropout_p, shape).to(q.device, precise) / (1 - dropout_p)
    scale = q.shape[3] ** -0.5 if scale is None else scale
    out, lse, largest = dense_attention(q, k, v, shown, scale, softcap=softcap, bias=bias, sinks=sinks, dropout=dropout)
    results = [out[0] if packed else out]
    if return_lse:
        results.append(lse[0] if packed else lse)
    if return_max_logit:
        results.append(largest)
    return results[0] if len(results) == 1 else tuple(results)
