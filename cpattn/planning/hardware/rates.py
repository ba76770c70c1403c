"""The rates that `cpattn tune` has measured under torchrun.

Takes: a file in the user's cache folder.
Gives: `Rates`, which replace the assumed figures of a `Machine`.
"""

from __future__ import annotations

import json
import warnings
from pathlib import Path
from typing import NamedTuple

from cpattn_kernels.dispatch import tuning


class Rates(NamedTuple):
    """Of one rank while all work at once. 0 stands for a rate that was not measured."""

    flops: int = 0
    node_bandwidth: int = 0  # bytes per second
    node_latency: int = 0  # nanoseconds
    network_bandwidth: int = 0  # bytes per second, of a whole node
    network_latency: int = 0
    ranks_per_node: int = 0  # in the run that measured the network
    host_message: int = 0  # nanoseconds; `Machine` explains these three
    host_collective: int = 0
    host_launch: int = 0


def path(device_type: str) -> Path:
    return tuning.folder() / f"rates-{device_type}.json"


def load(device_type: str) -> Rates:
    try:
        stored = json.loads(path(device_type).read_bytes())
        if not isinstance(stored, dict) or not set(stored) <= set(Rates._fields):
            raise ValueError(f"it is not an object with some of the keys {', '.join(Rates._fields)}")
        rates = Rates(**stored)
        if not all(type(rate) is int and 0 <= rate < 2**63 for rate in rates):
            raise ValueError("its rates are not whole numbers from 0 up")
        return rates
    except (FileNotFoundError, NotADirectoryError):
        return Rates()
    except (OSError, ValueError) as error:
        warnings.warn(f"cpattn cannot use {path(device_type)} ({error}); run cpattn tune under torchrun", stacklevel=2)
        return Rates()


def save(device_type: str, rates: Rates) -> None:
    tuning.replace_file(path(device_type), rates._asdict())
