"""Cutting ranges of rows into parts of given weights.

Takes: ranges with a weight each, in groups, and the share of its group's weight that each part should get.
Gives: the pieces of those ranges, each with its part.

    ranges   [ 3    ][ 1][ 4      ]        the weights
    parts    [ 0         ][ 1     ]        two equal shares
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from cpattn_kernels.indexing.ranges import Ints, expand, offsets, overlaps, sum_by

# Weights and shares become integers, so that sender and receiver cut at the very same row.
_UNITS_PER_WEIGHT = 2**20
_UNITS_PER_SHARE = 2**10


class Shares(NamedTuple):
    """The parts of all groups, group after group."""

    group: Ints
    part: Ints  # its number within its group
    share: Ints  # relative to its group's other parts

    @staticmethod
    def equal(parts_per_group: Ints) -> Shares:
        group, part = expand(np.zeros_like(parts_per_group), parts_per_group)
        return Shares(group, part, np.ones_like(group))

    @staticmethod
    def of_table(shares: np.ndarray) -> Shares:
        """From `[groups, parts]`, with values of about 1."""
        group, part = np.indices(shares.shape).reshape(2, -1)
        return Shares(group, part, np.ceil(shares * _UNITS_PER_SHARE).astype(np.int64).ravel())


class Partition(NamedTuple):
    """One entry for each piece."""

    source: Ints  # the index of the range that it comes from
    part: Ints
    start: Ints
    stop: Ints


def partition(start: Ints, stop: Ints, weight: np.ndarray, group: Ints, shares: Shares) -> Partition:
    """Cut each group's ranges, in order, into its parts. The groups ascend, and weights are above 0."""
    # The ranges are laid end to end on one axis of weight, and so are the parts.
    groups = int(shares.group.max(initial=-1)) + 1
    units = np.ceil(weight * _UNITS_PER_WEIGHT).astype(np.int64)
    range_bounds = offsets(units)
    group_units = sum_by(group, units, groups)
    group_shares = sum_by(shares.group, shares.share, groups)
    shares_so_far = shares.share.cumsum() - offsets(group_shares)[shares.group]
    units_so_far = group_units[shares.group] * shares_so_far // np.maximum(group_shares, 1)[shares.group]
    part_stop = offsets(group_units)[shares.group] + units_so_far
    part_start = np.concatenate([[0], part_stop[:-1]])[: len(part_stop)]

    # Where a range and a part overlap on that axis, the overlap is scaled back to the range's rows.
    source, part = overlaps(range_bounds[:-1], range_bounds[1:], part_start, part_stop)
    first_row, rows = start[source], (stop - start)[source]
    first_unit, units = range_bounds[source], units[source]
    piece_start = first_row + np.maximum(part_start[part] - first_unit, 0) * rows // units
    piece_stop = first_row + np.minimum(part_stop[part] - first_unit, units) * rows // units
    is_kept = piece_start < piece_stop
    return Partition(source[is_kept], shares.part[part[is_kept]], piece_start[is_kept], piece_stop[is_kept])
