"""Reading the rows of a CSV or TSV file, under the names in its header."""

import csv
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path

from qtool.data.columns import has_document, is_read, no_document_error
from qtool.errors import InputError
from qtool.system import input_limits

_DELIMITERS = ",\t;|"
_NO_DELIMITER = "\x1f"  # In a file of one column, commas belong to the text.
_LINES_ABOVE_HEADER = 20
_HEADER_CHARACTERS = 10_000
_BARE_NAME = re.compile(r"\w*")


@dataclass(frozen=True)
class _Header:
    names: list[str]
    delimiter: str
    padded: bool
    """Whether a space follows each delimiter. If not, a space at the start of a cell is part of it."""


def starts_with_header(line: str, column: str | None) -> bool:
    """Return whether a file's first line shows it to be a table. Prose must never pass for one."""
    header = _parse_header(line, column)
    if header is None:
        return False
    if column is not None:
        return True
    has_bare_names = all(_BARE_NAME.fullmatch(name) for name in header.names)
    return len(header.names) > 1 and has_bare_names and not header.padded


def csv_rows(fragments: Iterator[str], path: Path, column: str | None) -> Iterator[tuple[object, str]]:
    """Yield each row that is not blank, with its place in words."""
    lines = _whole_lines(fragments, path)
    head = list(islice(lines, _LINES_ABOVE_HEADER))
    if not "".join(head).strip():
        return
    header_index, header = _find_header(head, path, column)
    csv.field_size_limit(max(csv.field_size_limit(), input_limits.ROW_CHARACTERS))
    reader = csv.reader(
        chain(head[header_index + 1 :], lines),
        delimiter=header.delimiter,
        skipinitialspace=header.padded,
        strict=True,
    )
    while True:
        lines_read = header_index + 1 + reader.line_num
        place = f"Line {lines_read + 1} of {path}"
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
    # A spreadsheet may add empty cells to the end of the header, or of a row.
    last_named = max(index for index, name in enumerate(names) if name)
    has_extra_cells = any(cell.strip() for cell in cells[len(names) :])
    if len(cells) <= last_named or has_extra_cells:
        raise InputError(
            f"{place} has {len(cells)} cells, and the header has {len(names)}. Give it a cell for each "
            "column, with quotes around those that hold the delimiter or a line break."
        )
    return dict(zip(names, cells, strict=False))


def _find_header(head: list[str], path: Path, column: str | None) -> tuple[int, _Header]:
    """Return the header's index and the header. Above it may be a title, or Excel's sep= line."""
    for index, line in enumerate(head):
        header = _parse_header(line, column)
        if header and not any(_is_full_row(earlier, header) for earlier in head[:index]):
            _refuse_repeated_columns(header, path, column)
            return index, header
    first_line = next(line for line in head if line.strip())
    names = max((_cells(first_line, delimiter) for delimiter in _DELIMITERS), key=len)
    raise no_document_error(path, names, column)


def _refuse_repeated_columns(header: _Header, path: Path, column: str | None) -> None:
    names = [name.lower() for name in header.names]
    for name in names:
        if name and names.count(name) > 1 and is_read(name, column):
            raise InputError(f"{path} has two columns named {name}. Rename one of them.")


def _is_full_row(line: str, header: _Header) -> bool:
    """A title has fewer cells than the header. Below a full row, a cell that says "text" is only data."""
    filled = [cell for cell in _cells(line, header.delimiter) if cell]
    is_comment = line.startswith(("# ", "//"))
    names = [name for name in header.names if name]
    return not is_comment and len(filled) >= max(2, len(names))


def _parse_header(line: str, column: str | None) -> _Header | None:
    """Return the line as a header, if some delimiter splits it into columns that make a document."""
    for delimiter in _DELIMITERS:
        names = _cells(line, delimiter)
        if has_document(names, column):
            return _Header(
                names=names,
                delimiter=delimiter if len(names) > 1 else _NO_DELIMITER,
                padded=f"{delimiter} " in line,
            )
    return None


def _cells(line: str, delimiter: str) -> list[str]:
    cells = next(csv.reader([line[:_HEADER_CHARACTERS]], delimiter=delimiter, skipinitialspace=True), [])
    return [cell.strip() for cell in cells]


def _whole_lines(fragments: Iterator[str], path: Path) -> Iterator[str]:
    """Join the fragments of each long line again, up to the bound on a row."""
    pending: list[str] = []
    length = 0
    for fragment in fragments:
        pending.append(fragment)
        length += len(fragment)
        if length > input_limits.ROW_CHARACTERS:
            raise InputError(
                f"A line of {path} is longer than {input_limits.ROW_CHARACTERS:,} characters. "
                "Split it into rows, or save the text as a plain file."
            )
        if fragment.endswith("\n"):
            yield "".join(pending)
            pending.clear()
            length = 0
    if pending:
        yield "".join(pending)
