"""The options that shape attention scores."""

from __future__ import annotations

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Scores:
    scale: float
    first_head: int = 0  # the global index of the tensors' head 0

    def for_heads(self, heads: slice) -> Scores:
        return replace(self, first_head=self.first_head + heads.start)
