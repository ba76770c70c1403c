"""Which keys of each sequence one rank holds, on the host and on the device.

A rank's keys of a sequence are numbered in order of position. Since only a sequence's last page is partly
filled, held key `i` is row `i % page_size` of held page `i // page_size`.
"""

from __future__ import annotations

from bisect import bisect_left
from typing import NamedTuple

import numpy as np
import torch

from ...runtime import uploads


class HeldPages:
    """One rank's pages of one sequence."""

    def __init__(self) -> None:
        self.numbers: list[int] = []  # of each page within the sequence, ascending
        self.pool_pages: list[int] = []
        self.adjoin = True  # whether they are consecutive in the pool

    def append(self, number: int, pool_page: int) -> None:
        if self.pool_pages and pool_page != self.pool_pages[-1] + 1:
            self.adjoin = False
        self.numbers.append(number)
        self.pool_pages.append(pool_page)

    def keys_before(self, position: int, page_size: int) -> int:
        """How many of the held keys lie before a position of the sequence."""
        number, offset = divmod(position, page_size)
        pages = bisect_left(self.numbers, number)
        holds_that_page = pages < len(self.numbers) and self.numbers[pages] == number
        return pages * page_size + (offset if holds_that_page else 0)


class Token(NamedTuple):
    """A sequence's new token."""

    slot: int  # the sequence's line in `DeviceTables.pages`
    position: int
    held_keys: int  # those before it, on this rank
    pool_row: int  # where its key goes, or -1 if to another rank
    pages: HeldPages


TOKEN_FIELDS = 4  # those of `Token` that the device has
_NO_TOKEN = (-1, 0, 0, -1)
NOT_DECODING = 2**31 - 1


class DeviceTables:
    """Two tensors whose addresses never change.

    Attributes:
        pages: `[slots, most pages, 2]`: the `numbers` and `pool_pages` of each sequence's `HeldPages`.
        steps: `[2, 1 + slots, 4]`: the step, for padded and for packed rows of `q`. The first line starts with
            the number of rows that the step needs, or `NOT_DECODING`. Then comes each row's `Token`.
    """

    def __init__(self, slots: int, most_pages: int, page_size: int, device: torch.device) -> None:
        uploads.refuse_if_capturing(device)
        self.page_size = page_size
        with torch.inference_mode(False):  # so that they can be written in either mode
            self.pages = torch.empty(slots, most_pages, 2, dtype=torch.int32, device=device)
            self.steps = torch.empty(2, 1 + slots, TOKEN_FIELDS, dtype=torch.int64, device=device)
        self.padded_step, self.packed_step = self.steps.unbind()
        self._written: dict[int, tuple[HeldPages, int]] = {}  # by slot: whose pages are there, and how many

    def _write_new_pages(self, token: Token) -> None:
        owner, count = self._written.get(token.slot, (None, 0))
        start, stop = count if owner is token.pages else 0, len(token.pages.numbers)
        if start < stop:
            lines = np.array([token.pages.numbers[start:], token.pages.pool_pages[start:]], dtype=np.int32)
            uploads.overwrite(self.pages[token.slot, start:stop], lines.T.copy())
            self._written[token.slot] = token.pages, stop

    def write(self, rows: list[Token | None] | None) -> None:
        """`rows` has each sequence's new token, if it gets one. It is `None` for a step that is no decoding."""
        steps = np.empty(self.steps.shape, dtype=np.int64)
        if rows is None:
            steps[:, 0] = NOT_DECODING
        else:
            padded = [_NO_TOKEN if token is None else token[:TOKEN_FIELDS] for token in rows]
            packed = [line for line in padded if line is not _NO_TOKEN]
            for form, lines in enumerate((padded, packed)):
                steps[form, : 1 + len(lines)] = np.array([(len(lines), 0, 0, 0), *lines])
            for token in filter(None, rows):
                self._write_new_pages(token)
        uploads.overwrite(self.steps, steps)
