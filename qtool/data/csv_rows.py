"""The rows of a CSV or TSV file, under the names in its header."""

import csv
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path

from qtool.data.rows import COLUMNS, has_document, no_document
from qtool.errors import InputError
from qtool.system import input_limits

_DELIMITERS = ",\t;|"
_NO_DELIMITER = "\x1f"  # In a file of one column, commas belong to the text.
_LINES_ABOVE_HEADER = 20
_BARE_NAME = re.compile(r"\w*")


@dataclass(frozen=True)
class _Header:
    names: list[str]
    delimiter: str
    padded: bool
    """Whether a space follows each delimiter. If not, a space at the start of a cell is part of it."""


def starts_with_header(line: str, column: str | None) -> bool:
    """Whether a file is a table by its first line, whatever its name. Prose must never pass for one."""
    header = _header(line, column)
    if header is None or column is not None:
        return header is not None
    bare = all(_BARE_NAME.fullmatch(name) for name in header.names)
    return len(header.names) > 1 and bare and not header.padded


def csv_rows(fragments: Iterator[str], path: Path, column: str | None) -> Iterator[tuple[object, str]]:
    """Each row that is not blank, with its place in words."""
    lines = _whole_lines(fragments, path)
    head = list(islice(lines, _LINES_ABOVE_HEADER))
    if not "".join(head).strip():
        return
    above, header = _find_header(head, path, column)
    csv.field_size_limit(max(csv.field_size_limit(), input_limits.ROW_CHARACTERS))
    reader = csv.reader(
        chain(head[above + 1 :], lines),
        delimiter=header.delimiter,
        skipinitialspace=header.padded,
        strict=True,
    )
    while True:
        place = f"Line {above + reader.line_num + 2} of {path}"
        try:
            cells = next(reader, None)
        except csv.Error as error:
            raise InputError(
                f"{place} is not valid CSV ({error}). Quote the cell, and double the quotes inside it."
            ) from None
        if cells is None:
            return
        if "".join(cells).strip() and cells != header.names:  # Files joined by cat repeat the header.
            yield _row(header.names, cells, place), place


def _row(names: list[str], cells: list[str], place: str) -> dict[str, str]:
    named = max(index for index, name in enumerate(names) if name) + 1
    if len(cells) < named or any(cell.strip() for cell in cells[len(names) :]):
        raise InputError(
            f"{place} has {len(cells)} cells, and the header has {len(names)}. Give it a cell for each "
            "column, with quotes around those that hold the delimiter or a line break."
        )
    return dict(zip(names, cells, strict=False))


def _find_header(head: list[str], path: Path, column: str | None) -> tuple[int, _Header]:
    """The header, and the number of lines above it, such as a title or Excel's sep= line."""
    for above, line in enumerate(head):
        header = _header(line, column)
        if header and not any(_is_full_row(earlier, header) for earlier in head[:above]):
            lowered = [name.lower() for name in header.names]
            for name in lowered:
                if lowered.count(name) > 1 and (name in COLUMNS or name == (column or "").lower()):
                    raise InputError(f"{path} has two columns named {name}. Rename one of them.")
            return above, header
    first = next(line for line in head if line.strip())
    names = max((_cells(first, each) for each in _DELIMITERS), key=len)
    raise no_document(path, names, column)


def _is_full_row(line: str, header: _Header) -> bool:
    """A title has fewer cells than the header. Below a full row, a cell that says "text" is only data."""
    filled = [cell for cell in _cells(line, header.delimiter) if cell]
    is_comment = line.startswith(("# ", "//"))
    return not is_comment and len(filled) >= max(2, len([name for name in header.names if name]))


def _header(line: str, column: str | None) -> _Header | None:
    for delimiter in _DELIMITERS:
        names = _cells(line, delimiter)
        if has_document(names, column):
            return _Header(names, delimiter if len(names) > 1 else _NO_DELIMITER, f"{delimiter} " in line)
    return None


def _cells(line: str, delimiter: str) -> list[str]:
    cells = next(csv.reader([line[:10_000]], delimiter=delimiter, skipinitialspace=True), [])
    return [cell.strip() for cell in cells]


def _whole_lines(fragments: Iterator[str], path: Path) -> Iterator[str]:
    held: list[str] = []
    length = 0
    for fragment in fragments:
        held.append(fragment)
        length += len(fragment)
        if length > input_limits.ROW_CHARACTERS:
            raise InputError(
                f"A line of {path} is longer than {input_limits.ROW_CHARACTERS:,} characters. "
                "Split it into rows, or save the text as a plain file."
            )
        if fragment.endswith("\n"):
            yield "".join(held)
            held.clear()
            length = 0
    if held:
        yield "".join(held)
