"""Reading the value in one cell of a row.

Throughout this package, `place` says where a row is, in words that can start an error: "Line 3 of a.jsonl".
"""

import ast
from typing import Any

from pydantic import TypeAdapter, ValidationError

from qtool.errors import InputError
from qtool.system.relaxed_json import parse_json

_OBJECT = TypeAdapter(dict[str, Any])
_OBJECTS = TypeAdapter(list[dict[str, Any]])


def is_empty(value: object) -> bool:
    return value is None or value in ("", [])


def lower_keys(fields: dict[str, Any]) -> dict[str, Any]:
    """Return the fields with their keys in lower case. A key that is in lower case already wins."""
    return {str(key).lower(): fields.get(str(key).lower(), value) for key, value in fields.items()}


def clean_text(text: str, place: str) -> str:
    """Return the text with Unix line ends, and refuse half of a surrogate pair, which JSON can spell."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InputError(f"{place} has half of a character, {text[error.start]!a}. Remove it.") from None
    return text.replace("\r\n", "\n")


def as_text(value: object, name: str, place: str) -> str:
    if not isinstance(value, str):
        raise InputError(f"{place} has {name} of the wrong type, {type(value).__name__}. Give a string.")
    return clean_text(value, place)


def parse_if_string(value: Any, name: str, place: str) -> Any:
    """Return a list or an object that may be stored as a string: in JSON, or as pandas writes it in a CSV."""
    if not isinstance(value, str):
        return value
    try:
        return parse_json(value, place, strict=False)
    except ValueError:
        pass
    try:
        return ast.literal_eval(value.strip())
    except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
        raise InputError(f"{place} has {name} that is not valid JSON. Mend it, or remove the row.") from None


def as_object(value: object, name: str, place: str) -> dict[str, Any]:
    try:
        return _OBJECT.validate_python(value, strict=True)
    except ValidationError:
        raise InputError(f"{place} has {name} of the wrong type. Give a JSON object.") from None


def as_objects(value: object, name: str, place: str, *, remedy: str) -> list[dict[str, Any]]:
    try:
        return _OBJECTS.validate_python(value, strict=True)
    except ValidationError:
        raise InputError(f"{place} has {name} of the wrong type. {remedy}") from None
