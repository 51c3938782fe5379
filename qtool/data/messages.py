"""Turns and tools as trainers store them, in the form that chat templates take."""

import ast
from typing import Any

from qtool.data.kinds import Message
from qtool.errors import InputError
from qtool.system.relaxed_json import parse_json

_ROLES = {
    "human": "user",
    "gpt": "assistant",
    "chatgpt": "assistant",
    "model": "assistant",
    "observation": "tool",
    "function_response": "tool",
}
_IN_PLACE_OF_CONTENT = ("tool_calls", "reasoning_content", "reasoning", "thinking")
_REMEDY = 'Write each message as {"role": "user", "content": "..."}.'


def lower_keys(fields: dict[str, Any]) -> dict[str, Any]:
    """With its keys in lower case. A key that is so already wins."""
    return {str(key).lower(): fields.get(str(key).lower(), value) for key, value in fields.items()}


def checked_text(text: str, place: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InputError(f"{place} has half of a character, {text[error.start]!a}. Remove it.") from None
    return text.replace("\r\n", "\n")


def unpacked(value: Any, name: str, place: str) -> Any:
    """A list or an object that may be stored as a string: in JSON, or as pandas writes it in a CSV file."""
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


def read_messages(turns: Any, name: str, place: str) -> list[Message]:
    """Each turn of OpenAI's or ShareGPT's form. `name` is the column's."""
    turns = unpacked(turns, name, place)
    if isinstance(turns, dict):
        turns = [turns]
    if not isinstance(turns, list):
        raise InputError(f"{place} has {name} of the wrong type, {type(turns).__name__}. {_REMEDY}")
    return [_message(turn, place) for turn in turns]


def read_tools(value: Any, place: str) -> list[dict[str, Any]] | None:
    """None for an empty list too, for which some templates would announce tools all the same."""
    tools = unpacked(value, "tools", place) if value else None
    if not tools:
        return None
    if not isinstance(tools, list) or not all(isinstance(tool, dict) for tool in tools):
        raise InputError(f"{place} has tools of the wrong type. Give a list of JSON schemas.")
    return tools


def as_function(fields: dict[str, Any]) -> dict[str, Any]:
    """LLaMA-Factory stores tools and calls without the wrapper that templates look for."""
    return fields if "function" in fields else {"type": "function", "function": fields}


def _message(turn: object, place: str) -> Message:
    fields = lower_keys(turn) if isinstance(turn, dict) else {}
    if fields.get("role") is None and "from" in fields:
        fields["role"] = fields.pop("from")
        fields["content"] = fields.pop("value", fields.get("content"))
    if not isinstance(fields.get("role"), str):
        raise InputError(f"{place} has a message without a role. {_REMEDY}")
    role = fields["role"].strip().lower()
    if role == "function_call":
        return {"role": "assistant", "content": "", "tool_calls": _function_calls(fields, place)}
    fields["role"] = _ROLES.get(role, role)
    fields["content"] = _content(fields, place)
    if fields.get("tool_calls"):
        calls = _objects(fields["tool_calls"], "tool_calls", place)
        fields["tool_calls"] = [_with_parsed_arguments(call, place) for call in calls]
    return fields


def _objects(value: Any, name: str, place: str) -> list[dict[str, Any]]:
    value = unpacked(value, name, place)
    objects = value if isinstance(value, list) else [value]
    if not all(isinstance(each, dict) for each in objects):
        raise InputError(f"{place} has {name} of the wrong type. Give each call a name and arguments.")
    return objects


def _function_calls(fields: Message, place: str) -> list[dict[str, Any]]:
    calls = _objects(fields.get("content"), "a function_call", place)
    return [_with_parsed_arguments(as_function(call), place) for call in calls]


def _with_parsed_arguments(call: dict[str, Any], place: str) -> dict[str, Any]:
    """OpenAI's form holds the arguments as a string of JSON, which a template would quote a second time."""
    match call:
        case {"function": {"arguments": str(arguments)}}:
            parsed = unpacked(arguments or "{}", "a call with arguments", place)
            return call | {"function": call["function"] | {"arguments": parsed}}
    return call


def _content(fields: Message, place: str) -> str:
    """A template would pass over content that it cannot read, and leave only itself to calibrate on."""
    match fields.get("content"):
        case str(text):
            return checked_text(text, place)
        case None if any(fields.get(key) for key in _IN_PLACE_OF_CONTENT):
            return ""
        case list(parts) if parts and all(isinstance(p, dict) and type(p.get("text")) is str for p in parts):
            return checked_text("".join(part["text"] for part in parts), place)
    raise InputError(f"{place} has a message whose content is missing or is not text. {_REMEDY}")
