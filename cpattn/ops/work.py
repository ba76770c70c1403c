"""What the choice of a backend needs to know of a mask."""

from __future__ import annotations

from cpattn_kernels.backends import packing
from cpattn_kernels.indexing.ranges import Ranges
from cpattn_kernels.kernel import ANY_MASK, Request

from ..sequence import geometry
from ..sequence.mask import Mask


def for_mask(request: Request, mask: Mask, batch: int, q_len: int, kv_len: int) -> Request:
    """`request`, with the kind of work that `mask` is on whole sequences of these lengths."""
    if geometry.is_regular(mask):
        return request._replace(work="dense", has_documents=False)
    request = request._replace(
        features=request.features | {ANY_MASK},
        work="packed" if mask.window is None else "window",
        has_documents=geometry.has_documents(mask),
    )
    if geometry.is_plain(mask):
        return request
    bands = geometry.bands(mask, q_len, kv_len).end_to_end(batch, q_len, kv_len)
    if packing.are_plain_segments(bands):  # a mask that is made from others states no window of its own
        return request._replace(work="window") if bands.lower_corner.any() else request
    used = len(Ranges(bands.q0, bands.q1)), len(Ranges(bands.k0, bands.k1))
    return request._replace(
        work="irregular",
        has_padding=used != (batch * q_len, batch * kv_len),
        is_staircase=packing.is_staircase(bands),
    )
