"""Reading the documents of one file: text, JSON Lines, CSV or Parquet.

`datasets` would read some files in another way, such as a cell "NA" or a quote in a TSV, and refuses others, such as
UTF-16. A checkpoint resumes only on the very documents that it began with, so this reader could not be dropped for it.
"""

from __future__ import annotations

import codecs
import csv
import gzip
import io
import json
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

# A format's suffix may be followed by the number of a shard, as in `train.jsonl.00`, and then by `.gz`.
_FORMAT = re.compile(r"\.(jsonl|ndjson|jsonlines|json|csv|tsv|parquet)([._-](part)?[\d_of-]+|\.a[a-z])?(\.gz)?$")
_BYTE_ORDER_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_SEPARATORS = ",;\t|"
_NAMED_SEPARATOR = re.compile(r"\Asep=.\n")  # a first line for Excel
Records = Iterator[tuple[str, Any]]  # each with its place in the file, for messages


class DataError(Exception):
    pass


class NotText(DataError):
    pass


def _unix_lines(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_text(path: Path, allows_pointer: bool = False) -> str:
    try:
        raw = path.read_bytes()
    except OSError as error:
        raise DataError(f"cannot read {path}: {error.strerror}") from None
    if raw.startswith(b"version https://git-lfs") and not allows_pointer:
        raise DataError(f"{path} is only a Git LFS pointer; run git lfs pull")
    if path.suffix.lower() == ".gz":
        try:
            raw = gzip.decompress(raw)
        except (OSError, EOFError, zlib.error) as error:
            raise DataError(f"cannot unpack {path}: {error}; fetch it again") from None
    encoding = next((name for mark, name in _BYTE_ORDER_MARKS if raw.startswith(mark)), "utf-8-sig")
    if encoding == "utf-8-sig" and b"\0" in raw:
        raise NotText(f"{path} is not text; save it as UTF-8 text, JSON Lines, CSV or .parquet")
    try:
        return _unix_lines(raw.decode(encoding))
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise DataError(
            f"{path}, line {line}: byte {raw[error.start]:#x} is not UTF-8; save the file as UTF-8"
        ) from None


def _json_records(path: Path, text: str) -> Records:
    """One JSON value after another, a line each or spread out. An array stands for its items."""
    decoder = json.JSONDecoder(strict=False)
    start, line = 0, 1
    while start < len(text):
        stop = start + 1
        if not text[start].isspace() and text[start] != "\ufeff":  # files joined end to end keep their marks
            try:
                value, stop = decoder.raw_decode(text, start)
            except json.JSONDecodeError as error:
                raise DataError(f"{path}, line {line}: not valid JSON ({error.msg}); mend or remove it") from None
            for record in value if isinstance(value, list) else [value]:
                yield f"line {line}", record
        line += text.count("\n", start, stop)
        start = stop


def _plain(name: str) -> str:
    return name.strip().lower()


def _columns(header: str, field: str, usual: str) -> tuple[str, list[str]]:
    """The separator and the names. A spreadsheet separates by semicolons where the comma is the decimal mark."""
    names = {each: next(csv.reader([header], delimiter=each), []) for each in usual + _SEPARATORS}
    separator = max(names, key=lambda each: (_plain(field) in map(_plain, names[each]), len(names[each])))
    if field in names[separator]:
        return separator, names[separator]
    return separator, [field if _plain(name) == _plain(field) else name for name in names[separator]]


def _has_quoted_cells(text: str) -> bool:
    """A plain TSV has no quoting, so a quote is text. But spreadsheets and pandas quote its cells as in a CSV."""
    lines = [line.split("\t") for line in text.split("\n") if line]
    if not lines or lines[0][0].startswith('"'):
        return True
    try:
        rows = list(filter(None, csv.reader(io.StringIO(text), delimiter="\t", strict=True)))
    except csv.Error:
        return False
    if len(set(map(len, lines))) > 1 and len(set(map(len, rows))) == 1:  # a cell has a tab or a line end
        return True
    if len(rows) < len(lines):  # only a doubled quote tells a cell of several lines from several rows
        return '""' in text
    quoted = (cell for line in lines for cell in line if cell.startswith('"'))
    return all(cell == '""' or '""' in cell[1:-1] for cell in quoted)


def _table_records(path: Path, text: str, kind: str, field: str, always_quoted: bool) -> Records:
    csv.field_size_limit(2**31 - 1)
    text = _NAMED_SEPARATOR.sub("", text).lstrip("\n")
    header = text.partition("\n")[0]
    separator, names = _columns(header, field, usual="\t" if kind == "tsv" else ",")
    is_quoted = kind == "csv" or separator != "\t" or always_quoted or _has_quoted_cells(text)
    rows = csv.DictReader(
        io.StringIO(text),
        delimiter=separator,
        quoting=csv.QUOTE_MINIMAL if is_quoted else csv.QUOTE_NONE,
        skipinitialspace=f"{separator} {field}" in header,
        restval="",
        strict=True,
    )
    try:
        if rows.fieldnames is not None and field not in rows.fieldnames:
            rows.fieldnames = names
        for row in rows:
            if None in row:
                raise csv.Error("more cells than the first row has names")
            yield f"line {rows.line_num}", row
    except csv.Error as error:
        raise DataError(
            f"{path}, near line {rows.line_num}: {error}; name the columns in the first row, "
            f"separate cells by {separator!r}, and quote the text"
        ) from None


def _parquet_records(path: Path, field: str) -> Records:
    try:
        from pyarrow import ArrowException, parquet
    except ImportError:
        raise DataError(f"reading {path} needs pyarrow; pip install pyarrow") from None
    try:
        file = parquet.ParquetFile(path)
        columns = [field] if field in file.schema_arrow.names else None  # all, for the message
        records = (record for batch in file.iter_batches(1024, columns=columns) for record in batch.to_pylist())
        for number, record in enumerate(records, 1):
            yield f"row {number}", record
    except (OSError, ArrowException) as error:
        raise DataError(f"cannot read {path} as Parquet: {error} Fetch it again; after a clone, git lfs pull") from None


def _starts_with_a_record(path: Path, text: str, field: str) -> bool:
    """For JSON Lines under a name that does not say so, such as `part-00000`."""
    try:
        first = json.loads(text.lstrip().partition("\n")[0], strict=False)
    except json.JSONDecodeError:
        return False
    has_suffix = path.suffix[1:].isalpha() and path.suffix.lower() != ".gz"
    return isinstance(first, dict) and (field in first or not has_suffix)


def _holds(name: str, value: Any) -> str:
    """What a field holds in place of text, and the cure."""
    item = value[0] if isinstance(value, list) and value else None
    if isinstance(item, dict):
        return f"{name!r} holds chat messages; render them into a string field with tokenizer.apply_chat_template"
    if isinstance(item, int):
        return f"{name!r} holds token ids; decode them into a string field with tokenizer.decode"
    return f"{name!r} holds {repr(value)[:40]}; mend or remove that record"


def _problem(record: Any, field: str) -> str:
    if not isinstance(record, dict):
        return f"no string or record, but {repr(record)[:40]}; mend or remove it"
    if field in record:
        return f"no string: {_holds(field, record[field])}"
    advice = [_holds(name, value) for name, value in record.items() if isinstance(value, list) and value][:1]
    strings = [name for name, value in record.items() if isinstance(value, str)]
    if strings:
        advice.append(f"name one of {strings} with --text-field")
    return f"no string under {field!r} in the fields {list(record)}; {', or '.join(advice) or 'none holds text'}"


def file_documents(path: Path, field: str, always_quoted: bool = False) -> list[str]:
    """Each record's `field`, or all of a text file. `always_quoted` reads every TSV by the rules of CSV."""
    named = _FORMAT.search(path.name.lower())
    kind = named and named[1]
    if kind == "parquet":
        records = _parquet_records(path, field)
    else:
        text = read_text(path)
        if kind in ("csv", "tsv"):
            records = _table_records(path, text, kind, field, always_quoted)
        elif kind or _starts_with_a_record(path, text, field):
            records = _json_records(path, text)
        else:
            return [text]
    documents = []
    for place, record in records:
        document = record.get(field) if isinstance(record, dict) else record
        if not isinstance(document, str):
            raise DataError(f"{path}, {place}: {_problem(record, field)}")
        documents.append(_unix_lines(document))
    return documents
