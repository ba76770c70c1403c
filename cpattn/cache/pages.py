"""Which pages hold which sequence. It is the same on every rank, and all on the host.

Of `ranks` ranks, rank `page % ranks` stores a page, as its page number `page // ranks`. A sequence's pages go
round the ranks, so that each rank has a share of it, also of its last window.
"""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain
from typing import Any

import numpy as np

from cpattn_kernels.decoding.multi_token import Pages
from cpattn_kernels.indexing.ranges import Ints, cdiv, expand, ints, offsets
from cpattn_kernels.runtime.caches import Derives


def full(reason: str) -> RuntimeError:
    return RuntimeError(
        f"the cache is full: {reason}. It still holds what it did; leave a sequence out, or make a larger cache."
    )


@dataclass(eq=False)
class Sequence:
    slot: int  # its line in the device's page table; no other sequence has it meanwhile
    length: int = 0
    pages: list[int] = field(default_factory=list)  # only ever appended to


@dataclass(eq=False)
class Step(Derives):
    """The sequences of one call of the model, in the order of its batch. Its layers derive their tables from it.

    The arrays are made on demand, since a decoding step needs none.
    """

    number: int
    page_size: int
    sequences: list[Sequence]
    past_counts: list[int]
    new_counts: list[int]

    def __post_init__(self) -> None:
        self.new_tokens = sum(self.new_counts)
        self.is_decoding = max(self.new_counts, default=0) == 1  # no sequence gets more than one token

    @cached_property
    def past(self) -> Ints:
        return ints(self.past_counts)

    @cached_property
    def new(self) -> Ints:
        return ints(self.new_counts)

    @cached_property
    def lengths(self) -> Ints:
        return self.past + self.new

    @cached_property
    def page_counts(self) -> Ints:
        return cdiv(self.lengths, self.page_size)

    @cached_property
    def pages(self) -> Ints:
        """Those in use, sequence after sequence."""
        counts = self.page_counts.tolist()
        used = (sequence.pages[:count] for sequence, count in zip(self.sequences, counts, strict=True))
        return ints(list(chain.from_iterable(used)))

    def runs(self, ranks: int) -> tuple[Ints, Pages]:
        """Each page's rank, and what it holds."""
        sequence, index = expand(np.zeros_like(self.page_counts), self.page_counts)
        start = index * self.page_size
        stop = np.minimum(start + self.page_size, self.lengths[sequence])
        return self.pages % ranks, Pages(sequence, start, stop, self.pages // ranks * self.page_size)

    def held(self, rank: int, ranks: int) -> Pages:
        owners, pages = self.runs(ranks)
        return Pages(*(column[owners == rank] for column in pages))

    def destinations(self, ranks: int) -> tuple[Ints, Ints]:
        """The rank and the row of each new token."""
        sequence, position = expand(self.past, self.lengths)
        page = self.pages[offsets(self.page_counts)[sequence] + position // self.page_size]
        return page % ranks, page // ranks * self.page_size + position % self.page_size


class PageTable:
    """With `reserve`, each sequence gets so many consecutive pages when it joins: a contiguous cache."""

    def __init__(self, count: int, size: int, reserve: int | None) -> None:
        self.count = count
        self.size = size
        self.ranks = 1  # until the first call of attention
        self.sequences: dict[Hashable, Sequence] = {}
        self._reserve = reserve
        self._free = np.ones(count, dtype=np.bool_)
        self._free_slots: list[int] = []
        self._steps = 0

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "sequences" not in state:  # a pickle of c63dde9
            lengths, pages = state.pop("lengths"), state.pop("_pages")
            sequences = {name: Sequence(slot, lengths[name], pages[name].tolist()) for slot, name in enumerate(lengths)}
            state |= {"sequences": sequences, "_free_slots": []}
        vars(self).update(state)

    def _next_pages(self, wanted: int, last: int | None) -> Ints:
        """Free pages that go round the ranks, from the rank after that of page `last`."""
        if self._reserve:
            return np.arange(self._reserve) + int(self._free.argmax())
        free = [np.flatnonzero(self._free[rank :: self.ranks]) for rank in range(self.ranks)]
        first = int(np.argmax([len(each) for each in free])) if last is None else last + 1
        rank, turn = expand(np.zeros(self.ranks, dtype=np.int64), ints([min(len(each), wanted) for each in free]))
        pages = np.concatenate([each[:wanted] for each in free]) * self.ranks + rank
        return pages[np.lexsort(((rank - first) % self.ranks, turn))[:wanted]]

    def _grow(self, sequence: Sequence, pages: int) -> None:
        more = self._next_pages(pages - len(sequence.pages), sequence.pages[-1] if sequence.pages else None)
        self._free[more] = False
        sequence.pages += more.tolist()

    def _drop(self, name: Hashable) -> None:
        sequence = self.sequences.pop(name)
        self._free[sequence.pages] = True
        self._free_slots.append(sequence.slot)

    def length(self, name: Hashable) -> int:
        return self.sequences[name].length if name in self.sequences else 0

    def advance(self, new: Mapping[Hashable, int]) -> Step:
        """Drop the sequences that are not in `new`, and make room for the others. If it raises, nothing changed."""
        past_counts, new_counts = [self.length(name) for name in new], list(new.values())
        page_counts = [cdiv(past + added, self.size) for past, added in zip(past_counts, new_counts, strict=True)]
        if sum(page_counts) > self.count:
            raise full(f"this step needs {sum(page_counts)} pages, and total_num_pages is {self.count}")
        for name in [name for name in self.sequences if name not in new]:
            self._drop(name)
        for name, added, pages in zip(new, new_counts, page_counts, strict=True):
            if name not in self.sequences:
                self.sequences[name] = Sequence(self._free_slots.pop() if self._free_slots else len(self.sequences))
            sequence = self.sequences[name]
            sequence.length += added
            if pages > len(sequence.pages):
                self._grow(sequence, pages)
        self.sequences = {name: self.sequences[name] for name in new}
        self._steps += 1
        return Step(self._steps, self.size, list(self.sequences.values()), past_counts, new_counts)
