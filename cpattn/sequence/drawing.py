"""A mask as a picture in text."""

from __future__ import annotations

import numpy as np

from cpattn_kernels.indexing.ranges import Ints, cdiv, expand

from ..utils import checks
from . import geometry
from .mask import Mask, batch_of


def _pairs_per_cell(mask: Mask, q_len: int, kv_len: int, batch_row: int, step: int) -> Ints:
    bands = geometry.bands(mask, q_len, kv_len)
    bands = bands[(bands.b0 <= batch_row) & (batch_row < bands.b1)]
    for _ in range(2):  # cut along the queries, and then along the keys
        band, cell = expand(bands.q0 // step, cdiv(bands.q1, step))
        bands = bands[band].clip(cell * step, (cell + 1) * step).transpose()
    pairs = np.zeros((cdiv(q_len, step), cdiv(kv_len, step)), dtype=np.int64)
    np.add.at(pairs, (bands.q0 // step, bands.k0 // step), bands.pairs())
    return pairs


def draw_mask(mask: Mask, q_len: int, kv_len: int | None = None, *, batch_row: int = 0, size: int = 32) -> str:
    """Draw a mask, with queries from top to bottom and keys from left to right.

    Args:
        mask: The mask to draw.
        q_len: The number of queries.
        kv_len: The number of keys; by default `q_len`.
        batch_row: Which batch row to draw, where they differ.
        size: The most cells along a side. In a longer sequence, a cell stands for a square of pairs.

    Returns:
        Lines of cells: `#` if all its pairs are visible, `+` if some are, and `.` if none is.

    Raises:
        ValueError: If the mask does not fit these lengths, or has no such batch row.
    """
    checks.instance("mask", mask, Mask)
    q_len = checks.integer("q_len", q_len, least=0)
    kv_len = q_len if kv_len is None else checks.integer("kv_len", kv_len, least=0)
    batch = batch_of(mask)
    if checks.integer("batch_row", batch_row, least=0) >= (batch or np.inf):
        raise ValueError(f"batch_row must be below the mask's {batch} batch rows, got {batch_row}")
    step = max(cdiv(max(q_len, kv_len), checks.integer("size", size, least=1)), 1)
    pairs = _pairs_per_cell(mask, q_len, kv_len, batch_row, step)
    heights, widths = (np.diff(np.arange(0, length, step), append=length) for length in (q_len, kv_len))
    cells = np.select([pairs == np.outer(heights, widths), pairs > 0], ["#", "+"], ".")
    return "\n".join(" ".join(line) for line in cells)
