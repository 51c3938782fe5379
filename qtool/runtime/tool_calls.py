"""Finding tool calls in an answer. Each family writes them in the form that its chat template shows."""

import json
import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from qtool.errors import InputError
from qtool.runtime.stops import StopFinder
from qtool.tokenizers import Tokenizer

Tool = Mapping[str, Any]
"""A tool as OpenAI's protocol has it: {"type": "function", "function": {"name": ..., "parameters": ...}}."""

Parameters = Mapping[str, Mapping[str, Any]]
"""The JSON schema of each function's arguments, by its name."""


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: dict[str, Any]


def _finite(text: str) -> float:
    """A number such as 1e999 would be written out again as Infinity, which is not JSON."""
    number = float(text)
    if not math.isfinite(number):
        raise ValueError(f"{text} is not a finite number")
    return number


_JSON = json.JSONDecoder(strict=False, parse_constant=_finite, parse_float=_finite)


class _Scanner:
    """Reads a text from left to right, and raises ValueError where it is not as expected."""

    def __init__(self, text: str) -> None:
        self._text = text
        self._position = 0

    def is_at(self, pattern: str) -> bool:
        return self._match(pattern) is not None

    def take(self, pattern: str) -> re.Match[str]:
        match = self._match(pattern)
        if match is None:
            raise ValueError(f"expected {pattern}")
        self._position = match.end()
        return match

    def take_json(self) -> Any:
        self.take("")
        value, self._position = _JSON.raw_decode(self._text, self._position)
        return value

    def _match(self, pattern: str) -> re.Match[str] | None:
        return re.compile(rf"\s*+(?:{pattern})", re.DOTALL).match(self._text, self._position)


def _call_of(fields: Any) -> ToolCall:
    if not isinstance(fields, dict):
        raise ValueError("a call is an object")
    arguments = fields.get("arguments", fields.get("parameters", {}))
    if isinstance(arguments, str):
        arguments = _JSON.decode(arguments)
    if not isinstance(fields.get("name"), str) or not isinstance(arguments, dict):
        raise ValueError("a call has a name and an object of arguments")
    return ToolCall(fields["name"], arguments)


def _read_hermes(scanner: _Scanner, parameters: Parameters) -> list[ToolCall]:
    scanner.take("<tool_call>")
    call = _call_of(scanner.take_json())
    scanner.take(r"</tool_call>|\Z")
    return [call]


def _read_xml(scanner: _Scanner, parameters: Parameters) -> list[ToolCall]:
    name = scanner.take(r"<tool_call>\s*<function=([^>]+)>")[1]
    properties = parameters.get(name, {}).get("properties")
    arguments = {}
    while scanner.is_at("<parameter="):
        key, text = scanner.take(r"<parameter=([^>]+)>\n?(.*?)\n?</parameter>").groups()
        arguments[key] = _typed(text, properties.get(key) if isinstance(properties, dict) else None)
    scanner.take(r"</function>\s*(?:</tool_call>|\Z)")
    return [ToolCall(name, arguments)]


def _typed(text: str, schema: Any) -> Any:
    """XML has no quotes, so only the schema tells the string 12 from the number."""
    types = _types_of(schema)
    if "string" in types:
        return None if "null" in types and text in ("null", "None") else text
    # A template writes these three as Python does.
    spelled = {"True": "true", "False": "false", "None": "null"}.get(text.strip(), text)
    try:
        return _JSON.decode(spelled)
    except ValueError:
        return text


def _types_of(schema: Any) -> list[Any]:
    if not isinstance(schema, dict):
        return []
    own = schema.get("type")
    types = list(own) if isinstance(own, list) else [own]
    choices = schema.get("anyOf")
    for choice in choices if isinstance(choices, list) else ():
        types += _types_of(choice)
    return types


def _read_json(scanner: _Scanner, parameters: Parameters) -> list[ToolCall]:
    scanner.take(r"(?:<\|python_tag\|>)?")
    call = _call_of(scanner.take_json())
    scanner.take(";?")
    return [call]


def _read_mistral(scanner: _Scanner, parameters: Parameters) -> list[ToolCall]:
    scanner.take(r"\[TOOL_CALLS\]")
    if scanner.is_at(r"\["):
        return [_call_of(fields) for fields in scanner.take_json()]
    name = scanner.take(r"([^\[]+)(?:\[CALL_ID\]\w*)?\[ARGS\]")[1]
    return [_call_of({"name": name, "arguments": scanner.take_json()})]


def _read_granite(scanner: _Scanner, parameters: Parameters) -> list[ToolCall]:
    scanner.take(r"(?:<\|tool_call\|>|<tool_call>)(?=\s*\[)")
    return [_call_of(fields) for fields in scanner.take_json()]


def _write_granite(calls: Sequence[ToolCall]) -> str:
    """The other opening is a control token, which a message's text cannot hold."""
    return "<tool_call>" + json.dumps([asdict(call) for call in calls], ensure_ascii=False)


@dataclass(frozen=True)
class CallForm:
    name: str
    signature: str
    """A pattern for the trial call as a template of this form writes it, or for its words about calls."""
    read: Callable[[_Scanner, Parameters], list[ToolCall]]
    openings: tuple[str, ...]
    """The calls begin at the first of these texts."""
    is_whole_answer: bool = False
    """Whether they can begin only at the answer's start."""
    markers: tuple[str, ...] = ()
    """The texts that the reader needs to see, even if they are control tokens."""
    write: Callable[[Sequence[ToolCall]], str] | None = None
    """Spells some calls, if the template leaves that to its caller."""

    def with_calls_shown(self, message: Mapping[str, Any]) -> Mapping[str, Any]:
        """Move an earlier answer's calls into its content, if the template would leave them out."""
        if not self.write or not message.get("tool_calls"):
            return message
        try:
            calls = [_call_of(each.get("function", each)) for each in message["tool_calls"]]
            content = (message.get("content") or "") + self.write(calls)
        except (ValueError, TypeError, AttributeError):
            raise InputError(
                "An earlier message's tool calls are malformed. Give its content as text, and each call "
                'as {"function": {"name": ..., "arguments": {...}}}.'
            ) from None
        return {**message, "content": content, "tool_calls": None}


