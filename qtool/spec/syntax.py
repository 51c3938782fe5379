"""A spec's text as it arrives from shells, word processors and editors.

Besides the comments and trailing commas that any JSON file may have, a spec may have angle brackets for
braces; single, curly or no quotes; and true, false and null (or None) in any case. This module respells each
such token as JSON does, and leaves the grammar to `parse_json`. Unlike in JSON, a key may not be given twice.
"""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

from qtool.errors import InputError
from qtool.system.input_limits import NESTING
from qtool.system.relaxed_json import COMMENT, parse_json

_BLANKS_AND_COMMENTS = re.compile(rf"(?:[\s\ufeff]+|{COMMENT})*+", re.DOTALL)
_QUOTED = re.compile(
    r"""
      "((?:\\.|[^"\\\n])*)"
    | '((?:\\.|[^'\\\n])*)'
    | ["“”„]([^"“”\n]*)["“”]
    | ['‘’‚]([^'‘’\n]*)['‘’]
    """,
    re.VERBOSE,
)
_BARE_CHARACTER = r"""(?:[^\s{}<>\[\],:#/"'“”„‘’‚]|/(?![/*]))"""
# A colon belongs to a bare key only if an object follows the key. So the key of `linear:int4:{}` is
# `linear:int4`, but that of `accelerator:cuda:0` is `accelerator`.
_BARE_KEY = re.compile(rf"{_BARE_CHARACTER}+(?::{_BARE_CHARACTER}+)*(?=\s*:\s*[{{<])|{_BARE_CHARACTER}+")
# A bare value may hold colons, and a glob's brackets, as `layers.[0-3].*` does.
_BARE_VALUE = re.compile(rf"{_BARE_CHARACTER}(?:{_BARE_CHARACTER}|:|\[[^\[\]\s,]+\])*")
_INTEGER = re.compile(r"-?[0-9]{1,18}")
_NUMBER = re.compile(r"-?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?")
_CONSTANTS = {"true": True, "false": False, "null": None, "none": None}
_CLOSING_BRACKET = {"{": "}", "<": ">", "[": "]"}
_ANGLES_TO_BRACES = str.maketrans("<>", "{}")
_NOT_JSON = "?"

# These are the starts of the json module's messages, each with what a spec's author should have written.
_EXPECTED = {
    "Expecting value": "a value",
    "Expecting ':'": "':'",
    "Expecting ','": "',' or '{closing}'",
    "Expecting property name": "a key or '{closing}'",
    "Extra data": "the end",
    "Invalid \\": "a string with valid backslash escapes",
}


@dataclass(frozen=True)
class _Token:
    json: str
    """The token as JSON spells it."""
    position: int
    """Its index in the text that the user wrote."""
    closing: str
    """The bracket that would close the object or array that it is in."""


def parse_relaxed(text: str, source: str) -> Any:
    """Return the value that `text` spells. `source` names the text in errors."""
    text = _without_shell_quoting(text)
    tokens = list(_tokenize(text, source))
    # Each token gets a line of its own, so the line of a syntax error says which token is at fault.
    respelled = "\n".join(token.json for token in tokens)
    try:
        return parse_json(respelled, source, strict=False, object_pairs_hook=partial(_unique_keys, source))
    except json.JSONDecodeError as error:
        token = tokens[error.lineno - 1]
        expected = next((words for start, words in _EXPECTED.items() if error.msg.startswith(start)), "JSON")
        raise _syntax_error(text, token.position, source, expected.format(closing=token.closing)) from None


def _without_shell_quoting(text: str) -> str:
    """Remove the single quotes that cmd.exe passes on, and the backslashes that a shell did not consume."""
    in_quotes = re.fullmatch(r"\s*['‘]([{<].*[}>])['’]\s*", text, re.DOTALL)
    if in_quotes:
        text = in_quotes[1]
    if re.match(r'\s*[{<]\s*\\"', text):
        text = text.replace('\\"', '"')
    return text


def _tokenize(text: str, source: str) -> Iterator[_Token]:
    """Yield the tokens, and then an empty one that marks the end."""
    open_brackets: list[str] = []
    previous = ""
    position = _skip_blanks(text, 0)
    while position < len(text):
        closing = _CLOSING_BRACKET[open_brackets[-1]] if open_brackets else ""
        character = text[position]
        end = position + 1
        if character in _CLOSING_BRACKET:
            if len(open_brackets) > NESTING:
                raise _syntax_error(text, position, source, "less nesting")
            open_brackets.append(character)
            spelling = character.translate(_ANGLES_TO_BRACES)
        elif character == closing:
            open_brackets.pop()
            spelling = character.translate(_ANGLES_TO_BRACES)
        elif character in ",:":
            spelling = character
        else:
            is_key = closing in ("}", ">") and previous in ("{", ",")
            spelling, end = _respell_scalar(text, position, is_key=is_key)
        yield _Token(spelling, position, closing)
        previous = spelling
        position = _skip_blanks(text, end)
    yield _Token("", position, _CLOSING_BRACKET[open_brackets[-1]] if open_brackets else "")


def _skip_blanks(text: str, position: int) -> int:
    blanks = _BLANKS_AND_COMMENTS.match(text, position)
    assert blanks is not None, "The pattern also matches nothing."
    return blanks.end()


def _respell_scalar(text: str, position: int, *, is_key: bool) -> tuple[str, int]:
    """Return the JSON of the string, number or constant at this position, and where it ends."""
    quoted = _QUOTED.match(text, position)
    if quoted:
        body = next(group for group in quoted.groups() if group is not None)
        return _double_quoted(body), quoted.end()
    bare = (_BARE_KEY if is_key else _BARE_VALUE).match(text, position)
    if bare:
        value = bare[0] if is_key else _bare_value(bare[0])
        return json.dumps(value), bare.end()
    return _NOT_JSON, len(text)


def _double_quoted(body: str) -> str:
    """Quote a string's body as JSON does, which escapes double quotes and never single ones."""
    respellings = {'"': '\\"', "\\'": "'"}
    escaped = re.sub(r'\\.|"', lambda found: respellings.get(found[0], found[0]), body)
    # A last backslash would escape the closing quote. The space makes it an error within this token.
    is_unfinished = (len(escaped) - len(escaped.rstrip("\\"))) % 2 == 1
    return f'"{escaped} "' if is_unfinished else f'"{escaped}"'


def _bare_value(word: str) -> object:
    if _INTEGER.fullmatch(word):
        return int(word)
    if _NUMBER.fullmatch(word):
        return float(word)
    return _CONSTANTS.get(word.lower(), word)


def _unique_keys(source: str, pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    members = {}
    for key, value in pairs:
        if key in members:
            raise InputError(f"The key '{key}' is given twice in {source}. Keep one.")
        members[key] = value
    return members


def _syntax_error(text: str, position: int, source: str, expected: str) -> InputError:
    line = text.count("\n", 0, position) + 1
    column = position - text.rfind("\n", 0, position)
    rest_of_line = text[position : position + 20].partition("\n")[0]
    found = repr(rest_of_line) if rest_of_line else "the end"
    return InputError(
        f"Cannot read {source}: expected {expected} at line {line}, column {column}, but found {found}. "
        'Write JSON such as {"linear:int4": {"groupsize": 32}}; '
        "if the shell's quoting alters it, pass it in a file."
    )
