"""The paths under which released pickles know our classes. A pickle names the module that a class lived in."""

from __future__ import annotations

import importlib
import sys

_NOW_AT = {
    "context": "distributed.context",
    "encoding": "utils.encoding",
    "layout": "sequence.layout",
    "mask": "sequence.mask",
    "modules.dot_product": "modules.te.dot_product",
    "modules.fused_softmax": "modules.te.fused_softmax",
    "sharding": "distributed.sharding",
    "team": "distributed.team",
}


def register() -> None:
    for old, new in _NOW_AT.items():
        sys.modules[f"{__package__}.{old}"] = importlib.import_module(f"{__package__}.{new}")
