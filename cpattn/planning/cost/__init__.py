"""The cost model, which chooses the strategy for `"auto"` and serves `cpattn plan`. Start at `model.py`."""

from .model import Estimate, best, choose, estimate, estimates, prefers_keys

__all__ = ["Estimate", "best", "choose", "estimate", "estimates", "prefers_keys"]
