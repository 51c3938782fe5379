"""Converting turns and tools from the forms that trainers store to the one that chat templates take."""

import re
from typing import Any

from qtool.data.cells import as_objects, clean_text, lower_keys, parse_if_string
from qtool.data.documents import Message
from qtool.errors import InputError

_STANDARD_ROLES = {
    "human": "user",
    "gpt": "assistant",
    "chatgpt": "assistant",
    "model": "assistant",
    "observation": "tool",
    "function_response": "tool",
}
_IN_PLACE_OF_CONTENT = ("tool_calls", "reasoning_content", "reasoning", "thinking")
_REMEDY = 'Write each message as {"role": "user", "content": "..."}.'

# These recognize messages that are stored as a string, as in a CSV file.
_FIRST_KEY = re.compile(r"""\s*\[?\s*\{\s*["'](role|content|from|value)["']\s*:""")
_ROLE_FIELD = re.compile(r"""["'](role|from)["']\s*:\s*["'](system|user|human|assistant|gpt)["']""")
_CONTENT_KEY = re.compile(r"""["'](content|value)["']\s*:""")


def holds_messages(value: object) -> bool:
    """Return whether a cell holds messages and not text. An answer that is some other JSON stays text."""
    if isinstance(value, str):
        return bool(_FIRST_KEY.match(value) and _ROLE_FIELD.search(value) and _CONTENT_KEY.search(value))
    return isinstance(value, dict) or (isinstance(value, list) and bool(value))


def read_messages(turns: Any, name: str, place: str) -> list[Message]:
    """Read turns in OpenAI's or ShareGPT's form. `name` is the name of their column."""
    turns = parse_if_string(turns, name, place)
    if isinstance(turns, dict):
        turns = [turns]
    if not isinstance(turns, list):
        raise InputError(f"{place} has {name} of the wrong type, {type(turns).__name__}. {_REMEDY}")
    return [_message(turn, place) for turn in turns]


def read_tools(value: Any, place: str) -> list[dict[str, Any]] | None:
    """Return None for an empty list too, for which some templates would announce tools all the same."""
    tools = parse_if_string(value, "tools", place) if value else None
    if not tools:
        return None
    return as_objects(tools, "tools", place, remedy="Give a list of JSON schemas.")


def as_function(fields: dict[str, Any]) -> dict[str, Any]:
    """Add the wrapper that templates look for. LLaMA-Factory stores tools and calls without it."""
    return fields if "function" in fields else {"type": "function", "function": fields}


def _message(turn: object, place: str) -> Message:
    fields = lower_keys(turn) if isinstance(turn, dict) else {}
    if fields.get("role") is None and "from" in fields:  # This is ShareGPT's form.
        fields["role"] = fields.pop("from")
        fields["content"] = fields.pop("value", fields.get("content"))
    if not isinstance(fields.get("role"), str):
        raise InputError(f"{place} has a message without a role. {_REMEDY}")
    role = fields["role"].strip().lower()
    if role == "function_call":
        return {"role": "assistant", "content": "", "tool_calls": _function_calls(fields, place)}
    fields["role"] = _STANDARD_ROLES.get(role, role)
    fields["content"] = _content(fields, place)
    if fields.get("tool_calls"):
        calls = _calls(fields["tool_calls"], "tool_calls", place)
        fields["tool_calls"] = [_with_parsed_arguments(call, place) for call in calls]
    return fields


def _calls(value: Any, name: str, place: str) -> list[dict[str, Any]]:
    """Read a list of calls to tools, or a single call."""
    value = parse_if_string(value, name, place)
    calls = value if isinstance(value, list) else [value]
    return as_objects(calls, name, place, remedy="Give each call a name and arguments.")


def _function_calls(fields: Message, place: str) -> list[dict[str, Any]]:
    calls = _calls(fields.get("content"), "a function_call", place)
    return [_with_parsed_arguments(as_function(call), place) for call in calls]


def _with_parsed_arguments(call: dict[str, Any], place: str) -> dict[str, Any]:
    """OpenAI's form holds the arguments as a string of JSON, which a template would quote a second time."""
    match call:
        case {"function": {"arguments": str(arguments)}}:
            parsed = parse_if_string(arguments or "{}", "a call with arguments", place)
            return call | {"function": call["function"] | {"arguments": parsed}}
    return call


def _content(fields: Message, place: str) -> str:
    """A template would pass over content that it cannot read, and leave only itself to calibrate on."""
    match fields.get("content"):
        case str(text):
            return clean_text(text, place)
        case None if any(fields.get(key) for key in _IN_PLACE_OF_CONTENT):
            return ""
        case list(parts) if parts and all(_is_text_part(part) for part in parts):
            return clean_text("".join(part["text"] for part in parts), place)
    raise InputError(f"{place} has a message whose content is missing or is not text. {_REMEDY}")


def _is_text_part(part: object) -> bool:
    return isinstance(part, dict) and isinstance(part.get("text"), str)
