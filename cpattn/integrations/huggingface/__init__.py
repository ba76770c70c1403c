"""Context parallelism for Hugging Face decoders. See docs/huggingface.md."""

from .batch import count_labels, shard_batch
from .model import enable

__all__ = ["count_labels", "enable", "shard_batch"]
