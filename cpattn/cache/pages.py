"""Which pages hold which sequence. It is the same on every rank, and all on the host.

Of `ranks` ranks, rank `page % ranks` stores a page, as its page number `page // ranks`. A sequence's pages go
round the ranks, so that each rank has a share of it, also of its last window.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np

from cpattn_kernels.decoding import Pages
from cpattn_kernels.ranges import Ints, expand, ints, offsets

T = TypeVar("T")


def full(reason: str) -> RuntimeError:
    return RuntimeError(
        f"the cache is full: {reason}. It still holds what it did; leave a sequence out, or make a larger cache."
    )


@dataclass(frozen=True)
class Step:
    """The sequences of one call of the model, in the order of its batch."""

    number: int
    past: Ints
    new: Ints
    page_size: int
    page_counts: Ints
    pages: Ints  # sequence after sequence
    _derived: dict[Hashable, Any] = field(default_factory=dict)

    @property
    def lengths(self) -> Ints:
        return self.past + self.new

    def derive(self, key: Hashable, make: Callable[[], T]) -> T:
        """What every layer of the step needs alike, made once."""
        if key not in self._derived:
            self._derived[key] = make()
        return self._derived[key]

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
        self.count, self.size, self._reserve = count, size, reserve
        self.ranks = 1  # until the first call tells
        self.lengths: dict[Hashable, int] = {}
        self._pages: dict[Hashable, Ints] = {}
        self._free = np.ones(count, dtype=np.bool_)
        self._steps = 0

    def _take(self, wanted: int, last: int | None) -> Ints:
        if self._reserve:
            return np.arange(self._reserve) + int(self._free.argmax())
        free = [np.flatnonzero(self._free[rank :: self.ranks]) for rank in range(self.ranks)]
        first = int(np.argmax([len(each) for each in free])) if last is None else last + 1
        rank, turn = expand(np.zeros(self.ranks, dtype=np.int64), ints([min(len(each), wanted) for each in free]))
        pages = np.concatenate([each[:wanted] for each in free]) * self.ranks + rank
        return pages[np.lexsort(((rank - first) % self.ranks, turn))[:wanted]]

    def advance(self, new: Mapping[Hashable, int]) -> Step:
        """Drop the sequences that are not in `new`, and make room for the others. If it raises, nothing changed."""
        past, added = ints([self.lengths.get(name, 0) for name in new]), ints(list(new.values()))
        counts = -(-(past + added) // self.size)
        if counts.sum() > self.count:
            raise full(f"this step needs {counts.sum()} pages, and total_num_pages is {self.count}")
        for name in self._pages.keys() - new.keys():
            self._free[self._pages.pop(name)] = True
        for name, count in zip(new, counts.tolist(), strict=True):
            pages = self._pages.setdefault(name, ints([]))
            if count > len(pages):
                more = self._take(count - len(pages), int(pages[-1]) if len(pages) else None)
                self._free[more], self._pages[name] = False, np.concatenate([pages, more])
        self.lengths, self._steps = dict(zip(new, (past + added).tolist(), strict=True)), self._steps + 1
        used = [self._pages[name][:count] for name, count in zip(new, counts, strict=True)]
        return Step(self._steps, past, added, self.size, counts, np.concatenate([ints([]), *used]))
