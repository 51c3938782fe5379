"""JSON as it arrives from shells, word processors and editors.

Beyond JSON: angle brackets for braces, single, curly or no quotes, comments, trailing commas and
true, false and null (or None) in any case. Unlike JSON, a key given twice is an error.
"""

import json
import re
from collections.abc import Iterator
from typing import Any, NoReturn

from qtool.errors import InputError
from qtool.system.input_limits import NESTING

_BLANK = re.compile(r"(?:[\s\ufeff]+|(?://|#)[^\n]*|/\*.*?\*/)*", re.DOTALL)
_STRING = re.compile(
    r"""
      "((?:\\.|[^"\\\n])*)"
    | '((?:\\.|[^'\\\n])*)'
    | ["“”„]([^"“”\n]*)["“”]
    | ['‘’‚]([^'‘’\n]*)['‘’]
    """,
    re.VERBOSE,
)
_LETTER = r"""(?:[^\s{}<>\[\],:#/"'“”„‘’‚]|/(?![/*]))"""
# Without quotes, colons belong to a key only if an object follows it: linear:int4:{} but accelerator:cuda:0.
_BARE_KEY = re.compile(rf"{_LETTER}+(?::{_LETTER}+)*(?=\s*:\s*[{{<])|{_LETTER}+")
_BARE_VALUE = re.compile(rf"{_LETTER}(?:{_LETTER}|:|\[[^\[\]\s,]+\])*")
_INTEGER = re.compile(r"-?[0-9]{1,18}")
_NUMBER = re.compile(r"-?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?")
_CONSTANTS = {"true": True, "false": False, "null": None, "none": None}


def parse_relaxed(text: str, source: str) -> Any:
    """The value that `text` spells. `source` names it in errors."""
    if wrapped := re.fullmatch(r"\s*['‘]([{<].*[}>])['’]\s*", text, re.DOTALL):
        text = wrapped[1]  # cmd.exe passes single quotes on
    if re.match(r'\s*[{<]\s*\\"', text):
        text = text.replace('\\"', '"')  # escapes that the shell did not consume
    reader = _Reader(text, source)
    value = reader.value(0)
    if reader.peek():
        reader.fail("the end")
    return value


class _Reader:
    def __init__(self, text: str, source: str) -> None:
        self.text, self.source, self.at = text, source, 0

    def fail(self, expected: str) -> NoReturn:
        line = self.text.count("\n", 0, self.at) + 1
        column = self.at - self.text.rfind("\n", 0, self.at)
        rest = self.text[self.at : self.at + 20].partition("\n")[0]
        raise InputError(
            f"Cannot read {self.source}: expected {expected} at line {line}, column {column}, "
            f"but found {repr(rest) if rest else 'the end'}. Write JSON such as "
            '{"linear:int4": {"groupsize": 32}}; if the shell\'s quoting alters it, pass it in a file.'
        )

    def match(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        if found := pattern.match(self.text, self.at):
            self.at = found.end()
        return found

    def peek(self) -> str:
        self.match(_BLANK)
        return self.text[self.at : self.at + 1]

    def take(self, mark: str) -> bool:
        found = self.peek() == mark
        self.at += found
        return found

    def items(self, close: str) -> Iterator[None]:
        """Stop at the start of each item, until `close`."""
        while not self.take(close):
            yield
            if not self.take(",") and self.peek() != close:
                self.fail(f"',' or '{close}'")

    def string(self) -> str | None:
        start = self.at
        if not (found := self.match(_STRING)):
            return None
        body = next(group for group in found.groups() if group is not None)
        escaped = re.sub(r'\\.|"', lambda m: {'"': '\\"', "\\'": "'"}.get(m[0], m[0]), body)
        try:
            return str(json.loads(f'"{escaped}"', strict=False))
        except ValueError:
            self.at = start
            self.fail("a string with valid backslash escapes")

    def bare(self, pattern: re.Pattern[str], expected: str) -> str:
        return (self.match(pattern) or self.fail(expected))[0]

    def members(self, close: str, depth: int) -> dict[str, Any]:
        members: dict[str, Any] = {}
        for _ in self.items(close):
            if (key := self.string()) is None:
                key = self.bare(_BARE_KEY, f"a key or '{close}'")
            if key in members:
                raise InputError(f"The key '{key}' is given twice in {self.source}. Keep one.")
            if not self.take(":"):
                self.fail("':'")
            members[key] = self.value(depth + 1)
        return members

    def value(self, depth: int) -> Any:
        if depth > NESTING:
            self.fail("less nesting")
        for opening, close in (("{", "}"), ("<", ">")):
            if self.take(opening):
                return self.members(close, depth)
        if self.take("["):
            return [self.value(depth + 1) for _ in self.items("]")]
        if (text := self.string()) is not None:
            return text
        word = self.bare(_BARE_VALUE, "a value")
        if _INTEGER.fullmatch(word):
            return int(word)
        return float(word) if _NUMBER.fullmatch(word) else _CONSTANTS.get(word.lower(), word)
