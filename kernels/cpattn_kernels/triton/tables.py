"""The tile table: which program computes what, so that one launch covers all of a round's bands.

A program owns one tile of rows, and no other program writes to them. Its entries are the bands that
meet those rows, cut to them. Along an entry it takes steps over the other axis; steps in the core lie
wholly inside the band and need no mask, and hidden steps are not listed at all.

           edge   core core   edge
    tile  | . # # | # # | # # | # . . |
    rows  | . . # | # # | # # | # # . |

For `dk` and `dv` the same table is built from the transposed bands.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..bands import Bands
from ..ranges import expand, runs
from ..rows import upload


class Table(NamedTuple):
    programs: Tensor  # `[n, 4]`: batch row, first row, first entry, end of its entries
    entries: Tensor  # `[m, 8]`: q0, q1, k0, k1, lo, hi, first step of the core, end of the core


def build(bands: Bands, batch: int, height: int, step: int, device: torch.device) -> Table:
    which, batch_row = expand(bands.b0, np.minimum(bands.b1, batch))
    band, tile = expand(bands.q0[which] // height, -(-bands.q1[which] // height))
    order = np.lexsort((tile, batch_row[band]))
    batch_row, top = batch_row[band[order]], tile[order] * height
    cut = bands[which[band[order]]].clip(top, top + height)

    core_start = -(-cut.lower_corner // step)
    core_stop = np.where(cut.q1 - cut.q0 == height, (cut.k1 - cut.k0 - cut.upper_corner) // step, 0)
    entries = np.stack([*cut.table[:6], core_start, np.maximum(core_start, core_stop)], axis=1)

    first, last = runs((top[1:] == top[:-1]) & (batch_row[1:] == batch_row[:-1]))
    programs = np.stack([batch_row[first], top[first], first, last + 1], axis=1)
    heaviest_first = (-np.add.reduceat(cut.k1 - cut.k0, first)).argsort(kind="stable")  # so that the tail is short
    return Table(upload(programs[heaviest_first].astype(np.int32), device), upload(entries.astype(np.int32), device))
