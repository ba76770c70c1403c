"""Context parallelism for the models and trainers of Hugging Face. See docs/huggingface.md.

Each line imports only those below it:

    released.py                 the names in pickled models of earlier releases
    trainer/                    `with_context_parallel`
    generation/                 `generate`
    parallelized/               the route `parallelize`, with `token_log_probs` and `token_divergence`
    enabled/                    the route `enable`, with `shard_batch`
    losses/                     losses that never build the whole logits
    layers/                     attention, indexers, recurrences, vision towers and random numbers on a shard
    balanced/                   `cp_size="auto"`: the ranks' own batches in one row
    checks/                     what is refused
    quirks.py                   all that is special to single models
    batch/                      a batch's documents, padding and masks, and where its tokens go
    internals.py                every private name of transformers, TRL and accelerate that we rely on
    zero.py                     all that is special to DeepSpeed
    wrapping.py, patches.py     standing in for a module's method, and for a function in a model's file
"""

from . import released as _released
from .enabled.batch import shard_batch
from .enabled.model import enable
from .generation.call import generate
from .losses.counts import count_labels
from .parallelized.model import parallelize
from .parallelized.scores import token_divergence, token_log_probs
from .trainer import with_context_parallel

_released.register()

__all__ = [
    "count_labels",
    "enable",
    "generate",
    "parallelize",
    "shard_batch",
    "token_divergence",
    "token_log_probs",
    "with_context_parallel",
]
