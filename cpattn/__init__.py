"""Context-parallel attention for PyTorch. The names here are the whole public interface."""

from . import moved as _moved
from .cache.params import InferenceParams
from .distributed.context import ContextParallel
from .distributed.prefixes import PrefixTree
from .distributed.sharding import Batch, Sharding
from .fp8 import DelayedScaling, Float8CurrentScaling, autocast, fp8_autocast
from .functional import attention, clear_caches, explain_backends, latent_attention
from .modules.multihead import MultiheadAttention
from .modules.te.dot_product import DotProductAttention
from .modules.te.fused_softmax import (
    FusedScaleMaskSoftmax,
    ScaledAlignedCausalMaskedSoftmax,
    ScaledMaskedSoftmax,
    ScaledSoftmax,
    ScaledUpperTriangMaskedSoftmax,
)
from .porting.check import check_sharding
from .porting.entry import context_parallel, leave_unsharded
from .recurrent.functional import causal_conv1d, gated_delta_rule, mamba2_scan
from .reference import reference_attention
from .sequence.drawing import draw_mask
from .sequence.layout import Layout
from .sequence.mask import Mask
from .sequence.steps import Pass, pack_step
from .sparse.functional import indexer_loss, pool_keys, select_keys, sparse_attention

_moved.register()

__version__ = "0.2.0"
__all__ = [
    "Batch",
    "ContextParallel",
    "DelayedScaling",
    "DotProductAttention",
    "Float8CurrentScaling",
    "FusedScaleMaskSoftmax",
    "InferenceParams",
    "Layout",
    "Mask",
    "MultiheadAttention",
    "Pass",
    "PrefixTree",
    "ScaledAlignedCausalMaskedSoftmax",
    "ScaledMaskedSoftmax",
    "ScaledSoftmax",
    "ScaledUpperTriangMaskedSoftmax",
    "Sharding",
    "attention",
    "autocast",
    "causal_conv1d",
    "check_sharding",
    "clear_caches",
    "context_parallel",
    "draw_mask",
    "explain_backends",
    "fp8_autocast",
    "gated_delta_rule",
    "indexer_loss",
    "latent_attention",
    "leave_unsharded",
    "mamba2_scan",
    "pack_step",
    "pool_keys",
    "reference_attention",
    "select_keys",
    "sparse_attention",
]
