"""Context parallelism for the models and trainers of Hugging Face. See docs/huggingface.md."""

from . import released as _released
from .batch import shard_batch
from .counts import count_labels
from .model import enable
from .parallel import parallelize
from .scores import token_log_probs
from .trainer import with_context_parallel

_released.register()

__all__ = ["count_labels", "enable", "parallelize", "shard_batch", "token_log_probs", "with_context_parallel"]
