"""Finding the documents of a file or a folder, and packing their bytes into sequences."""

from __future__ import annotations

import hashlib
import random
import re
import sys
import sysconfig
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from data_files import DataError, NotText, file_documents, read_text

START = 256  # the token that opens a document; 0 to 255 are its UTF-8 bytes
_ABOUT_THE_DATA = re.compile(
    r"(readme|licen[cs]e|citation)([._-][a-z]{2})?(\.(md|rst|txt|cff))?|(dataset_(infos?|dict)|state)\.json"
)
# Data in formats that cannot be read here. Shards may have no suffix at all.
_PACKED = ("", ".arrow", ".bin", ".bz2", ".gz", ".lz4", ".mds", ".npy", ".tar", ".tgz", ".xz", ".zip", ".zst", ".zstd")


def _files_below(folder: Path, parents: tuple[Path, ...] = ()) -> Iterator[Path]:
    """In order of their paths. Links are followed, unless they lead in a circle."""
    parents = (*parents, folder.resolve())
    for path in sorted(folder.iterdir()):
        if path.name.startswith("."):
            continue
        if path.is_dir():
            if path.resolve() not in parents:
                yield from _files_below(path, parents)
        elif path.is_file() or not path.exists():  # a broken link is a missing shard
            yield path


def _note(files: list[Path], what: str) -> None:
    if files:
        print(f"skipped {len(files)} files that {what}, such as {files[0]}", file=sys.stderr)


def _folder_documents(folder: Path, field: str, keep_readme: bool, always_quoted: bool) -> list[str]:
    documents, about, binary = [], [], []
    loading_script = folder / f"{folder.resolve().name}.py"
    files = list(_files_below(folder))
    has_other_code = any(file.suffix == ".py" and file != loading_script for file in files)
    for file in files:
        is_about = _ABOUT_THE_DATA.fullmatch(file.name.lower()) or (file == loading_script and not has_other_code)
        if is_about and not keep_readme:
            about.append(file)
            continue
        try:
            documents += file_documents(file, field, always_quoted)
        except NotText:
            binary.append(file)
    _note(about, "describe the data")
    _note(binary, "are not text")
    packed = [file for file in binary if file.suffix.lower() in _PACKED or file.suffix[1:].isdigit()]
    if sum(file.stat().st_size for file in packed) > sum(map(len, documents)):
        raise DataError(
            f"most of {folder} is in a format that cannot be read, such as {packed[0]}; "
            "save the data as JSON Lines or .parquet, or name a folder without it"
        )
    return documents


def read_documents(
    path: Path | None, field: str = "text", keep_readme: bool = False, *, always_quoted: bool = False
) -> list[str]:
    """A text file is one document. JSON Lines, CSV and Parquet have one per record.

    `None` gives the top-level classes and functions of Python's standard library.
    """
    if path is None:
        files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
        documents = [definition for file in files for definition in read_text(file).split("\n\n\n")]
    elif path.is_dir():
        documents = _folder_documents(path, field, keep_readme, always_quoted)
    else:
        documents = file_documents(path, field, always_quoted)
    documents = [document for document in documents if document.strip()]
    if not documents:
        raise DataError(
            f"no text in {path or 'the standard library'}; "
            "point --data at text, JSON Lines, CSV or Parquet, or at a folder of those"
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
