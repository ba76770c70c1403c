"""The documents that only a mask's regions tell, such as those of `Mask.from_function`.

A document is a stretch of tokens that no visible pair links to a token outside it. A token in no pair is padding.
"""

from __future__ import annotations

from cpattn_kernels.bands import Bands
from cpattn_kernels.indexing.ranges import Ranges, expand

from . import geometry
from .geometry import Documents
from .mask import Mask, arrays_of, batch_of, combination_of, leaves, regions_of


def _regions_tell(mask: Mask, length: int) -> bool:
    """Whether it lists regions, and its keys are the tokens of the queries."""
    lists_regions = any(regions_of(each) is not None or arrays_of(each).bands is not None for each in leaves(mask))
    return lists_regions and geometry.likely_keys(mask, length) == length


def _stretches(shown: Bands, batch: int | None, length: int) -> list[Documents]:
    """A band links its first key to its last query below the diagonal, and the other two ends above it."""
    below, above, on = shown[shown.lo < 0], shown[shown.hi > 0], shown[(shown.lo == 0) & (shown.hi == 0)]
    band, token = expand(on.q0, on.q1)
    return [
        Documents(below.k0, below.q1, below.b0, batch),
        Documents(above.q0, above.k1, above.b0, batch),
        Documents(token, token + 1, on.b0[band], batch),
    ]


def documents(mask: Mask, length: int) -> Documents:
    """Those that the mask's arguments state, cut wherever its regions link nothing."""
    combination, batch = combination_of(mask), batch_of(mask)
    if not _regions_tell(mask, length):
        return geometry.documents(mask, length)
    if combination is None:
        return geometry.joined(_stretches(geometry.bands(mask, length, length), batch, length), batch, length)
    combine = geometry.in_common if combination.operator == "&" else geometry.joined
    return combine([documents(each, length) for each in combination.operands], batch, length)


def first_gap(mask: Mask, found: Documents, length: int) -> int | None:
    """The first token that, by a mask's regions, does not see the one before it in its document."""
    if not _regions_tell(mask, length) or (found.stop - found.start).max(initial=0) < 2:
        return None
    next_to = geometry.bands(mask, length, length).intersect(Bands.of(0, length, 0, length, lo=-1, hi=-1))
    following = Ranges(found.batch_row * length + found.start + 1, found.batch_row * length + found.stop)
    gaps = following.without(Ranges(next_to.b0 * length + next_to.q0, next_to.b0 * length + next_to.q1))
    return int(gaps.starts[0] % length) if len(gaps) else None
