"""Context-parallel attention for PyTorch. The names here are the whole public interface."""

from .context import ContextParallel
from .functional import attention, explain_backends
from .layout import Layout
from .mask import Mask
from .modules.dot_product import DotProductAttention
from .reference import reference_attention
from .sharding import Batch, Sharding

__version__ = "0.1.0"
__all__ = [
    "Batch",
    "ContextParallel",
    "DotProductAttention",
    "Layout",
    "Mask",
    "Sharding",
    "attention",
    "explain_backends",
    "reference_attention",
]
