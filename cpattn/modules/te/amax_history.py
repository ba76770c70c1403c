"""What a module remembers for `DelayedScaling`."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from ... import fp8
from ...distributed import comm
from ...utils.torch_state import untraced


class AmaxHistory(nn.Module):
    """A module whose state dict has `amax_history` once it has run under `DelayedScaling`.

    That is `[calls, 4]` in fp32, newest first: the amax of q, k, v and out over all ranks.
    """

    def __init__(self) -> None:
        super().__init__()
        # No buffer, which DDP would broadcast and `half()` would cast.
        self.amax_history: Tensor | None = None
        self._amax_in_use: Tensor | None = None

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if self.amax_history is not None:
            destination[f"{prefix}amax_history"] = self.amax_history

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *arguments: Any) -> None:
        state_dict.pop(f"{prefix}_extra_state", None)  # TransformerEngine's scales, in a format of its own
        history = state_dict.pop(f"{prefix}amax_history", None)
        if history is not None and (history.ndim != 2 or history.shape[1] != 4 or not len(history)):
            raise ValueError(f"{prefix}amax_history must be [calls, 4], got {tuple(history.shape)}")
        self.amax_history = None if history is None else history.to(torch.float32, copy=True)
        super()._load_from_state_dict(state_dict, prefix, *arguments)


def delayed_amax(module: AmaxHistory, recipe: fp8.DelayedScaling, device: torch.device) -> Tensor | None:
    """What to scale this call by; `None` before there is a history. Recomputation gets the last call's."""
    if not fp8.is_recomputation():
        recent = 1 if recipe.amax_compute_algo == "most_recent" else recipe.amax_history_len
        history = module.amax_history
        module._amax_in_use = None if history is None else history[:recent].to(device).amax(0)
    return module._amax_in_use


@untraced
def _largest_over(process_group: Any, seen: Tensor) -> Tensor:
    group = comm.Group.named(process_group.group_name, None)
    group.require(seen.device)
    return comm.largest([group], seen)


def remember(module: AmaxHistory, recipe: fp8.DelayedScaling, seen: Tensor) -> None:
    if fp8.is_recomputation():
        return
    if (group := fp8.amax_group()) is not None:
        seen = _largest_over(group, seen.detach())
    earlier = [] if module.amax_history is None else [module.amax_history.to(seen.device)]
    calls = torch.cat([seen.detach()[None], *earlier])[: recipe.amax_history_len]
    module.amax_history = nn.functional.pad(calls, (0, 0, 0, recipe.amax_history_len - len(calls)))
