"""`count_labels`: what the losses of one optimizer step are divided by."""

from __future__ import annotations

import zlib
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from cpattn_kernels.indexing.ranges import Ints
from cpattn_kernels.runtime.uploads import upload

from ....distributed import comm
from ....distributed.context import ContextParallel, sizes_made
from ....utils import checks
from ..batch.structure import Structure


class _Everyone:
    """The ranks that average gradients."""

    def __init__(self, group: Any) -> None:
        self._group = group
        self._cp = ContextParallel(group)
        sizes_made[self._cp.size] -= 1  # it shares no sequence
        self.size = self._cp.size

    def gather(self, values: list[int]) -> Ints:
        """`[ranks, values]`"""
        if self.size == 1:
            return np.array([values])
        mine = upload(np.array([values]), comm.device_of(self._group))
        return self._cp.sharding(self.size).unshard(mine, 0).cpu().numpy()


def _refuse_unlike_groups(everyone: _Everyone, counted: list[Ints], most_batches: int) -> None:
    """A group's ranks hold the same batch. So in groups of one size, every batch has the same number of holders."""
    seen: Counter[int] = Counter()
    marks = []
    for labels in filter(len, counted):
        checksum = zlib.crc32(labels.tobytes())
        seen[checksum] += 1
        marks.append(seen[checksum] << 32 | checksum)
    gathered = everyone.gather(marks + [0] * (most_batches - len(marks)))
    holders = set(np.unique(gathered[gathered > 0], return_counts=True)[1].tolist())
    if len(holders) > 1:
        raise ValueError(
            f"the step's batches are held by {' and '.join(map(str, sorted(holders)))} ranks, and count_labels must "
            "know the groups to count each batch once; pass cp=, the ContextParallel of this rank's batches"
        )


def count_labels(batches: Iterable[Mapping[str, Any]], group: Any = None, *, cp: Any = None) -> Any:
    """The `num_items_in_batch` of one optimizer step: its labels per data-parallel replica, on average.

    Args:
        batches: This rank's whole, unsharded batches of the step.
        group: The ranks over which gradients are averaged, all of which must call this. By default the world.
        cp: The `ContextParallel` that shares these batches, or a list with one for each batch.
            It is needed where the step's groups differ in size.

    Returns:
        The count, for `shard_batch`. For a list as `cp`, a list with the count for each batch.

    Raises:
        ValueError: If the groups differ in size and `cp` is missing.
    """
    batches = [batches] if isinstance(batches, Mapping) else batches
    counted = [Structure(batch).counted_labels(batch) for batch in batches]
    is_list = isinstance(cp, list | tuple)
    groups = cp if is_list else [cp] * (0 if cp is None else len(counted))
    for each in groups if is_list or cp is None else [cp]:
        checks.instance("cp", each, ContextParallel)
    if is_list and len(cp) != len(counted):
        raise ValueError(f"cp must list a ContextParallel for each of the {len(counted)} batches, got {len(cp)}")

    everyone, sizes = _Everyone(group), sorted(+sizes_made) or [0]
    held = sum(map(len, counted))
    led = sum(len(labels) for labels, each in zip(counted, groups, strict=False) if each.rank == 0)
    rows = everyone.gather([held, led, cp is not None, len(counted), sizes[0], sizes[-1]])
    all_held, all_led, has_cp, batch_counts, smallest, largest = rows.T
    if has_cp.all():
        per_rank = float(all_led.sum()) / everyone.size
        return [per_rank * each.size for each in cp] if is_list else per_rank * cp.size
    if has_cp.any():
        raise ValueError("only some ranks passed cp= to count_labels; pass it on all")
    if batch_counts.any() and not 0 < smallest.min() == largest.max():
        _refuse_unlike_groups(everyone, counted, int(batch_counts.max()))
    return float(all_held.sum()) / everyone.size