_TAGS = ("<tool_call>", "</tool_call>")
_HERMES = CallForm(
    name="Hermes' JSON",
    signature=r'<tool_call>\s*\{"name": "trial_function", "arguments": \{"trial_key": "trial_value"',
    read=_read_hermes,
    openings=("<tool_call>",),
    markers=_TAGS,
)
_XML = CallForm(
    name="Qwen3.5's XML",
    signature=r"<tool_call>\s*<function=trial_function>\s*<parameter=trial_key>\s*trial_value",
    read=_read_xml,
    openings=("<tool_call>",),
    markers=_TAGS,
)
PLAIN_JSON = CallForm(
    name="Llama 3's JSON",
    signature=r'\|>\s*\{"name": "trial_function", "parameters": \{"trial_key": "trial_value"',
    read=_read_json,
    openings=("{", "<|python_tag|>"),
    is_whole_answer=True,
    markers=("<|python_tag|>",),
)
_MISTRAL = CallForm(
    name="Mistral's",
    signature=r'\[TOOL_CALLS\]\s*(\[\{"name": "trial_function"|trial_function(\[CALL_ID\]\w+)?\[ARGS\])',
    read=_read_mistral,
    openings=("[TOOL_CALLS]",),
    markers=("[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"),
)
# The template asks for the first of these openings, and Granite 3.1 answers with the second.
_GRANITE = CallForm(
    name="Granite 3's",
    signature=r"<\|tool_call\|> followed by a JSON list",
    read=_read_granite,
    openings=("<|tool_call|>", "<tool_call>"),
    markers=("<|tool_call|>", "<tool_call>"),
    write=_write_granite,
)
_FORMS = (_HERMES, _XML, PLAIN_JSON, _MISTRAL, _GRANITE)

_TRIAL_PROPERTIES = {"trial_key": {"type": "string", "description": "A key."}}
_TRIAL_TOOL = {
    "type": "function",
    "function": {
        "name": "trial_function",
        "description": "A function.",
        "parameters": {"type": "object", "properties": _TRIAL_PROPERTIES, "required": ["trial_key"]},
    },
}
_TRIAL_QUESTION = {"role": "user", "content": "A question?"}
_TRIAL_CALL = {
    "id": "trialcall",
    "type": "function",
    "function": {"name": "trial_function", "arguments": {"trial_key": "trial_value"}},
}
_TRIAL_ANSWER = {"role": "assistant", "content": "", "tool_calls": [_TRIAL_CALL]}


def find_call_form(tokenizer: Tokenizer) -> CallForm:
    """Return the form in which the chat template writes a call, which is the one that the model learned."""
    if "trial_function" not in tokenizer.render_chat([_TRIAL_QUESTION], tools=[_TRIAL_TOOL]):
        raise InputError(
            "This model's chat template has no place for tools, so the model would never see them. "
            "Leave out the tools, or use a model that was trained for them."
        )
    conversation = tokenizer.render_chat([_TRIAL_QUESTION, _TRIAL_ANSWER], tools=[_TRIAL_TOOL])
    for form in _FORMS:
        if re.search(form.signature, conversation):
            return form
    raise InputError(
        "This model's chat template takes tools, but does not show their calls in a form that qtool reads: "
        f"{', '.join(form.name for form in _FORMS)}. Leave out the tools, or use another model."
    )


def parameters_of(tools: Sequence[Tool]) -> Parameters:
    parameters = {}
    for tool in tools:
        function = tool.get("function") if isinstance(tool, Mapping) else None
        is_named = isinstance(function, Mapping) and isinstance(function.get("name"), str)
        if not function or not is_named or not isinstance(function.get("parameters") or {}, Mapping):
            raise InputError(
                "One of the tools is malformed. "
                'Give each as {"type": "function", "function": {"name": ..., "parameters": {...}}}.'
            )
        parameters[function["name"]] = function.get("parameters") or {}
    return parameters


@dataclass(frozen=True)
class Toolbox:
    """The functions that an answer may call, and how it does so."""

    form: CallForm
    parameters: Parameters


class CallFinder:
    """Passes on an answer's text until its calls begin, and reads those once the answer has ended."""

    def __init__(self, toolbox: Toolbox) -> None:
        self.calls: list[ToolCall] = []
        self._toolbox = toolbox
        self._opening = StopFinder(toolbox.form.openings)
        self._is_plain_text = False

    def push(self, piece: str) -> str:
        if self._is_plain_text:
            return piece
        text = self._opening.push(piece)
        if self._toolbox.form.is_whole_answer and text.strip():
            self._is_plain_text = True
            return text + self._opening.held
        return text

    def flush(self) -> str:
        """Read the calls. If any is malformed or unknown, return them all as the text that they are."""
        if self._is_plain_text:
            return ""
        text = self._opening.held
        if not self._opening.has_found:
            return text
        form = self._toolbox.form
        scanner = _Scanner(text)
        try:
            calls = form.read(scanner, self._toolbox.parameters)
            while scanner.is_at("|".join(map(re.escape, form.openings))):
                calls += form.read(scanner, self._toolbox.parameters)
        except (ValueError, RecursionError):
            return text
        if not calls or any(call.name not in self._toolbox.parameters for call in calls):
            return text
        self.calls = calls
        return scanner.take(".*")[0]
