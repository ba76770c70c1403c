"""`context_parallel`, and `leave_unsharded` for the parts of a model that it must not touch."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial, update_wrapper
from typing import TypeVar

from torch import nn

from ..distributed.sharding import Sharding
from ..sequence import geometry
from ..sequence.mask import Mask
from ..utils import checks, torch_state
from . import flash_attn, pytorch, recompute
from .scope import Scope, call_within, within
from .stand_ins import StandIns

Module = TypeVar("Module", bound=nn.Module)

_ATTENTION = StandIns(pytorch.STAND_INS | flash_attn.STAND_INS)
_RECOMPUTATION = StandIns(recompute.STAND_INS, torch_state.compile_only_with_caller)


@torch_state.untraced
def _new_scope(sharding: Sharding, mask: Mask | None) -> Scope:
    checks.instance("sharding", sharding, Sharding, "Make one with cp.sharding(seq_len).")
    if mask is not None:
        checks.instance("mask", mask, Mask, "Describe it with cpattn.Mask, or Mask.from_block_mask.")
        geometry.documents(mask, sharding.layout.seq_len)  # for its checks
    torch_state.compile_only_with_caller(Scope.__torch_function__.__code__)
    scope = Scope(sharding, mask, pytorch.TRANSLATIONS)
    _ATTENTION.keep_for(scope)
    _RECOMPUTATION.keep_for(scope)
    return scope


@contextmanager
def _opened(sharding: Sharding, mask: Mask | None) -> Iterator[None]:
    with recompute.outer_hooks_kept_outside(), within(_new_scope(sharding, mask)):
        yield


def context_parallel(sharding: Sharding | None, mask: Mask | None = None) -> AbstractContextManager[None]:
    """A `with` block in which other packages' attention runs over the tokens of all ranks.

    It takes `F.scaled_dot_product_attention`, `nn.MultiheadAttention`, torch's `varlen_attn` and `flex_attention`, and
    the functions of flash-attn, however they were imported. Their tensors hold this rank's tokens. Their other
    arguments, such as `is_causal`, a window, `cu_seqlens` or a `BlockMask`, describe the whole sequence. One that
    cannot be honoured raises `ValueError`, and so does a call whose length is not the shard's.

    The block holds for this thread, and for whatever `backward()` recomputes of it, inside the block or after it.

    Args:
        sharding: The split of the sequence. With `None`, attention stays local, even inside an outer block.
        mask: It hides further pairs in every call. The mask that `sharding` was made with does not.

    Raises:
        TypeError: If an argument has the wrong type.
        ValueError: If the mask does not fit the sequence.
    """
    if sharding is not None:
        return _opened(sharding, mask)
    if mask is not None:
        raise ValueError("context_parallel(None) leaves attention as it is, so it takes no mask; pass a sharding")
    return within(None)


def leave_unsharded(module: Module) -> Module:
    """Have `context_parallel` leave attention local during a module's `forward`, from now on.

    Its deep copies keep that. Its other methods, and its children when called by themselves, are not covered.

    Args:
        module: One whose keys are whole on every rank, such as a vision tower, or cross attention to a prompt.

    Returns:
        The same module.

    Raises:
        TypeError: If it has no `forward`, as a `ModuleList` has none.
    """
    checks.instance("module", module, nn.Module)
    if getattr(module.forward, "__func__", None) is nn.Module.forward:
        raise TypeError(f"a {type(module).__name__} has no forward; call leave_unsharded on each module in it")
    module.forward = update_wrapper(partial(call_within, None, module.forward), module.forward)
    return module
