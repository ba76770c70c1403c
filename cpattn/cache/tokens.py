"""One rank's view of the cache in decoding steps. It is updated from step to step, and never rebuilt."""

from __future__ import annotations

from dataclasses import dataclass, field

import torch

from cpattn_kernels.decoding.single_token import DeviceTables, HeldPages, Token

from .pages import Sequence, Step


@dataclass
class _Known:
    """What has been read of a sequence's pages."""

    sequence: Sequence
    pages_read: int = 0
    held: HeldPages = field(default_factory=HeldPages)


class TokenTables:
    def __init__(
        self, rank: int, ranks: int, page_size: int, slots: int, pages_per_slot: int, device: torch.device
    ) -> None:
        self.device = device
        self.page_size = page_size
        self.rows: list[Token | None] | None = None  # of each sequence of the step; `None` unless it decodes
        self._rank = rank
        self._ranks = ranks
        self._capacity = slots, pages_per_slot
        self._known: dict[int, _Known] = {}  # by slot
        self._on_device: DeviceTables | None = None

    def _held_pages(self, sequence: Sequence) -> HeldPages:
        known = self._known.get(sequence.slot)
        if known is None or known.sequence is not sequence:
            known = self._known[sequence.slot] = _Known(sequence)
        for number in range(known.pages_read, len(sequence.pages)):
            pool_page, owner = divmod(sequence.pages[number], self._ranks)
            if owner == self._rank:
                known.held.append(number, pool_page)
        known.pages_read = len(sequence.pages)
        return known.held

    def _token(self, sequence: Sequence, position: int) -> Token:
        held = self._held_pages(sequence)
        number, offset = divmod(position, self.page_size)
        pool_page, owner = divmod(sequence.pages[number], self._ranks)
        pool_row = pool_page * self.page_size + offset if owner == self._rank else -1
        return Token(sequence.slot, position, held.keys_before(position, self.page_size), pool_row, held)

    def announce(self, step: Step) -> None:
        self.rows = None
        if max(step.new_counts, default=0) <= 1:
            counts = zip(step.sequences, step.past_counts, step.new_counts, strict=True)
            self.rows = [self._token(sequence, past) if new else None for sequence, past, new in counts]
        if self._on_device is not None:
            self._on_device.write(self.rows)

    def on_device(self) -> DeviceTables:
        if self._on_device is None:
            tables = DeviceTables(*self._capacity, self.page_size, self.device)
            tables.write(self.rows)
            self._on_device = tables
        return self._on_device
