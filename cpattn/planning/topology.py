"""Where a rank runs, as far as the choice of strategy cares."""

from __future__ import annotations

import hashlib
import os
import socket
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import torch


class Host(NamedTuple):
    node: int  # equal for the ranks of one node
    links: int  # the node's active InfiniBand or RoCE ports
    ranks: int  # how many ranks of the whole job share them


def this_host() -> Host:
    # Containers may share a host name, so torchrun's node number counts too.
    name = f"{socket.gethostname()}/{os.environ.get('GROUP_RANK', '')}"
    links = 0
    for state in Path("/sys/class/infiniband").glob("*/ports/*/state"):
        with suppress(OSError):
            links += "ACTIVE" in state.read_text()
    ranks = int(os.environ.get("LOCAL_WORLD_SIZE") or torch.cuda.device_count() or 1)
    node = int.from_bytes(hashlib.sha256(name.encode()).digest()[:7], "big")
    return Host(node, links, ranks)
