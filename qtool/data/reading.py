"""Documents from text, JSON, CSV and Parquet files, read as a stream."""

import os
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path

from qtool.data.csv_rows import csv_rows, starts_with_header
from qtool.data.json_rows import RowTooLongError, json_rows
from qtool.data.kinds import Document, RunningText
from qtool.data.parquet_rows import is_parquet, parquet_rows
from qtool.data.rows import has_document, to_document
from qtool.errors import InputError
from qtool.system.text import read_lines

_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_CSV_SUFFIXES = (".csv", ".tsv")
_FRAGMENT = 1 << 14


def split_column(path: Path) -> tuple[Path, str | None]:
    """FILE#COLUMN as its two parts. A file that really has such a name is taken whole."""
    if not os.path.lexists(path):
        for index, character in enumerate(name := str(path)):
            if character == "#" and os.path.lexists(name[:index]):
                return Path(name[:index]), name[index + 1 :]
    return path, None


def read_documents(path: Path, size: int | None = None, joined: bool = False) -> Iterator[Document]:
    """A file's rows, or its text. With `size`, text comes in parts of about that many characters.

    The path may end in #COLUMN. `joined` is for rows that are the lines of one running text.
    """
    path, column = split_column(path)
    found = parquet_rows(path, column) if is_parquet(path) else _rows_or_text(path, column, size)
    if isinstance(found, RunningText):
        yield from _parts(found.fragments, size) if size else [found]
        return
    documents = (to_document(row, place, column) for row, place in found)
    if joined:
        lines = (row or " \n" for row in documents if isinstance(row, str))
        yield from _parts(lines, size) if size else [RunningText(lines)]
        return
    for document in documents:
        if not isinstance(document, str):
            yield document
        elif size:
            yield from _parts(document.splitlines(keepends=True), size)
        elif document.strip():
            yield document


def _rows_or_text(
    path: Path, column: str | None, size: int | None
) -> Iterator[tuple[object, str]] | RunningText:
    """The name says which form the file has, and failing that its start does."""
    fragments = read_lines(path, size or _FRAGMENT)
    name = path.name.lower().removesuffix(".gz")
    if name.endswith(_JSON_SUFFIXES):
        return json_rows(fragments, path)
    head: list[str] = []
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
    try:
        for fragment in fragments:
            record.append(fragment)
            yield fragment
    except InputError as error:
        raise _UnreadableError(str(error)) from None


def _starts_with_json_row(head: list[str], rest: Iterator[str], path: Path, column: str | None) -> bool:
    """What this reads of `rest` is added to `head`, since a pipe cannot be read again."""
    try:
        row, _ = next(json_rows(chain(list(head), _recorded(rest, head)), path), (None, ""))
    except _UnreadableError:
        raise
    except RowTooLongError:
        return "".join(head[:20]).lstrip("[ \n").startswith('{"')
    except InputError:
        return False
    if isinstance(row, list):
        return bool(row) and isinstance(row[0], dict) and ("role" in row[0] or "from" in row[0])
    return isinstance(row, dict) and (column is not None or has_document(row))


def _parts(lines: Iterable[str], size: int) -> Iterator[str]:
    held: list[str] = []
    length = 0
    for line in lines:
        for start in range(0, len(line), size):
            held.append(line[start : start + size])
            length += len(held[-1])
            if length >= size:
                yield "".join(held)
                held.clear()
                length = 0
    rest = "".join(held)
    if rest.strip():
        yield rest
