"""`with_context_parallel`: a `Trainer` whose ranks share sequences in groups.

subclass.py                     the subclass, and `settings.py`: what becomes of each argument
own_loss.py                     `Trainer`'s own loss, as one process would have it
dealing.py, gathers.py          a fixed `cp_size`: a group's batches, and gathers that take it once
balancing.py, merging.py        `cp_size="auto"`: a step's passes

For TRL's trainers that sample:

online.py                       the methods in front of which cpattn stands
one_process.py                  a fixed group as one process
sampling.py                     their calls of `generate`
rewarded.py, regrouping.py      GRPO's and RLOO's scores, with each prompt's rollouts in one call
distillation.py                 the hidden states and the divergence
"""

from .subclass import with_context_parallel

__all__ = ["with_context_parallel"]
