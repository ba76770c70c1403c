"""`InferenceParams`: TransformerEngine's KV cache, sharded."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from cpattn_kernels.indexing.ranges import cdiv

from ..utils import checks, limits
from . import format_1
from .pages import PageTable, full
from .store import KeyFormat, Store
from .store import Layer as Layer  # pickles in format 1 look for it here

# A contiguous cache deals a sequence to the ranks in blocks: about so many, of at most this length.
_BLOCKS = 64
_LONGEST_BLOCK = 256


def _sequence_id(given: Any) -> Hashable:
    """A tensor hashes by identity, so its value stands for it."""
    if isinstance(given, tuple) and any(isinstance(part, Tensor | tuple) for part in given):
        return tuple(map(_sequence_id, given))
    if not isinstance(given, Tensor):
        return given
    if given.numel() != 1:
        raise ValueError(f"a tensor as a sequence id must hold one number, but has shape {tuple(given.shape)}")
    return given.item()


class CacheManager(NamedTuple):
    """As much of TransformerEngine's as its `MultiheadAttention` reads."""

    cache: Mapping[int, object]  # its keys are the layers whose memory is reserved


class InferenceParams:
    """The keys and values of earlier tokens, for `DotProductAttention`. Each rank stores a share of every sequence.

    All sizes count over the whole context-parallel group. The cache takes that group, and its device, from the
    first attention call that uses it.

    Args:
        max_batch_size: The most sequences at one time.
        max_sequence_length: The most tokens of one sequence.
        num_heads_kv: The key heads of this tensor-parallel rank.
        head_dim_k: The head size of the keys.
        dtype: That of the keys and values.
        head_dim_v: The head size of the values; by default `head_dim_k`.
        is_paged: Sequences take pages from one pool as they grow, instead of each reserving the most.
        total_num_pages: The pool. By default every sequence can reach the most.
        page_size: The tokens of a page.
        max_ctx_len: The most new tokens of one sequence in one step.
        qkv_format: `"bshd"`, `"sbhd"` or `"thd"`. A hint: every call goes by its own format.
    """

    def __init__(
        self,
        max_batch_size: int,
        max_sequence_length: int,
        num_heads_kv: int,
        head_dim_k: int,
        dtype: torch.dtype,
        head_dim_v: int | None = None,
        is_paged: bool = False,
        total_num_pages: int | None = None,
        page_size: int | None = None,
        max_ctx_len: int | None = None,
        qkv_format: str = "bshd",
    ) -> None:
        self.max_batch_size = checks.integer("max_batch_size", max_batch_size, least=1)
        self.max_sequence_length = checks.integer("max_sequence_length", max_sequence_length, least=1)
        limits.check("max_sequence_length", self.max_sequence_length, "tokens")
        self.num_heads_kv = checks.integer("num_heads_kv", num_heads_kv, least=1)
        self.head_dim_k = checks.integer("head_dim_k", head_dim_k, least=1)
        self.head_dim_v = self.head_dim_k if head_dim_v is None else checks.integer("head_dim_v", head_dim_v, least=1)
        if dtype not in checks.DTYPES:
            raise TypeError(f"dtype must be torch's float64, float32, bfloat16 or float16, got {dtype!r}")
        self.dtype = dtype
        self.is_paged = checks.flag("is_paged", is_paged)
        self.max_ctx_len = None if max_ctx_len is None else checks.integer("max_ctx_len", max_ctx_len, least=1)
        checks.one_of("qkv_format", qkv_format, ("bshd", "sbhd", "thd"))
        if not is_paged and (page_size, total_num_pages) != (None, None):
            raise ValueError("page_size and total_num_pages need is_paged=True")
        key_format = KeyFormat(dtype, self.num_heads_kv, self.head_dim_k, self.head_dim_v)
        table = self._page_table(page_size, total_num_pages)
        self._store = Store(table, key_format, self.max_batch_size, self.max_sequence_length)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state if "_store" in state else format_1.upgraded(state))

    def _page_table(self, page_size: int | None, total_num_pages: int | None) -> PageTable:
        if self.is_paged:
            page_size = checks.integer("page_size", page_size, least=1)
        else:
            page_size = min(cdiv(self.max_sequence_length, _BLOCKS), _LONGEST_BLOCK)
        pages_per_sequence = cdiv(self.max_sequence_length, page_size)
        if total_num_pages is None:
            total_num_pages = pages_per_sequence * self.max_batch_size
        count = checks.integer("total_num_pages", total_num_pages, least=1)
        return PageTable(count, page_size, reserve=None if self.is_paged else pages_per_sequence)

    @property
    def sequences(self) -> dict[Hashable, int]:
        """Each sequence's length, with the tokens of the current step, in the order of the batch."""
        return {name: sequence.length for name, sequence in self._store.table.sequences.items()}

    @property
    def cache_manager(self) -> CacheManager:
        """For `layer_number in inference_params.cache_manager.cache`. `gather` gives the keys and values."""
        return CacheManager(MappingProxyType(self._store.layers))

    def allocate_memory(self, layer_number: int) -> None:
        """Reserve a layer's memory. Before the first attention call the device is unknown, and this waits for it.

        Args:
            layer_number: That of a `DotProductAttention`.
        """
        self._store.allocate(checks.integer("layer_number", layer_number, least=0))

    def reset(self) -> None:
        """Drop every sequence, and keep the memory."""
        self._store.reset()

    def pre_step(self, step_dict: Mapping[Any, int]) -> None:
        """Announce the next call of the model. If this raises, nothing changed.

        Args:
            step_dict: `{sequence id: its new tokens}`, in the order of the batch. A sequence that is left out leaves
                the cache; one with 0 new tokens stays.

        Raises:
            RuntimeError: If the cache is full.
        """
        checks.instance("step_dict", step_dict, Mapping, "Pass {sequence id: number of new tokens}.")
        new: dict[Hashable, int] = {}
        for given, count in step_dict.items():
            name = _sequence_id(given)
            if name in new:
                raise ValueError(f"step_dict names sequence {name!r} twice; give each sequence one entry")
            new[name] = checks.integer(f"step_dict[{name!r}]", count, least=0)
        if len(new) > self.max_batch_size:
            raise full(f"{len(new)} sequences, max_batch_size={self.max_batch_size}")
        for name, count in new.items():
            length = self._store.table.length(name) + count
            if length > self.max_sequence_length:
                raise full(
                    f"sequence {name!r} would have {length} tokens, max_sequence_length={self.max_sequence_length}"
                )
            if self.max_ctx_len is not None and count > self.max_ctx_len:
                raise ValueError(
                    f"sequence {name!r} has {count} new tokens, max_ctx_len={self.max_ctx_len}; use chunks"
                )
        self._store.advance(new)

    def get_seqlens_pre_step(self) -> Tensor:
        """Each sequence's length before this step, which is its first new position; int32, on the CPU."""
        return torch.from_numpy(self._store.step.past.astype(np.int32))

    def gather(self, layer_number: int) -> list[tuple[Tensor, Tensor]]:
        """Copy a layer out of the cache. All ranks must call it.

        Args:
            layer_number: That of a `DotProductAttention`.

        Returns:
            Each sequence's keys and values, `[length, kv_heads, dim]`.
        """
        step = self._store.step
        layer = self._store.layers.get(layer_number)
        if layer is None or (layer.step != step.number and not layer.is_captured):
            raise ValueError(f"layer {layer_number} has not run since pre_step, so the cache lacks its new tokens")
        rows, sharding = self._store.keys()

        def by_sequence(pool: Tensor) -> tuple[Tensor, ...]:
            held = rows.take(pool)[0]
            whole = held.clone() if sharding is None else sharding.unshard(held, 0)
            return whole.split(step.lengths.tolist())

        return list(zip(by_sequence(layer.k), by_sequence(layer.v), strict=True))


def store_of(cache: InferenceParams) -> Store:
    return cache._store
