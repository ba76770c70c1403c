"""The paths under which released pickles know our classes. A pickle names the module that a class lived in."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Mapping
from pkgutil import resolve_name
from types import ModuleType

# A whole module that has moved, or `module:name` for one name that has moved or been renamed.
_NOW_AT = {
    "cpattn.context": "cpattn.distributed.context",
    "cpattn.distributed.sharding:Seat": "cpattn.moved:Unread",
    "cpattn.distributed.team:Team": "cpattn.distributed.group_spec:GroupSpec",
    "cpattn.encoding": "cpattn.utils.encoding",
    "cpattn.layout": "cpattn.sequence.layout",
    "cpattn.mask": "cpattn.sequence.mask",
    "cpattn.modules.dot_product": "cpattn.modules.te.dot_product",
    "cpattn.modules.fused_softmax": "cpattn.modules.te.fused_softmax",
    "cpattn.planning.blueprint:Ahead": "cpattn.planning.call_plan:PlannedAhead",
    "cpattn.sharding": "cpattn.distributed.sharding",
    "cpattn.team:Team": "cpattn.distributed.group_spec:GroupSpec",
    "cpattn_kernels.decoding:Decoder": "cpattn_kernels.decoding.multi_token:Decoder",
    "cpattn_kernels.decoding:Pages": "cpattn_kernels.decoding.multi_token:Pages",
    "cpattn_kernels.decoding:_Block": "cpattn_kernels.decoding.multi_token:_Block",
    "cpattn_kernels.ranges": "cpattn_kernels.indexing.ranges",
    "cpattn_kernels.rows": "cpattn_kernels.indexing.rows",
    "cpattn_kernels.token_decoding.tables": "cpattn_kernels.decoding.single_token.tables",
}


class Unread:
    """Stands for a named tuple that old pickles hold, and that nothing reads any more."""

    def __new__(cls, *fields: object) -> Unread:
        return super().__new__(cls)


def register(now_at: Mapping[str, str] = _NOW_AT) -> None:
    for old, new in now_at.items():
        if ":" not in old:
            sys.modules[old] = importlib.import_module(new)
            continue
        value = resolve_name(new)
        module, name = old.split(":")
        setattr(sys.modules.setdefault(module, ModuleType(module)), name, value)
