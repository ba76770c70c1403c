"""torchrun on one machine, listening on loopback only: `python -m cpattn.cli.launch RANKS ARGUMENT...`."""

from __future__ import annotations

import os
import socket
import sys
from collections.abc import Sequence

import torch.distributed as dist
from torch.distributed.run import main as torchrun


def start_ranks(ranks: int, arguments: Sequence[str]) -> None:
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    # torchrun's store would listen on every interface, but it shares one that this process already has.
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    store = dist.TCPStore("127.0.0.1", port, is_master=True, multi_tenant=True, master_listen_fd=listener.detach())
    torchrun([f"--nproc-per-node={ranks}", "--master-addr=127.0.0.1", f"--master-port={port}", *arguments])
    del store


if __name__ == "__main__":
    start_ranks(int(sys.argv[1]), sys.argv[2:])
