"""The one reader of JSON that a person has edited, which may hold comments and trailing commas.

The standard library does all the parsing. Text that it refuses has those two things blanked out and is parsed
again, so a large file or a file of many rows is read at the same speed whether or not it was edited.
"""

import json
import re
from collections.abc import Callable
from typing import Any

from qtool.system import input_limits

COMMENT = r"(?://|#)[^\n]*+|/\*.*?\*/"
"""The pattern of a comment, for use with re.DOTALL."""

# Each pattern matches strings too, as the group `keep`, so that nothing inside a string is taken for syntax.
_STRING = r'"(?:[^"\\]|\\.)*+"?'
_COMMENTS = re.compile(rf"(?P<keep>{_STRING})|{COMMENT}|(?P<unclosed>/\*.*)", re.DOTALL)
_TRAILING_COMMAS = re.compile(rf"(?P<keep>{_STRING}|[\[{{]\s*+,)|,(?=\s*+(?:[\]}}]|\Z))", re.DOTALL)


def parse_json(
    text: str,
    name: object,
    *,
    strict: bool = True,
    object_pairs_hook: Callable[[list[tuple[str, Any]]], Any] | None = None,
) -> Any:
    """Return the value that `text` spells, or raise ValueError. `name` names the text if it nests too deep.

    The keywords are those of `json.loads`: unless `strict`, a string may hold control characters.
    """
    try:
        try:
            value = json.loads(text, strict=strict, object_pairs_hook=object_pairs_hook)
        except ValueError:
            value = json.loads(strict_json(text), strict=strict, object_pairs_hook=object_pairs_hook)
    except RecursionError:
        raise input_limits.too_deep(name) from None
    input_limits.check_nesting(value, name)
    return value


def strict_json(text: str) -> str:
    """Replace comments and trailing commas by spaces, so that everything else keeps its line and column."""
    without_comments = _COMMENTS.sub(_blank_unless_kept, text)
    return _TRAILING_COMMAS.sub(_blank_unless_kept, without_comments)


def _blank_unless_kept(found: re.Match[str]) -> str:
    if found.lastgroup is not None:
        return found[0]
    return re.sub(r"[^\n]", " ", found[0])
