"""A folder of checkpoints that survives a kill or a full disk at any moment. docs/training.md has the format.

A checkpoint is written under a name that ends in `.partial`, and renamed when all of it is on disk.
"""

from __future__ import annotations

import fcntl
import hashlib
import json
import os
import re
import shutil
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import torch.distributed as dist
import torch.distributed.checkpoint as dcp

FORMAT = 1
KEEP = 2
_MANIFEST = "manifest.json"


class CheckpointError(Exception):
    pass


class Checkpoint(NamedTuple):
    path: Path
    manifest: dict[str, Any]


def _together(action: Callable[[], Any]) -> list[Any]:
    """Each rank's result. If any rank fails, all raise, so that none is left waiting."""
    result = error = None
    try:
        result = action()
    except (CheckpointError, OSError) as cause:
        error = str(cause)
    outcomes: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(outcomes, (result, error))
    if errors := [error for _, error in outcomes if error is not None]:
        raise CheckpointError(errors[0])
    return [result for result, _ in outcomes]


def _on_first_rank(action: Callable[[], Any]) -> Any:
    """Its result, on every rank."""
    return _together(action if dist.get_rank() == 0 else lambda: None)[0]


def _digest(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(2**24):
            digest.update(block)
    return digest.hexdigest()


def _digests(folder: Path, names: list[str]) -> dict[str, str]:
    mine = names[dist.get_rank() :: dist.get_world_size()]
    parts = _together(lambda: {name: _digest(folder / name) for name in mine})
    return {name: digest for part in parts for name, digest in part.items()}


def _seal(manifest: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(manifest | {"sha256": None}, sort_keys=True).encode()).hexdigest()


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _finished(folder: Path) -> list[Path]:
    found = (path for path in folder.iterdir() if re.fullmatch(r"step-\d+", path.name))
    return sorted(found, key=lambda path: int(path.name.removeprefix("step-")))


def _remove_unfinished(folder: Path) -> None:
    for path in folder.iterdir():
        if re.fullmatch(r"step-\d+\.partial", path.name):
            shutil.rmtree(path, ignore_errors=True)


@contextmanager
def claimed(folder: Path) -> Iterator[None]:
    """Keep other jobs out of `folder`, and check now that every rank sees what rank 0 writes there."""
    lock = folder / "lock"
    token = uuid.uuid4().hex
    held: list[int] = []  # the lock's descriptor

    def claim() -> str:
        folder.mkdir(parents=True, exist_ok=True)
        held.append(os.open(lock, os.O_RDWR | os.O_CREAT, 0o666))
        with suppress(OSError):  # some cluster file systems have no locks
            try:
                fcntl.flock(held[0], fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise CheckpointError(f"another job is using {folder}; stop it, or name another folder") from None
        _remove_unfinished(folder)
        os.pwrite(held[0], token.encode(), 0)
        os.fsync(held[0])
        return token

    def look() -> None:
        for _ in range(65):  # NFS may remember a missing file for a minute
            with suppress(OSError):
                if lock.read_text() == token:
                    return
            time.sleep(1)
        raise CheckpointError(f"rank {dist.get_rank()} does not share {folder} with rank 0; use a shared file system")

    try:
        token = _on_first_rank(claim)
        # On NFS, rank 0 would drop its lock if it opened and closed the file again.
        _together(look if dist.get_rank() else lambda: None)
        yield
    finally:
        for descriptor in held:
            os.close(descriptor)


def _manifest(path: Path) -> dict[str, Any]:
    try:
        manifest = json.loads((path / _MANIFEST).read_bytes())
        if manifest["format"] > FORMAT:
            raise CheckpointError(f"it has format {manifest['format']}, which needs a newer cpattn")
        if manifest["sha256"] == _seal(manifest):
            return manifest
    except (ValueError, KeyError, TypeError):
        pass
    raise CheckpointError(f"its {_MANIFEST} is damaged")


def latest(folder: Path) -> Checkpoint | None:
    """The newest checkpoint, after checking every byte. `folder` may also be one checkpoint."""
    found = _on_first_rank(lambda: [folder] if (folder / _MANIFEST).exists() else _finished(folder))
    if not found:
        return None
    try:
        manifest = _on_first_rank(lambda: _manifest(found[-1]))
        for name, digest in _digests(found[-1], list(manifest["files"])).items():
            if digest != manifest["files"][name]:
                raise CheckpointError(f"its file {name} is damaged")
    except CheckpointError as error:
        then = f"use {found[-2].name}" if len(found) > 1 else "start anew"
        raise CheckpointError(f"cannot load {found[-1]}: {error}. It is untouched; move it away to {then}.") from None
    return Checkpoint(found[-1], manifest)


def load(path: Path, tensors: dict[str, Any]) -> None:
    """Fill `tensors` in place, however they are sharded."""
    dcp.load(tensors, checkpoint_id=path)


def save(folder: Path, tensors: dict[str, Any], step: int, **facts: Any) -> None:
    final = folder / f"step-{step:08d}"
    partial = final.with_suffix(".partial")

    def publish() -> None:
        (partial / _MANIFEST).write_text(json.dumps(manifest | {"sha256": _seal(manifest)}, indent=1))
        _sync(partial / _MANIFEST)
        _sync(partial)
        partial.rename(final)
        _sync(folder)
        for old in _finished(folder)[:-KEEP]:
            old.rename(old.with_suffix(".partial"))  # or a kill would leave half of it, under a good name
        _remove_unfinished(folder)

    try:
        dcp.save(tensors, checkpoint_id=partial)
        names = _on_first_rank(lambda: sorted(path.name for path in partial.iterdir()))
        manifest = {"format": FORMAT, "step": step, **facts, "files": _digests(partial, names)}
        _on_first_rank(publish)
    except (CheckpointError, dcp.CheckpointException) as error:
        _on_first_rank(lambda: _remove_unfinished(folder))
        cause = next(iter(error.failures.values()))[0] if hasattr(error, "failures") else error
        raise CheckpointError(
            f"could not save step {step} in {folder}: {cause}. Is the disk full? Earlier checkpoints are intact."
        ) from None
