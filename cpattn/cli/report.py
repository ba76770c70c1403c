"""Results as a table or as JSON."""

from __future__ import annotations

import argparse
import json
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

Columns = Mapping[str, tuple[str, Callable[[Any], str]]]  # by key: the heading, and how to write a value


def add_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--json", nargs="?", const="-", metavar="FILE", help="also write JSON to FILE; alone, print only JSON"
    )


def mebibytes(size: float) -> str:
    return f"{size / 2**20:,.1f}"


def milliseconds(seconds: float) -> str:
    return f"{seconds * 1e3:,.2f}" if seconds < 0.1 else f"{seconds * 1e3:,.0f}"


def table(columns: Columns, rows: Sequence[Mapping[str, Any]]) -> str:
    """Columns that no row fills are left out."""
    cells = [
        [heading, *("" if row.get(key) is None else write(row[key]) for row in rows)]
        for key, (heading, write) in columns.items()
        if any(row.get(key) is not None for row in rows)
    ]
    padded = [
        [(cell.rjust if index else cell.ljust)(max(map(len, column))) for cell in column]
        for index, column in enumerate(cells)
    ]
    return "\n".join("  ".join(line).rstrip() for line in zip(*padded, strict=True))


def write_json(target: str | None, result: Any) -> None:
    if target == "-":
        print(json.dumps(result, indent=2))
    elif target is not None:
        Path(target).write_text(json.dumps(result, indent=2) + "\n")
