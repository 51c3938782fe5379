"""Reading text, JSON, CSV and Parquet files as a stream of documents."""

import os
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path

from qtool.data.columns import has_document
from qtool.data.csv_rows import csv_rows, starts_with_header
from qtool.data.documents import Document, RunningText
from qtool.data.json_rows import RowTooLongError, json_rows
from qtool.data.parquet_rows import is_parquet, parquet_rows
from qtool.data.rows import to_document
from qtool.errors import InputError
from qtool.system.text import read_lines

_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_CSV_SUFFIXES = (".csv", ".tsv")
_FRAGMENT_CHARACTERS = 1 << 14
_BLANK_LINE = " \n"  # WikiText's rows are empty where its raw text has this line.
_FRAGMENTS_TO_JUDGE = 20


def split_column(path: Path) -> tuple[Path, str | None]:
    """Split FILE#COLUMN into its two parts. A file that really has such a name is taken whole."""
    if not os.path.lexists(path):
        name = str(path)
        for index, character in enumerate(name):
            if character == "#" and os.path.lexists(name[:index]):
                return Path(name[:index]), name[index + 1 :]
    return path, None


def read_documents(path: Path, size: int | None = None, joined: bool = False) -> Iterator[Document]:
    """Yield a file's rows, or its text. With `size`, text comes in parts of about that many characters.

    The path may end in #COLUMN. `joined` is for rows that are the lines of one running text.
    """
    path, column = split_column(path)
    content = parquet_rows(path, column) if is_parquet(path) else _rows_or_text(path, column, size)
    if isinstance(content, RunningText):
        yield from _split_into_parts(content.fragments, size) if size else [content]
        return
    documents = (to_document(row, place, column) for row, place in content)
    if joined:
        lines = (line or _BLANK_LINE for line in documents if isinstance(line, str))
        yield from _split_into_parts(lines, size) if size else [RunningText(lines)]
        return
    for document in documents:
        if not isinstance(document, str):
            yield document
        elif size:
            yield from _split_into_parts(document.splitlines(keepends=True), size)
        elif document.strip():
            yield document


def _rows_or_text(
    path: Path, column: str | None, size: int | None
) -> Iterator[tuple[object, str]] | RunningText:
    """Open a file as rows or as plain text. Its name says which it holds, and failing that its start does."""
    fragments = read_lines(path, size or _FRAGMENT_CHARACTERS)
    name = path.name.lower().removesuffix(".gz")
    if name.endswith(_JSON_SUFFIXES):
        return json_rows(fragments, path)
    head: list[str] = []  # This keeps what is read to judge the file, since a pipe cannot be read twice.
    for fragment in fragments:
        head.append(fragment)
        if fragment.strip():
            break
    first_line = head[-1] if head else ""
    may_be_json = first_line.lstrip().startswith(("{", "[", "/", "#"))
    if may_be_json and _starts_with_json_row(head, fragments, path, column):
        return json_rows(chain(head, fragments), path)
    whole = chain(head, fragments)
    if name.endswith(_CSV_SUFFIXES) or starts_with_header(first_line, column):
        return csv_rows(whole, path, column)
    if column is not None:
        raise InputError(f"{path} has no column '{column}'. If it is plain text, leave out #{column}.")
    return RunningText(whole if first_line.strip() else iter(()))


class _UnreadableError(InputError):
    """The file cannot be read as text of any form."""


def _recorded(fragments: Iterator[str], record: list[str]) -> Iterator[str]:
    """Pass the fragments on and keep them. A failure to decode must not be taken for "this is not JSON"."""
    try:
        for fragment in fragments:
            record.append(fragment)
            yield fragment
    except InputError as error:
        raise _UnreadableError(str(error)) from None


def _starts_with_json_row(head: list[str], rest: Iterator[str], path: Path, column: str | None) -> bool:
    """Return whether the file starts with a row of a known form. What it reads of `rest` goes into `head`."""
    try:
        row, _ = next(json_rows(chain(list(head), _recorded(rest, head)), path), (None, ""))
    except _UnreadableError:
        raise
    except RowTooLongError:
        return "".join(head[:_FRAGMENTS_TO_JUDGE]).lstrip("[ \n").startswith('{"')
    except InputError:
        return False
    if isinstance(row, list):
        return bool(row) and isinstance(row[0], dict) and ("role" in row[0] or "from" in row[0])
    return isinstance(row, dict) and (column is not None or has_document(row))


def _split_into_parts(lines: Iterable[str], size: int) -> Iterator[str]:
    """Yield the text in parts of `size` to twice `size` characters, which end with a line where they can."""
    pending: list[str] = []
    length = 0
    for line in lines:
        for start in range(0, len(line), size):
            pending.append(line[start : start + size])
            length += len(pending[-1])
            if length >= size:
                yield "".join(pending)
                pending.clear()
                length = 0
    rest = "".join(pending)
    if rest.strip():
        yield rest
