"""From the positions that a query has chosen to rows of the fetched keys.

An index that is out of range, hidden by the mask or a repeat becomes -1, which no kernel reads.
"""

from __future__ import annotations

import numpy as np
from torch import Tensor

from .groups import Groups
from .seen import Seen


def _once_each(numbers: Tensor) -> Tensor:
    numbers = numbers.sort(descending=True).values
    numbers[..., 1:].masked_fill_(numbers[..., 1:] == numbers[..., :-1], -1)
    return numbers


def chosen_items(seen: Seen, groups: Groups | None, queries: slice, indices: Tensor) -> Tensor:
    """Like `indices`: the groups that they name, or without groups the places."""
    length = seen.site.length
    row_start = seen.own_places[queries, None, None] // length * length
    places = (indices + row_start).where((indices >= 0) & (indices < length), -1).int()
    return _once_each(places if groups is None else seen.group_of_place(groups)[places])


def rows_of_items(seen: Seen, groups: Groups | None, queries: slice, items: Tensor) -> Tensor:
    """Listed pairs. Unless the keys are pooled, a group has a column for each of its tokens."""
    site, rows_of = seen.site, seen.fetch.rows_of
    if groups is None:
        table = seen.table("row of place", lambda: rows_of(np.arange(site.batch * site.length)))
    elif seen.pooled is None:
        table = seen.table(("rows of group", groups), lambda: rows_of(groups.members))
    else:
        table = seen.table("row of group", lambda: rows_of(groups.members[:, -1]))
    rows = table[items].flatten(2)
    return rows.where(seen.intervals.shows(queries, rows), -1)
