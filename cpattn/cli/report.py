"""Results as a table or as JSON."""

from __future__ import annotations

import argparse
import json
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

Columns = Mapping[str, tuple[str, Callable[[Any], str]]]  # by key: the heading, and how to write a value


def _json_target(text: str) -> str:
    """Checked before minutes of measuring, by the rank that will write it."""
    will_write = text != "-" and os.environ.get("RANK", "0") == "0"
    if will_write and (Path(text).is_dir() or not Path(text).parent.is_dir()):
        raise argparse.ArgumentTypeError(f"must name a file in a folder that exists, got {text}")
    return text


def add_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--json",
        type=_json_target,
        nargs="?",
        const="-",
        metavar="FILE",
        help="also write JSON to FILE; alone, print only JSON",
    )


def mebibytes(size: float) -> str:
    return f"{size / 2**20:,.1f}"


def milliseconds(seconds: float) -> str:
    return f"{seconds * 1e3:,.2f}" if seconds < 0.1 else f"{seconds * 1e3:,.0f}"


def table(columns: Columns, rows: Sequence[Mapping[str, Any]]) -> str:
    """Columns that no row fills are left out."""
    padded_columns: list[list[str]] = []
    for key, (heading, write) in columns.items():
        if all(row.get(key) is None for row in rows):
            continue
        cells = [heading, *("" if row.get(key) is None else write(row[key]) for row in rows)]
        width = max(map(len, cells))
        pad = str.rjust if padded_columns else str.ljust
        padded_columns.append([pad(cell, width) for cell in cells])
    return "\n".join("  ".join(line).rstrip() for line in zip(*padded_columns, strict=True))


def write_json(target: str | None, result: Any) -> None:
    if target == "-":
        print(json.dumps(result, indent=2))
    elif target is not None:
        Path(target).write_text(json.dumps(result, indent=2) + "\n")
