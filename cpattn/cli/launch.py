"""Starting and joining ranks. `python -m cpattn.cli.launch RANKS ARGUMENT...` is torchrun on loopback only."""

from __future__ import annotations

import os
import socket
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist


def start_ranks(ranks: int | str, arguments: Sequence[str]) -> None:
    from torch.distributed.run import main as torchrun

    os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    # torchrun's store would listen on every interface, but it shares one that this process already has.
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    store = dist.TCPStore("127.0.0.1", port, is_master=True, multi_tenant=True, master_listen_fd=listener.detach())
    torchrun([f"--nproc-per-node={ranks}", "--master-addr=127.0.0.1", f"--master-port={port}", *arguments])
    del store


@contextmanager
def joined(device_type: str) -> Iterator[torch.device]:
    """This rank's device, with the default group open: torchrun's ranks, or this process alone."""
    device = torch.device("cpu")
    if device_type == "cuda":
        gpus = torch.cuda.device_count()
        if int(os.environ.get("LOCAL_WORLD_SIZE", 1)) > gpus:
            raise ValueError(f"each rank needs a GPU, and this node has {gpus}; pass --device cpu")
        torch.cuda.set_device(device := torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0))))
    alone: dict[str, Any] = {} if "RANK" in os.environ else {"store": dist.HashStore(), "rank": 0, "world_size": 1}
    dist.init_process_group("nccl" if device_type == "cuda" else "gloo", **alone)
    try:
        yield device
    finally:
        dist.destroy_process_group()


def smallest_factor(ranks: int) -> int:
    """The default `a2a_size`; 1 for a prime number of ranks."""
    return next((size for size in range(2, ranks) if ranks % size == 0), 1)


if __name__ == "__main__":
    start_ranks(sys.argv[1], sys.argv[2:])
