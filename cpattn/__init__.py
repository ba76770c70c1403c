"""Context-parallel attention for PyTorch. The names here are the whole public interface."""

from .cache.params import InferenceParams
from .context import ContextParallel
from .fp8 import DelayedScaling, Float8CurrentScaling, fp8_autocast
from .functional import attention, explain_backends
from .layout import Layout
from .mask import Mask
from .modules.dot_product import DotProductAttention
from .modules.fused_softmax import (
    FusedScaleMaskSoftmax,
    ScaledAlignedCausalMaskedSoftmax,
    ScaledMaskedSoftmax,
    ScaledSoftmax,
    ScaledUpperTriangMaskedSoftmax,
)
from .modules.multihead import MultiheadAttention
from .reference import reference_attention
from .sharding import Batch, Sharding

__version__ = "0.1.0"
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
    "ScaledAlignedCausalMaskedSoftmax",
    "ScaledMaskedSoftmax",
    "ScaledSoftmax",
    "ScaledUpperTriangMaskedSoftmax",
    "Sharding",
    "attention",
    "explain_backends",
    "fp8_autocast",
    "reference_attention",
]
