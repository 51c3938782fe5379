"""The rows of a JSON file, one at a time: on a line each, in an array, or spread over several lines."""

import re
from collections.abc import Iterator
from pathlib import Path

from qtool.errors import InputError
from qtool.system import input_limits
from qtool.system.relaxed_json import parse_json

_STRING = r'"[^"\\]*+(?:\\.[^"\\]*+)*+(?:"|\\?\Z)'
_COMMENT = r"(?://|#)[^\n]*+|/\*.*?(?:\*/|\Z)"
_BETWEEN_ROWS = re.compile(rf"[\s,]++|{_COMMENT}", re.DOTALL)
_MARK = re.compile(rf"{_STRING}|{_COMMENT}|[\[\]{{}}]", re.DOTALL)
_SCALAR = re.compile(rf"{_STRING}|.[^,\]\n]*+", re.DOTALL)
_ONE_CONVERSATION = re.compile(r'\[\s*\{\s*"(role|from)"\s*:')
# An object that only wraps the rows, after any short fields such as a version.
_WRAPPER = re.compile(
    r'\{\s*(?:"(?:version|type|name|description)"\s*:\s*(?:"[^"\\]*"|[\d.]+)\s*,\s*)*'
    r'"(?:data|train|rows|records|examples|instances)"\s*:\s*\[(?=\s*\{)'
)
_LOOKAHEAD = 1 << 12


class RowTooLongError(InputError):
    """A row is parsed whole, so its length is bounded."""


def json_rows(fragments: Iterator[str], path: Path) -> Iterator[tuple[object, str]]:
    """Each row, with its place in words."""
    reader = _Reader(fragments, path)
    while reader.skip_to_value():
        if reader.take(_WRAPPER):
            yield from _array_rows(reader)
            if reader.skip_to_value() != "}":
                raise InputError(f"{reader.place()} has more after the rows. Save the array of rows alone.")
            reader.advance(1)
        elif reader.next_character() == "[" and not reader.is_at(_ONE_CONVERSATION):
            reader.advance(1)
            yield from _array_rows(reader)
        else:
            yield reader.row()


def _array_rows(reader: "_Reader") -> Iterator[tuple[object, str]]:
    number = 0
    while (character := reader.skip_to_value()) != "]":
        if not character:
            raise InputError(f"{reader.path} ends inside an array, so it is cut short. Save it again.")
        number += 1
        yield reader.row(number)
    reader.advance(1)


class _Reader:
    """A position in a stream of text, which holds little more than the row at that position."""

    def __init__(self, fragments: Iterator[str], path: Path) -> None:
        self.path = path
        self._fragments = fragments
        self._text = ""
        self._start = 0
        self._line = 1

    def place(self) -> str:
        return f"Line {self._line} of {self.path}"

    def next_character(self) -> str:
        return self._text[self._start : self._start + 1]

    def is_at(self, pattern: re.Pattern[str]) -> bool:
        return pattern.match(self._text, self._start) is not None

    def advance(self, count: int) -> None:
        self._line += self._text.count("\n", self._start, self._start + count)
        self._start += count

    def take(self, pattern: re.Pattern[str]) -> bool:
        found = pattern.match(self._text, self._start)
        if found:
            self.advance(len(found[0]))
        return found is not None

    def skip_to_value(self) -> str:
        """Pass blanks, commas and comments, and return the next character, or nothing at the end."""
        while True:
            if len(self._text) - self._start < _LOOKAHEAD:
                self._read_more()
            found = _BETWEEN_ROWS.match(self._text, self._start)
            if not found:
                return self.next_character()
            if found.end() < len(self._text) or not self._read_more():
                if found[0].startswith("/*") and not found[0].endswith("*/"):
                    raise InputError(f"{self.place()} starts a comment that never ends. End it with */.")
                self.advance(len(found[0]))

    def row(self, number: int | None = None) -> tuple[object, str]:
        """Parse the value at this position. `number` is its place in an array."""
        end = self._end_of_value()
        while end == len(self._text) and self._read_more():
            end = self._end_of_value()
        self._check_length(end - self._start)
        place = self.place() if number is None else f"Row {number} (line {self._line}) of {self.path}"
        try:
            value = parse_json(self._text[self._start : end], place, strict=False)
        except ValueError as error:
            cause = getattr(error, "msg", error)
            raise InputError(f"{place} is not valid JSON ({cause}). Mend it, or remove it.") from None
        self.advance(end - self._start)
        return value, place

    def _end_of_value(self) -> int:
        """Where the value ends, or the end of what has been read if it does not end there."""
        if self.next_character() not in "[{":
            scalar = _SCALAR.match(self._text, self._start)
            assert scalar is not None
            return scalar.end()
        depth = 0
        for mark in _MARK.finditer(self._text, self._start):
            if mark[0] in ("[", "{"):
                depth += 1
            elif mark[0] in ("]", "}"):
                depth -= 1
            if depth == 0:
                return mark.end()
        return len(self._text)

    def _read_more(self) -> bool:
        """At least double what is held, so that a long row is scanned only a few times."""
        held = len(self._text) - self._start
        self._check_length(held)
        fragments = []
        wanted = max(held, 4 * _LOOKAHEAD)
        for fragment in self._fragments:
            fragments.append(fragment)
            wanted -= len(fragment)
            if wanted <= 0:
                break
        if fragments:
            self._text = "".join([self._text[self._start :], *fragments])
            self._start = 0
        return bool(fragments)

    def _check_length(self, length: int) -> None:
        if length > input_limits.ROW_CHARACTERS:
            raise RowTooLongError(
                f"{self.place()} starts a row that is longer than {input_limits.ROW_CHARACTERS:,} "
                "characters or never ends. Split it into rows, or save the text as a plain file."
            )
