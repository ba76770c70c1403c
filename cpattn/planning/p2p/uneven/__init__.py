"""The schedule for any mask and layout. `rounds.py` has a drawing of it, and the other two modules serve that."""

from .rounds import UnevenSchedule

__all__ = ["UnevenSchedule"]
