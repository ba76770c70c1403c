"""Running accelerate inside a rank of a pool."""

import contextlib
import os
from unittest import mock

import torch.distributed as dist


@contextlib.contextmanager
def launched():
    """As under torchrun, for a rank of a pool; or as one plain process."""
    from accelerate.state import AcceleratorState, GradientState

    size, rank = (dist.get_world_size(), dist.get_rank()) if dist.is_initialized() else (1, 0)
    variables = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size, "OMP_NUM_THREADS": 1}
    variables |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": 0}
    with mock.patch.dict(os.environ, {name: str(x) for name, x in variables.items()} if size > 1 else {}):
        try:
            yield
        finally:
            AcceleratorState._reset_state(reset_partial_state=True)
            GradientState._reset_state()
