"""Tables that say what becomes of each field of another package's settings."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Sequence
from fnmatch import fnmatch
from typing import Any, NamedTuple

HONOURED, REFUSED, IRRELEVANT = "honoured", "refused", "irrelevant"


class Row(NamedTuple):
    verdict: str
    reason: str
    names: str  # separated by spaces; `*` stands for any ending


def row_in(table: Sequence[Row], name: str) -> Row | None:
    return next((row for row in table if any(fnmatch(name, pattern) for pattern in row.names.split())), None)


def unlisted(table: Sequence[Row], cls: type, packages: tuple[str, ...]) -> list[dataclasses.Field[Any]]:
    """Those that the packages declare and the table lacks. The fields of a user's subclass are the user's to apply."""
    own = next((base for base in cls.__mro__ if base.__module__.startswith(packages)), None)
    fields = dataclasses.fields(own) if dataclasses.is_dataclass(own) else ()
    return [field for field in fields if row_in(table, field.name) is None]


def refuse_changed(settings: Any, fields: Iterable[dataclasses.Field[Any]], package: str) -> None:
    """A later release's new field is accepted only at its default."""
    for field in fields:
        default = field.default_factory() if callable(field.default_factory) else field.default
        value = getattr(settings, field.name)
        if value is not default and (default is None or value != default):
            raise NotImplementedError(
                f"cpattn does not know {type(settings).__name__}.{field.name} of {package}; "
                "leave it at its default, or upgrade cpattn"
            )
