"""`with_context_parallel`: a `Trainer` whose ranks share sequences in groups."""

from .subclass import with_context_parallel

__all__ = ["with_context_parallel"]
