"""Reading the rows of a JSON file one at a time: on a line each, in an array, or spread over several lines.

This module only finds where each row ends, by counting brackets, so that a large file is never held whole.
`parse_json` reads the row.
"""

import re
from collections.abc import Iterator
from pathlib import Path

from qtool.errors import InputError
from qtool.system import input_limits
from qtool.system.relaxed_json import parse_json

# A string or a comment may also run to the end of what has been read so far.
_STRING = r'"[^"\\]*+(?:\\.[^"\\]*+)*+(?:"|\\?\Z)'
_COMMENT = r"(?://|#)[^\n]*+|/\*.*?(?:\*/|\Z)"
_BETWEEN_ROWS = re.compile(rf"[\s,]++|{_COMMENT}", re.DOTALL)
_BRACKET_OR_SKIPPED = re.compile(rf"{_STRING}|{_COMMENT}|[\[\]{{}}]", re.DOTALL)
_SCALAR = re.compile(rf"{_STRING}|.[^,\]\n]*+", re.DOTALL)
# An array of messages is one row, and not an array of rows.
_ONE_CONVERSATION = re.compile(r'\[\s*\{\s*"(role|from)"\s*:')
# This matches the start of an object that only wraps the rows, after any short fields such as a version.
_WRAPPER = re.compile(
    r'\{\s*(?:"(?:version|type|name|description)"\s*:\s*(?:"[^"\\]*"|[\d.]+)\s*,\s*)*'
    r'"(?:data|train|rows|records|examples|instances)"\s*:\s*\[(?=\s*\{)'
)
_LOOKAHEAD = 1 << 12  # This many characters are enough to match either of those.
_LEAST_READ = 4 * _LOOKAHEAD


class RowTooLongError(InputError):
    """A row is parsed whole, so its length is bounded."""


def json_rows(fragments: Iterator[str], path: Path) -> Iterator[tuple[object, str]]:
    """Yield each row, with its place in words."""
    reader = _Reader(fragments, path)
    while reader.skip_to_value():
        if reader.skip(_WRAPPER):
            yield from _array_rows(reader)
            if reader.skip_to_value() != "}":
                raise InputError(f"{reader.place()} has more after the rows. Save the array of rows alone.")
            reader.advance(1)
        elif reader.next_character() == "[" and not reader.is_at(_ONE_CONVERSATION):
            reader.advance(1)
            yield from _array_rows(reader)
        else:
            yield reader.read_row()


def _array_rows(reader: "_Reader") -> Iterator[tuple[object, str]]:
    number = 0
    while character := reader.skip_to_value():
        if character == "]":
            reader.advance(1)
            return
        number += 1
        yield reader.read_row(number)
    raise InputError(f"{reader.path} ends inside an array, so it is cut short. Save it again.")


class _Reader:
    """A position in a stream of text, which holds little more than the row at that position."""

    def __init__(self, fragments: Iterator[str], path: Path) -> None:
        self.path = path
        self._fragments = fragments
        self._text = ""
        self._position = 0
        self._line = 1

    def place(self) -> str:
        return f"Line {self._line} of {self.path}"

    def next_character(self) -> str:
        return self._text[self._position : self._position + 1]

    def is_at(self, pattern: re.Pattern[str]) -> bool:
        return pattern.match(self._text, self._position) is not None

    def advance(self, count: int) -> None:
        self._line += self._text.count("\n", self._position, self._position + count)
        self._position += count

    def skip(self, pattern: re.Pattern[str]) -> bool:
        """Pass what the pattern matches here, and return whether it does."""
        found = pattern.match(self._text, self._position)
        if found:
            self.advance(len(found[0]))
        return found is not None

    def skip_to_value(self) -> str:
        """Pass blanks, commas and comments, and return the next character, or nothing at the end."""
        while True:
            if len(self._text) - self._position < _LOOKAHEAD:
                self._read_more()
            found = _BETWEEN_ROWS.match(self._text, self._position)
            if not found:
                return self.next_character()
            if found.end() == len(self._text) and self._read_more():
                continue  # The blanks or the comment may go on in what has just been read.
            if found[0].startswith("/*") and not found[0].endswith("*/"):
                raise InputError(f"{self.place()} starts a comment that never ends. End it with */.")
            self.advance(len(found[0]))

    def read_row(self, number: int | None = None) -> tuple[object, str]:
        """Parse the value at this position. `number` is its place in an array."""
        end = self._end_of_value()
        while end == len(self._text) and self._read_more():
            end = self._end_of_value()
        self._check_length(end - self._position)
        place = self.place() if number is None else f"Row {number} (line {self._line}) of {self.path}"
        try:
            value = parse_json(self._text[self._position : end], place, strict=False)
        except ValueError as error:
            cause = getattr(error, "msg", error)
            raise InputError(f"{place} is not valid JSON ({cause}). Mend it, or remove it.") from None
        self.advance(end - self._position)
        return value, place

    def _end_of_value(self) -> int:
        """Return where the value ends, or the end of what has been read if it does not end there."""
        if self.next_character() not in "[{":
            scalar = _SCALAR.match(self._text, self._position)
            assert scalar is not None
            return scalar.end()
        depth = 0
        for found in _BRACKET_OR_SKIPPED.finditer(self._text, self._position):
            if found[0] in ("[", "{"):
                depth += 1
            elif found[0] in ("]", "}"):
                depth -= 1
            if depth == 0:
                return found.end()
        return len(self._text)

    def _read_more(self) -> bool:
        """Read on, and return whether there was more.

        What is held is at least doubled, so that a long row is scanned only a few times.
        """
        held = len(self._text) - self._position
        self._check_length(held)
        fragments = []
        wanted = max(held, _LEAST_READ)
        for fragment in self._fragments:
            fragments.append(fragment)
            wanted -= len(fragment)
            if wanted <= 0:
                break
        if fragments:
            self._text = "".join([self._text[self._position :], *fragments])
            self._position = 0
        return bool(fragments)

    def _check_length(self, length: int) -> None:
        if length > input_limits.ROW_CHARACTERS:
            raise RowTooLongError(
                f"{self.place()} starts a row that is longer than {input_limits.ROW_CHARACTERS:,} "
                "characters or never ends. Split it into rows, or save the text as a plain file."
            )
