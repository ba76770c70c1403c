"""What `cpattn tune` has measured, in a file of the user's cache folder.

The file is keyed by the device and by the versions of everything that was timed. Whatever is wrong with
it, the result is the same: nothing is known, and the built-in order applies.
"""

from __future__ import annotations

import hashlib
import json
import os
import platform
import re
import tempfile
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

from ..kernel import Request
from ..runtime import gpu
from ..runtime.caches import cached

_FORMAT = 1
_PACKAGES = ("triton", "flash-attn", "flash-attn-3", "flash-attn-4", "nvidia-cudnn-frontend", "nvidia-cutlass-dsl")
_KERNEL_SOURCES = ("hopper/*.py", "triton/*.py", "backends/hopper.py", "backends/triton.py", "runtime/records.py")


@dataclass(frozen=True)
class Timing:
    backend: str
    settings: dict[str, Any]
    milliseconds: float


@dataclass(frozen=True)
class Results:
    """For one dtype and pair of head sizes."""

    rankings: dict[str, list[Timing]] = field(default_factory=dict)  # by `job`, the fastest first
    failures: dict[str, str] = field(default_factory=dict)  # by backend
    is_complete: bool = True  # or else some settings are still untried
    groups: list[int] = field(default_factory=list)  # the numbers of query heads per key head that were checked

    def ranking(self, request: Request) -> list[Timing]:
        return self.rankings.get(job(request), [])

    def has_checked(self, groups: Iterable[int]) -> bool:
        return set(groups) <= set(self.groups)

    def has_passed(self, backend: str, groups: Iterable[int]) -> bool:
        """Each group size is a kernel of its own."""
        is_ranked = any(timing.backend == backend for ranking in self.rankings.values() for timing in ranking)
        return is_ranked and self.has_checked(groups)


@dataclass(frozen=True)
class Stored:
    shapes: dict[str, Results]  # by `shape`
    problem: str | None = None  # why nothing could be read


def job(request: Request) -> str:
    return f"{request.work} {request.direction}"


def shape(request: Request) -> str:
    return f"{str(request.dtype).removeprefix('torch.')} {request.qk_dim}/{request.v_dim}"


def describe(settings: Mapping[str, Any]) -> str:
    return " ".join(f"{name}={value}" for name, value in settings.items())


def folder() -> Path:
    if chosen := os.environ.get("CPATTN_CACHE_DIR"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "cpattn"


def require_writable_folder() -> None:
    """To be called before minutes of measuring."""
    try:
        folder().mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder()).close()
    except OSError as error:
        raise OSError(f"cannot write to {folder()} ({error.strerror}); set CPATTN_CACHE_DIR to a folder") from error


def device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else f"{platform.machine()} {device.type}"


def _installed_version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


@cache
def _key(device: torch.device) -> dict[str, Any]:
    """All that the measurements depend on. Our own kernels count by their source, which a version may not track."""
    sources = sorted(file for pattern in _KERNEL_SOURCES for file in Path(__file__).parent.parent.glob(pattern))
    return {
        "format": _FORMAT,
        "device": device_name(device),
        "multiprocessors": gpu.multiprocessors(device) if device.type == "cuda" else None,
        "torch": str(torch.__version__),
        "cudnn": torch.backends.cudnn.version() if device.type == "cuda" else None,
        "kernels": hashlib.sha256(b"".join(file.read_bytes() for file in sources)).hexdigest()[:16],
    } | {package: _installed_version(package) for package in _PACKAGES}


def _prefix(device: torch.device) -> str:
    return "tuning-" + re.sub(r"\W+", "-", device_name(device)).lower()


def path(device: torch.device) -> Path:
    """Environments and nodes that share a home folder each get their own file."""
    digest = hashlib.sha256(json.dumps(_key(device)).encode()).hexdigest()[:12]
    return folder() / f"{_prefix(device)}-{digest}.json"


def _checksum(shapes: Any) -> str:
    return hashlib.sha256(json.dumps(shapes, sort_keys=True).encode()).hexdigest()[:16]


def _parse(content: Any, device: torch.device) -> dict[str, Results]:
    if content["key"] != _key(device):
        raise ValueError("it is for another device or other versions")
    # Tile sizes that were never checked could hang a GPU, so an edited file counts as damaged.
    if content["checksum"] != _checksum(content["shapes"]):
        raise ValueError("its content does not match its checksum")
    return {
        name: Results(
            rankings={key: [Timing(**timing) for timing in timings] for key, timings in results["rankings"].items()},
            failures=results["failures"],
            is_complete=results["is_complete"],
            groups=results["groups"],
        )
        for name, results in content["shapes"].items()
    }


@cached(16)
def load(device: torch.device) -> Stored:
    file = path(device)
    try:
        return Stored(_parse(json.loads(file.read_bytes()), device))
    except FileNotFoundError:
        if any(folder().glob(f"{_prefix(device)}-*.json")):
            return Stored({}, f"the results in {folder()} are for other versions")
        return Stored({}, f"{folder()} has no results for this device")
    except (OSError, ValueError, KeyError, TypeError) as error:
        return Stored({}, f"{file} cannot be used ({type(error).__name__}: {error})")


def results_for(request: Request) -> Results | None:
    return load(request.device).shapes.get(shape(request))


def replace_file(file: Path, content: Any) -> None:
    """Write JSON in one step, since jobs may be reading it."""
    file.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile("w", dir=file.parent, suffix=".partial", delete=False) as partial:
        json.dump(content, partial, indent=1)
    os.chmod(partial.name, 0o644)
    os.replace(partial.name, file)


def save(device: torch.device, shapes: Mapping[str, Results]) -> Path:
    plain = {name: asdict(results) for name, results in shapes.items()}
    replace_file(path(device), {"key": _key(device), "checksum": _checksum(plain), "shapes": plain})
    return path(device)
