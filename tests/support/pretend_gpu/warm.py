"""Running a step as a job does once it is under way."""

from cpattn.distributed import comm
from cpattn.distributed.context import group_spec_of


def warm(gpu, cp, step):
    """The result of `step` when it has run before, and the ranks no longer check their calls.

    `gpu` then tells only of that run.
    """
    step()
    comm.end_checked_calls(group_spec_of(cp).groups())
    gpu.forget()
    return step()
