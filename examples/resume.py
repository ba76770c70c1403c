"""What a training run must remember to go on where it stopped."""

from __future__ import annotations

import argparse
import json
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

import checkpoints
import earlier_data
from corpus import Corpus, DataError, read_documents
from model import Llama

_SETTINGS = ("seq_len", "batch_size", "window", "dropout", "lr", "seed")


def _generators(device: torch.device) -> dict[str, torch.Generator]:
    """All ranks seed these alike and draw alike, so one copy of their state serves any number of ranks."""
    on_gpu = {"cuda": torch.cuda.default_generators[torch.cuda.current_device()]} if device.type == "cuda" else {}
    return {"cpu": torch.default_generator, **on_gpu}


def _tensors(model: Llama, optimizer: torch.optim.AdamW, step: int) -> dict[str, Any]:
    """Named after the weights, so that they fit any split of the model, and any torch's AdamW."""
    tensors = {}
    for name, weight in model.named_parameters():
        if not (state := optimizer.state[weight]):
            state |= {moment: torch.zeros_like(weight) for moment in ("exp_avg", "exp_avg_sq")}
            state["step"] = torch.tensor(float(step))
        tensors[f"model.{name}"] = weight.detach()
        tensors |= {f"optimizer.{name}.{moment}": state[moment] for moment in ("exp_avg", "exp_avg_sq")}
    return tensors


def _corpus(args: argparse.Namespace, saved_digest: str | None) -> Corpus:
    try:
        corpus = Corpus(read_documents(args.data, args.text_field, args.keep_readme), args.seed)
    except DataError:
        if saved_digest is None or (earlier := earlier_data.corpus_with(saved_digest, args)) is None:
            raise
        return earlier
    if saved_digest is None or saved_digest == corpus.digest():
        return corpus
    return earlier_data.corpus_with(saved_digest, args) or corpus


class Run:
    """The corpus and the position of a run, and its checkpoints if it has a `--checkpoint-dir`."""

    def __init__(self, args: argparse.Namespace, replicas: int) -> None:
        self._folder = args.checkpoint_dir
        self.terminated = False
        found = checkpoints.latest(self._folder) if self._folder else None
        self._path = None if found is None else found.path
        self._saved = {} if found is None else found.manifest
        if self._path is not None and self._path == self._folder:
            raise checkpoints.CheckpointError(f"{self._folder} is one checkpoint; name the folder that holds it")
        self.step = self._saved.get("step", 0)
        self.rows = self._saved.get("rows", 0)  # the sequences that it has read
        saved = self._saved.get("settings", {})
        if saved:
            saved.setdefault("attention_every", 1)  # older checkpoints lack it
        args.batch_size = args.batch_size or saved.get("batch_size", replicas)
        self.corpus = _corpus(args, saved.get("data"))
        self._settings = asdict(args.shape) | {name: getattr(args, name) for name in _SETTINGS}
        self._settings["data"] = self.corpus.digest() if self._folder else None
        changed = [name for name in saved if saved[name] != self._settings[name]]
        if changed:
            flags = (f"--{name.replace('_', '-')} {saved[name]}, not {self._settings[name]}" for name in changed)
            hint = " If its data included a README, pass --keep-readme." if "data" in changed else ""
            raise checkpoints.CheckpointError(
                f"{self._path} was trained with {'; '.join(flags)}. Pass the same again, or name another folder.{hint}"
            )

    def restore(self, model: Llama, optimizer: torch.optim.AdamW, device: torch.device) -> None:
        if self._path is None:
            return
        checkpoints.load(self._path, _tensors(model, optimizer, self.step))
        for name, generator in _generators(device).items():
            if state := self._saved["rng"].get(name):
                generator.set_state(torch.tensor(list(bytes.fromhex(state)), dtype=torch.uint8))
        if dist.get_rank() == 0:
            print(f"resumed from {self._path}", flush=True)

    def save(self, model: Llama, optimizer: torch.optim.AdamW, device: torch.device) -> None:
        rng = {name: bytes(each.get_state().tolist()).hex() for name, each in _generators(device).items()}
        tensors = _tensors(model, optimizer, self.step)
        checkpoints.save(self._folder, tensors, self.step, rows=self.rows, settings=self._settings, rng=rng)

    @contextmanager
    def catching_sigterm(self) -> Iterator[None]:
        """The handler only takes note. The ranks save together, at the end of the step."""
        handler = (lambda *_: setattr(self, "terminated", True)) if self._folder else signal.getsignal(signal.SIGTERM)
        before = signal.signal(signal.SIGTERM, handler)
        try:
            yield
        finally:
            signal.signal(signal.SIGTERM, before)


def cut_log(path: Path, step: int) -> None:
    """Keep the records up to `step`. Later ones will be written again, and the last may be torn."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if not path.is_file():
        return
    with path.open("r+b") as log:
        size = 0
        for line in log:
            try:
                if not line.endswith(b"\n") or json.loads(line)["step"] > step:
                    break
            except (ValueError, KeyError, TypeError):
                break
            size += len(line)
        log.truncate(size)
