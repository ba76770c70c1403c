"""Reading documents, and packing their bytes into sequences."""

from __future__ import annotations

import codecs
import hashlib
import json
import random
import sys
import sysconfig
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

START = 256  # the token that opens a document; 0 to 255 are its UTF-8 bytes
_JSON_LINES = (".jsonl", ".ndjson", ".jsonlines", ".json")
_BYTE_ORDER_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


class DataError(Exception):
    pass


class NotText(DataError):
    pass


def _unix_lines(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_text(path: Path) -> str:
    try:
        raw = path.read_bytes()
    except OSError as error:
        raise DataError(f"cannot read {path}: {error.strerror}") from None
    encoding = next((name for mark, name in _BYTE_ORDER_MARKS if raw.startswith(mark)), "utf-8-sig")
    if encoding == "utf-8-sig" and b"\0" in raw:
        raise NotText(f"{path} is not text; unpack it, or save it as UTF-8")
    try:
        return _unix_lines(raw.decode(encoding))
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise DataError(
            f"{path}, line {line}: byte {raw[error.start]:#x} is not UTF-8; save the file as UTF-8"
        ) from None


def _json_documents(path: Path, text: str, field: str) -> list[str]:
    """One JSON value after another, a line each or spread out. An array stands for its items."""
    decoder, documents, start = json.JSONDecoder(strict=False), [], 0

    def error_at(offset: int, problem: str) -> DataError:
        return DataError(f"{path}, line {text.count(chr(10), 0, offset) + 1}: {problem}")

    while start < len(text):
        if text[start].isspace() or text[start] == "\ufeff":  # files joined end to end keep their marks
            start += 1
            continue
        try:
            value, stop = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            raise error_at(start, f"not valid JSON ({error.msg}); mend or remove it") from None
        for record in value if isinstance(value, list) else [value]:
            document = record.get(field) if isinstance(record, dict) else record
            if not isinstance(document, str):
                found = f"the fields {list(record)}" if isinstance(record, dict) else repr(record)[:40]
                raise error_at(start, f"no string under {field!r} in {found}; name the field with --text-field")
            documents.append(_unix_lines(document))
        start = stop
    return documents


def _file_documents(path: Path, field: str) -> list[str]:
    text = read_text(path)
    return _json_documents(path, text, field) if path.suffix.lower() in _JSON_LINES else [text]


def read_documents(path: Path | None, field: str = "text") -> list[str]:
    """A text file is one document, and JSON Lines has one per record.

    `None` gives the top-level classes and functions of Python's standard library.
    """
    if path is None:
        files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
        documents = [definition for file in files for definition in read_text(file).split("\n\n\n")]
    elif path.is_dir():
        documents, skipped = [], []
        for file in sorted(path.rglob("*")):
            if file.is_file() and not any(part.startswith(".") for part in file.relative_to(path).parts):
                try:
                    documents += _file_documents(file, field)
                except NotText:
                    skipped.append(file)
        if skipped:
            print(f"skipped {len(skipped)} files that are not text, such as {skipped[0]}", file=sys.stderr)
    else:
        documents = _file_documents(path, field)
    documents = [document for document in documents if document.strip()]
    if not documents:
        raise DataError(
            f"no text in {path or 'the standard library'}; point --data at a text file, folder or JSON Lines"
        )
    return documents


class Corpus:
    """The documents, shuffled and laid end to end in a loop. A sequence depends only on its number."""

    def __init__(self, documents: list[str], seed: int) -> None:
        encoded = [document.encode(errors="replace") for document in documents]
        random.Random(seed).shuffle(encoded)
        # 0xFF is no byte of UTF-8, so it can stand for START in one byte.
        self.stream = np.frombuffer(b"".join(b"\xff" + document for document in encoded), dtype=np.uint8)

    def digest(self) -> str:
        return f"sha256:{hashlib.sha256(self.stream.data).hexdigest()[:16]}"

    def sequence(self, number: int, seq_len: int, count: int = 1) -> tuple[Tensor, list[int]]:
        """`count` sequences from that one on as tokens `[1, count * seq_len]`, and their documents' boundaries."""
        tokens = self.stream[(number * seq_len + np.arange(count * seq_len)) % len(self.stream)].astype(np.int64)
        tokens[tokens == 0xFF] = START
        boundaries = {*range(0, len(tokens) + 1, seq_len), *np.flatnonzero(tokens == START).tolist()}
        return torch.from_numpy(tokens)[None], sorted(boundaries)
