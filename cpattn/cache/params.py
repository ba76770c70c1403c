"""`InferenceParams`: TransformerEngine's KV cache, sharded."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cpattn_kernels import uploads
from cpattn_kernels.ranges import cdiv
from cpattn_kernels.rows import Rows

from .. import agreement, checks, limits
from ..layout import of_runs
from ..sharding import Sharding
from ..team import Team
from .pages import PageTable, Step, full
from .tokens import TokenTables

_LONGEST_RUN = 256  # of a contiguous cache's tokens on one rank


@dataclass
class Layer:
    k: Tensor  # `[1, this rank's rows, kv_heads, dim]`
    v: Tensor
    step: int = 0  # the last that it has stored
    is_captured: bool = False  # whether a CUDA graph runs it, so that the host no longer sees which steps it stores


class InferenceParams:
    """The keys and values of earlier tokens, for `DotProductAttention`. Each rank stores a share of every sequence.

    All sizes count over the whole context-parallel group, which the first call of attention tells.

    Args:
        max_batch_size: The most sequences at one time.
        max_sequence_length: The most tokens of one sequence.
        num_heads_kv: The key heads of this tensor-parallel rank.
        head_dim_k, dtype, head_dim_v: Those of the keys and values. `head_dim_v` defaults to `head_dim_k`.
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
        self.max_sequence_length = longest = checks.integer("max_sequence_length", max_sequence_length, least=1)
        limits.check("max_sequence_length", longest, "tokens")
        self.num_heads_kv = checks.integer("num_heads_kv", num_heads_kv, least=1)
        self.head_dim_k = checks.integer("head_dim_k", head_dim_k, least=1)
        self.head_dim_v = self.head_dim_k if head_dim_v is None else checks.integer("head_dim_v", head_dim_v, least=1)
        if dtype not in checks.DTYPES:
            raise TypeError(f"dtype must be torch's float64, float32, bfloat16 or float16, got {dtype!r}")
        self.dtype, self.is_paged = dtype, checks.flag("is_paged", is_paged)
        self.max_ctx_len = None if max_ctx_len is None else checks.integer("max_ctx_len", max_ctx_len, least=1)
        checks.one_of("qkv_format", qkv_format, ("bshd", "sbhd", "thd"))
        if not is_paged and (page_size, total_num_pages) != (None, None):
            raise ValueError("page_size and total_num_pages need is_paged=True")
        size = checks.integer("page_size", page_size, least=1) if is_paged else min(-(-longest // 64), _LONGEST_RUN)
        each = -(-longest // size)
        count = each * self.max_batch_size if total_num_pages is None else total_num_pages
        self._table = PageTable(checks.integer("total_num_pages", count, least=1), size, None if is_paged else each)
        self._step: Step | None = None
        self._layers: dict[int, Layer | None] = {}
        self._home: tuple[Team | None, torch.device] | None = None
        self._tokens: TokenTables | None = None

    @property
    def sequences(self) -> dict[Hashable, int]:
        """Each sequence's length, with the tokens of the current step, in the order of the batch."""
        return {name: sequence.length for name, sequence in self._table.sequences.items()}

    def allocate_memory(self, layer_number: int) -> None:
        """Reserve a layer's memory. Until the first call of attention tells the device and the ranks, that waits."""
        self._layers.setdefault(checks.integer("layer_number", layer_number, least=0), None)
        if self._home is not None and self._layers[layer_number] is None:
            shape = 1, -(-self._table.count // self._table.ranks) * self._table.size, self.num_heads_kv
            with torch.inference_mode(False):  # so that it can be written in either mode
                k, v = (
                    torch.empty(*shape, dim, dtype=self.dtype, device=self._home[1])
                    for dim in (self.head_dim_k, self.head_dim_v)
                )
            self._layers[layer_number] = Layer(k, v)

    def reset(self) -> None:
        """Drop every sequence, and keep the memory."""
        self.pre_step({})
        self._step = None

    def pre_step(self, step_dict: Mapping[Any, int]) -> None:
        """Announce the next call of the model as `{sequence id: its new tokens}`, in the order of the batch.

        A sequence that is left out leaves the cache; one with 0 new tokens stays. If this raises, nothing changed.
        """
        checks.instance("step_dict", step_dict, Mapping, "Pass {sequence id: number of new tokens}.")
        new = {name: checks.integer(f"step_dict[{name!r}]", count, least=0) for name, count in step_dict.items()}
        if len(new) > self.max_batch_size:
            raise full(f"{len(new)} sequences, max_batch_size={self.max_batch_size}")
        for name, count in new.items():
            if (length := self._table.length(name) + count) > self.max_sequence_length:
                raise full(
                    f"sequence {name!r} would have {length} tokens, max_sequence_length={self.max_sequence_length}"
                )
            if count > (self.max_ctx_len or count):
                raise ValueError(
                    f"sequence {name!r} has {count} new tokens, max_ctx_len={self.max_ctx_len}; use chunks"
                )
        if self._tokens is not None:
            uploads.refuse_if_capturing(self._tokens.device)
        self._step = self._table.advance(new)
        if self._tokens is not None:
            self._tokens.announce(self._step)

    def get_seqlens_pre_step(self) -> Tensor:
        """Each sequence's length before this step, which is its first new position; int32, on the CPU."""
        return torch.from_numpy(self._current().past.astype(np.int32))

    def gather(self, layer_number: int) -> list[tuple[Tensor, Tensor]]:
        """A copy of each sequence's keys and values, `[length, kv_heads, dim]`. All ranks must call it."""
        step, layer = self._current(), self._layers.get(layer_number)
        if layer is None or (layer.step != step.number and not layer.is_captured):
            raise ValueError(f"layer {layer_number} has not run since pre_step, so the cache lacks its new tokens")
        rows, sharding = self._keys()
        k, v = (rows.take(x)[0] for x in (layer.k, layer.v))
        k, v = (x.clone() if sharding is None else sharding.unshard(x, 0) for x in (k, v))
        return list(zip(k.split(step.lengths.tolist()), v.split(step.lengths.tolist()), strict=True))

    # The rest serves attention.

    def _current(self) -> Step:
        if self._step is None:
            raise ValueError("call inference_params.pre_step({sequence id: new tokens}) before each call of the model")
        return self._step

    @property
    def _team(self) -> Team | None:
        return self._home and self._home[0]

    def _layer(self, number: int, k: Tensor, v: Tensor, team: Team | None, ranks: int) -> Layer:
        """The layer's memory, after refusing a call that does not fit it. `team` is `None` for the known one."""
        step, shape = self._current(), (self.dtype, self.num_heads_kv, self.head_dim_k, self.head_dim_v)
        if (given := (k.dtype, k.shape[-2], k.shape[-1], v.shape[-1])) != shape:
            raise ValueError(f"the cache's dtype, num_heads_kv and head dims are {shape}, but the keys' are {given}")
        if self._home is None:
            self._home, self._table.ranks = (team, k.device), ranks
            for waiting in self._layers:
                self.allocate_memory(waiting)
        known = self._team.group_names if self._team else None
        if k.device != self._home[1] or (team is not None and team.group_names != known):
            raise ValueError("the cache was first used on another device or group of ranks; make a new one")
        if self._layers.get(number) is None:
            self.allocate_memory(number)
        layer = self._layers[number]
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

    def _token_tables(self, device: torch.device) -> TokenTables:
        """Made at the first decoding step. From then on, `pre_step` keeps them current."""
        if self._tokens is None:
            pages = min(cdiv(self.max_sequence_length, self._table.size), self._table.count)
            tables = TokenTables(*self._place(), self._table.size, self.max_batch_size, pages, device)
            tables.announce(self._current())
            self._tokens = tables
        return self._tokens

    def _place(self) -> tuple[int, int]:
        return self._team.rank() if self._team else 0, self._table.ranks

    def _keys(self) -> tuple[Rows, Sharding | None]:
        """This rank's rows of all sequences laid end to end, and the sharding of those."""
        step, team, (rank, ranks) = self._current(), self._team, self._place()

        def make() -> tuple[Rows, Sharding | None]:
            (owners, pages), mine = step.runs(ranks), step.held(rank, ranks)
            limits.check("the step's sequences together", int(step.lengths.sum()), "tokens")
            sharding = Sharding(team, rank, of_runs(pages.stop - pages.start, owners, ranks), None) if team else None
            return Rows(mine.row, mine.row + mine.stop - mine.start), sharding

        return step.derive("keys", make)

    def _fields(self) -> agreement.Fields:
        step = self._current()
        arrays = {"new tokens": step.new, "cached tokens": step.past, "pages": step.pages}
        return step.derive("fields", lambda: {f"the step's {name}": agreement.short(x) for name, x in arrays.items()})
