"""Telling a job with fixed shapes from one whose lengths change from step to step."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Hashable

_FREE_SHAPES = 3  # a model has a few: say an encoder's, a decoder's and cross attention's
_CALLS_TO_PAY_OFF = 1024  # more than one step has, with recomputation
_REMEMBERED = 4096


class ShapeHistory:
    """For a backend such as cuDNN, which spends much longer on a new shape than on a call.

    The first few shapes are prepared at once. A later one is prepared only when it has kept coming back.
    """

    def __init__(self) -> None:
        self._prepared: set[Hashable] = set()
        self._calls: OrderedDict[Hashable, int] = OrderedDict()

    def is_worth_preparing(self, shape: Hashable, may_change: bool = True) -> bool:
        """Count a call of this shape. Unless the answer `may_change`, it is that of the shape's last call."""
        if shape in self._prepared:
            return True
        calls = self._calls.pop(shape, 0) + 1
        if may_change and (len(self._prepared) < _FREE_SHAPES or calls >= _CALLS_TO_PAY_OFF):
            self._prepared.add(shape)
            return True
        self._calls[shape] = calls
        if len(self._calls) > _REMEMBERED:
            self._calls.popitem(last=False)
        return False
