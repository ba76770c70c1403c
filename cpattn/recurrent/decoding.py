"""For generation: the states that a sharded prompt leaves behind, and one more token from such a state."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import silu

from cpattn_kernels.merge import accum_dtype

from ..distributed.context import ContextParallel
from ..distributed.sharding import Sharding
from ..sequence.layout import of_runs
from ..sequence.mask import Mask
from . import operators
from .functional import where_of
from .layers import Layer, scan_tokens, with_skip


def scan_prompts(layer: Layer, mask: Mask, sharding: Sharding, cp: ContextParallel) -> tuple[Tensor, Tensor]:
    """The scan's result, and on every rank the state at the end of each document or path. There is no gradient."""
    with operators.running(layer, where_of(mask, sharding), None) as (run, groups):
        out, states, owners = run.forward_with_last_states(groups)
    return out, cp.sharding(len(owners), layout=of_runs(np.ones_like(owners), owners, cp.size)).unshard(states, 0)


def scan_token(layer: Layer, state: Tensor) -> tuple[Tensor, Tensor]:
    """The result for one token in each row, and the next state. `scans/interface.py` has the formula."""
    real = [x[:, 0] for x in layer.per_token]
    tokens = scan_tokens(layer, real, layer.weights)
    q, k = (x.to(state.dtype).repeat_interleave(state.shape[1] // x.shape[1], 1)[..., None] for x in tokens[:2])
    state = state * tokens.g.exp().view(*state.shape[:2], -1, 1)
    written = tokens.v.to(state.dtype)
    if tokens.beta is not None:
        written = tokens.beta[..., None] * (written - (k * state).sum(2))
    state = state + k * written[:, :, None]
    return with_skip((q * state).sum(2).to(real[0].dtype), real[0], layer.weights)[:, None], state


def convolve_token(layer: Layer, history: Tensor) -> tuple[Tensor, Tensor]:
    """Likewise. `history` is `[batch, width, channels]`: the latest inputs."""
    (x,), (weight, *bias) = layer.per_token, layer.weights
    history = torch.cat([history[:, 1:], x], dim=1)
    precise = accum_dtype(x.dtype)
    out = (history.to(precise) * weight.T.to(x.dtype)).sum(1, keepdim=True)
    out = (out + bias[0].to(x.dtype) if bias else out).to(x.dtype)
    return silu(out) if layer.flag else out, history
