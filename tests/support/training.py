"""Running the training example on a pool of ranks."""

import json
from contextlib import nullcontext

import torch

import train

FLAGS = ["--steps", "12", "--seq-len", "151", "--batch-size", "2", "--window", "75", "--dim", "64"]


def losses(log):
    records = [json.loads(line) for line in log.read_text().splitlines()]
    assert [record["step"] for record in records] == list(range(1, len(records) + 1))
    return [record["loss"] for record in records]


def _on_this_rank(flags, context):
    try:
        with context():
            train.run_on(train.parse_arguments([*FLAGS, *map(str, flags)]), torch.device("cpu"))
    except SystemExit as error:
        return str(error)


def train_on(pool, folder, *flags, context=nullcontext):
    """The losses in the folder's log, or the message with which every rank stopped."""
    (message,) = set(pool.run(_on_this_rank, ["--log", folder / "log", *flags], context))
    return message or losses(folder / "log")
