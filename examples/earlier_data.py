"""A run goes on with the documents that it began with, even if an earlier release read its files in another way."""

from __future__ import annotations

import argparse
import sys
from contextlib import suppress
from pathlib import Path

from corpus import Corpus, read_documents
from data_files import DataError, NotText, file_documents, read_text

_JSON_LINES = (".jsonl", ".ndjson", ".jsonlines", ".json")


def _as_c63dde9(args: argparse.Namespace) -> list[str]:
    """It read JSON Lines by their suffix, and every other file that is not packed as one text."""
    files = [args.data]
    if args.data.is_dir():
        below = (file.relative_to(args.data) for file in sorted(args.data.rglob("*")) if file.is_file())
        files = [args.data / file for file in below if not any(part.startswith(".") for part in file.parts)]

    def documents_of(file: Path) -> list[str]:
        with suppress(NotText):
            if file.suffix.lower() in _JSON_LINES:
                return file_documents(file, args.text_field)
            if file.suffix.lower() != ".gz":
                return [read_text(file, allows_pointer=True)]
        return []

    return [document for file in files for document in documents_of(file) if document.strip()]


def _as_53f05df(args: argparse.Namespace) -> list[str]:
    return read_documents(args.data, args.text_field, args.keep_readme, always_quoted=True)


def corpus_with(digest: str, args: argparse.Namespace) -> Corpus | None:
    for read in (_as_53f05df, _as_c63dde9) if args.data is not None else ():
        with suppress(DataError):
            if (corpus := Corpus(read(args), args.seed)).digest() == digest:
                print(f"reading {args.data} as the release did that began this run", file=sys.stderr)
                return corpus
    return None
