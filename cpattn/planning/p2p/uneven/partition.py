"""Cutting runs of rows into parts of given weights."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from cpattn_kernels.indexing.ranges import Ints, expand, offsets, overlaps, sum_by

_UNITS = 2**20  # per unit of weight. All is in integers, so that sender and receiver cut at the very same row.


class Parts(NamedTuple):
    """The parts of all groups, group after group."""

    group: Ints
    number: Ints  # within its group
    share: Ints  # relative to its group's other parts

    @staticmethod
    def equal(counts: Ints) -> Parts:
        group, number = expand(np.zeros_like(counts), counts)
        return Parts(group, number, np.ones_like(group))

    @staticmethod
    def of_table(shares: np.ndarray) -> Parts:
        """From `[groups, parts]`, with values of about 1."""
        group, number = np.indices(shares.shape).reshape(2, -1)
        return Parts(group, number, np.ceil(shares * 2**10).astype(np.int64).ravel())


class Cut(NamedTuple):
    which: Ints  # the run that each piece comes from
    part: Ints  # its `Parts.number`
    start: Ints
    stop: Ints


def cut(start: Ints, stop: Ints, weight: np.ndarray, group: Ints, parts: Parts) -> Cut:
    """Cut each group's runs, in order, into its parts. The groups ascend, and weights are above 0."""
    groups = int(parts.group.max(initial=-1)) + 1
    units = np.ceil(weight * _UNITS).astype(np.int64)
    begin, total = offsets(units), sum_by(group, units, groups)
    shares = sum_by(parts.group, parts.share, groups)
    share_so_far = parts.share.cumsum() - offsets(shares)[parts.group]
    part_stop = offsets(total)[parts.group] + total[parts.group] * share_so_far // np.maximum(shares, 1)[parts.group]
    part_start = np.concatenate([[0], part_stop[:-1]])[: len(part_stop)]
    which, part = overlaps(begin[:-1], begin[1:], part_start, part_stop)
    first, rows, units, begin = start[which], (stop - start)[which], units[which], begin[which]
    piece_start = first + np.maximum(part_start[part] - begin, 0) * rows // units
    piece_stop = first + np.minimum(part_stop[part] - begin, units) * rows // units
    is_kept = piece_start < piece_stop
    return Cut(which[is_kept], parts.number[part[is_kept]], piece_start[is_kept], piece_stop[is_kept])
