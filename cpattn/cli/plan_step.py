"""`cpattn plan --lengths`: a whole step on samples of mixed lengths, under fixed groups and under `cp_size="auto"`."""

from __future__ import annotations

import argparse
import re
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from cpattn_kernels.indexing.ranges import Ints, cdiv, ints

from ..planning.cost import step
from ..planning.cost.step import Layer, Split
from ..planning.hardware.machine import Cluster
from ..sequence import bins
from ..sequence.layout import Layout
from ..sequence.mask import Mask
from ..utils import limits
from . import report, workload
from .workload import above

_DEFAULTS = {"tokens_per_rank": 16_384, "steps": 4}
_OF_ONE_CALL = {"seq_len": None, "batch": 1, "mask": None, "window": None, "median": None, "sigma": None, "seed": None}
_PADDED_BATCH = 4
_MLP_WIDTH = 3.5  # over the model's, as in Llama 3
_COLUMNS: report.Columns = {
    "name": ("the step runs as", str),
    "group_sizes": ("ranks per group", lambda sizes: " or ".join(map(str, sizes))),
    "useful": ("useful tokens", "{:.0%}".format),
    "modelled_seconds": ("modelled ms", report.milliseconds),
    "of_ideal": ("of ideal", "{:.2f}".format),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("a whole step", "With --lengths, it compares ways to run a step.").add_argument
    add("--lengths", type=Path, metavar="FILE", help="the samples' numbers of tokens, in training order")
    add("--tokens-per-rank", type=above(0), help=f"in a step, on average (default: {_DEFAULTS['tokens_per_rank']})")
    add("--steps", type=above(0), help=f"how many to take the mean of (default: {_DEFAULTS['steps']})")


def check_flags(args: argparse.Namespace) -> None:
    of_one_call = _OF_ONE_CALL | {"layout": "auto", "plot": None}
    unused = dict.fromkeys(_DEFAULTS) if args.lengths is None else of_one_call
    for name, default in unused.items():
        if getattr(args, name) != default:
            relation = "without" if args.lengths is None else "with"
            raise ValueError(f"--{name.replace('_', '-')} would have no effect {relation} --lengths")


def read_lengths(path: Path) -> Ints:
    """Numbers between spaces, commas or line ends; a JSON list will do."""
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise ValueError(f"{path} is not text in UTF-8; save it in that encoding") from None
    lengths = []
    for number, line in enumerate(text.splitlines(), start=1):
        for word in re.findall(r"[^\s,\[\]]+", line):
            if not re.fullmatch(r"[1-9]\d{0,8}", word):
                raise ValueError(f"line {number} of {path} has {word[:20]!r}; write only lengths, such as 2048")
            lengths.append(int(word))
    if not lengths:
        raise ValueError(f"{path} has no lengths; write each sample's number of tokens on a line")
    return ints(lengths)


def _steps(lengths: Ints, tokens: int, count: int) -> Iterator[Ints]:
    """Each takes samples until it has so many tokens. A short file is read again."""
    bounds, first = lengths.cumsum(), 0
    for _ in range(count):
        rounds, rest = divmod(int(bounds[first] - lengths[first]) + tokens - 1, int(bounds[-1]))
        stop = rounds * len(lengths) + int(bounds.searchsorted(rest, "right")) + 1
        limits.check("--tokens-per-rank", stop - first, "documents")
        yield lengths[np.arange(first, stop) % len(lengths)]
        first = stop % len(lengths)


def _pairs(lengths: Ints) -> Ints:
    return lengths * (lengths + 1) // 2


def _padded(layer: Layer, lengths: Ints, groups: int, cluster: Cluster) -> tuple[float, int]:
    """The seconds, and the tokens that are run. All groups wait for the one with the longest row."""
    group = step.first_group(cluster, groups)
    seconds, slots = 0.0, 0
    for first in range(0, len(lengths), groups * _PADDED_BATCH):
        samples = lengths[first : first + groups * _PADDED_BATCH]
        batches = np.split(samples, range(_PADDED_BATCH, len(samples), _PADDED_BATCH))
        slots += sum(len(batch) * int(batch.max()) for batch in batches)
        slowest = max(batches, key=lambda batch: len(batch) * batch.max())
        layout = Layout.zigzag(int(slowest.max()), len(group.nodes))
        seconds += step.seconds_of_row(layer, Mask(causal=True), layout, group, batch=len(slowest))
    return seconds, slots


def _packed(layer: Layer, lengths: Ints, split: Split, cluster: Cluster) -> tuple[float, int]:
    """Of a split with one pass."""
    group = step.first_group(cluster, split.groups)
    rows = (lengths[split.group_of == each] for each in range(split.groups))
    return max(step.seconds_of_documents(layer, row, group) for row in rows), int(lengths.sum())


def _in_order(lengths: Ints, groups: int) -> Split:
    """Each group fills its row with the next samples."""
    return Split(groups, np.zeros_like(lengths), (lengths.cumsum() - lengths) * groups // lengths.sum())


def _ways(layer: Layer, lengths: Ints, fixed_groups: int, cluster: Cluster) -> dict[str, tuple[int, float, int]]:
    """By name: the number of groups, the seconds, and the tokens that are run."""
    chosen = step.choose_split(layer, lengths, _pairs(lengths), cluster, None)
    splits = {
        "fixed groups, packed": _in_order(lengths, fixed_groups),
        "one row over all ranks": _in_order(lengths, 1),
        'cp_size="auto"': chosen,
    }
    padded = f"fixed groups, padded batches of {_PADDED_BATCH}"
    ways = {padded: (fixed_groups, *_padded(layer, lengths, fixed_groups, cluster))}
    return ways | {name: (each.groups, *_packed(layer, lengths, each, cluster)) for name, each in splits.items()}


def _layer(args: argparse.Namespace, device_type: str) -> Layer:
    (load,) = workload.from_arguments(args, device_type)
    width = load.heads * load.dim
    parameters = width * (2 * width + 2 * load.kv_heads * load.dim + int(3 * _MLP_WIDTH * width))
    return Layer(load.heads, load.kv_heads, load.dim, parameters, load.dtype.itemsize, device_type)


def run(args: argparse.Namespace, cluster: Cluster, device_type: str) -> None:
    per_rank, count = (getattr(args, name) or default for name, default in _DEFAULTS.items())
    layer, lengths, ranks = _layer(args, device_type), read_lengths(args.lengths), args.ranks
    limits.check("--tokens-per-rank", per_rank * ranks, "tokens")
    try:
        bins.refuse_too_long(lengths, ranks, per_rank)
    except ValueError as error:
        raise ValueError(str(error).replace("max_tokens_per_rank=", "--tokens-per-rank ")) from None
    fixed_size = next(size for size in range(cdiv(int(lengths.max()), per_rank), ranks + 1) if ranks % size == 0)

    steps = list(_steps(lengths, per_rank * ranks, count))
    taken = np.concatenate(steps)
    ideal = layer.ideal_seconds(int(taken.sum()) / ranks, float(_pairs(taken).sum()) / ranks, cluster.machine)
    by_step = [_ways(layer, each, ranks // fixed_size, cluster) for each in steps]
    rows: list[dict[str, Any]] = []
    for name in by_step[0]:
        groups, seconds, slots = zip(*(ways[name] for ways in by_step), strict=True)
        rows.append(
            {
                "name": name,
                "group_sizes": sorted({ranks // each for each in groups}),
                "useful": int(taken.sum()) / sum(slots),
                "modelled_seconds": sum(seconds) / count,
                "of_ideal": ideal / sum(seconds),
            }
        )
    title = (
        f"{count} steps of about {len(taken) // count:,} samples, the longest of {taken.max():,} tokens, on {ranks} "
        f"ranks; forward and backward of one layer with {layer.parameters / 1e6:,.0f} million parameters"
    )
    if args.json != "-":
        print(f"{title}\nModelled, not measured, with the host counted: {cluster.machine.name}\n")
        print(report.table(_COLUMNS, rows))
    report.write_json(args.json, {"workload": title, "ranks": ranks, "machine": asdict(cluster.machine), "rows": rows})
