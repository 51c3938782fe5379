"""From one row of a data set to a document, as TRL, axolotl, LLaMA-Factory and torchtune read it."""

import re
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from qtool.data.kinds import Completion, Conversation, Document, Message, Tokens
from qtool.data.messages import as_function, checked_text, lower_keys, read_messages, read_tools, unpacked
from qtool.errors import InputError, suggestion

Row = dict[str, Any]

# A column that holds a whole document. The first that a row fills is read.
_WHOLE = ("messages", "text", "conversations", "input_ids", "conversation", "segments")
# Else the first of these that it has: a request and its answer.
_PAIRS = (
    ("prompt", "completion"),
    ("prompt", "chosen"),
    ("instruction", "output"),
    ("instruction", "response"),
    ("instruction", "chosen"),
    ("prompt", "response"),
    ("prompt", "output"),
    ("question", "chosen"),
    ("question", "answer"),
    ("question", "response"),
    ("query", "response"),
    ("problem", "solution"),
    ("input", "output"),
)
_ALONE = ("chosen", "prompt")
_BESIDE = (
    "attention_mask",
    "chat_template_kwargs",
    "context",
    "documents",
    "history",
    "system",
    "system_prompt",
    "tools",
)
COLUMNS = frozenset((*_WHOLE, *_BESIDE, *(name for pair in _PAIRS for name in pair)))
"""All that a row's document may be made from."""

# Messages that are stored as a string, as in a CSV file. An answer that is some other JSON stays text.
_PACKED_START = re.compile(r"""\s*\[?\s*\{\s*["'](role|content|from|value)["']\s*:""")
_PACKED_ROLE = re.compile(r"""["'](role|from)["']\s*:\s*["'](system|user|human|assistant|gpt)["']""")
_PACKED_CONTENT = re.compile(r"""["'](content|value)["']\s*:""")
_ALPACA_TASK = "Below is an instruction that describes a task"
_ALPACA_REQUEST = "Write a response that appropriately completes the request."


def has_document(names: Iterable[str], column: str | None = None) -> bool:
    """Whether rows with these columns may be read. `column` is the one that the user named."""
    names = {name.lower() for name in names}
    if column is not None:
        return column.lower() in names
    return not names.isdisjoint((*_WHOLE, *_ALONE)) or any(names.issuperset(pair) for pair in _PAIRS)


def no_document(where: object, names: Iterable[str], column: str | None) -> InputError:
    names = list(names)
    shown = f"{where} has the columns {names!s:.400}"
    if column is not None:
        return InputError(f"{shown}, and no '{column}'.{suggestion(column, names)} Name one of them.")
    return InputError(
        f"{shown}, and none that qtool knows, such as text, messages, or prompt and completion. "
        "Name the one to read after the file or data set, as in data.csv#body."
    )


def to_document(row: object, place: str, column: str | None = None) -> Document:
    """An empty row gives an empty text."""
    if isinstance(row, str):
        row = {"text": row}
    elif isinstance(row, list):
        row = {"messages": row}
    if not isinstance(row, dict):
        raise InputError(f'{place} is not a JSON object. Write each row as {{"text": "..."}}.')
    if not has_document(row, column):
        raise no_document(place, row, column)
    fields = lower_keys(row)
    if column is not None:
        return _named(fields, column, row.get(column, fields[column.lower()]), place)
    for name in _WHOLE:
        if not _is_empty(fields.get(name)):
            return _whole(fields, name, place)
    pairs = [pair for pair in _PAIRS if all(name in fields for name in pair)]
    if pairs:
        filled = (pair for pair in pairs if not any(_is_empty(fields[name]) for name in pair))
        return _pair(fields, *next(filled, pairs[0]), place)
    if not _is_empty(fields.get("chosen")):
        return _continuation(fields, "chosen", place)
    if not _is_empty(fields.get("prompt")):
        return _prompt_alone(fields, place)
    return ""


def _is_empty(value: object) -> bool:
    return value is None or value in ("", [])


def _is_turns(value: object) -> bool:
    if isinstance(value, str):
        return bool(
            _PACKED_START.match(value) and _PACKED_ROLE.search(value) and _PACKED_CONTENT.search(value)
        )
    return isinstance(value, dict) or (isinstance(value, list) and bool(value))


def _text(value: object, name: str, place: str) -> str:
    if not isinstance(value, str):
        raise InputError(f"{place} has {name} of the wrong type, {type(value).__name__}. Give a string.")
    return checked_text(value, place)


def _field(fields: Row, name: str, place: str) -> str:
    """A part of an example, which may be missing, or a number as an answer often is."""
    value = fields.get(name)
    if _is_empty(value):
        return ""
    return str(value) if isinstance(value, int | float) else _text(value, name, place)


def _named(fields: Row, name: str, value: object, place: str) -> Document:
    if _is_empty(value):
        return ""
    if name.lower() in _WHOLE:
        return _whole(fields, name.lower(), place)
    if isinstance(value, list) and isinstance(value[0], int):
        return _tokens(value, None, place)
    if _is_turns(value):
        return _conversation(fields, read_messages(value, name, place), place)
    return _text(value, name, place)


def _whole(fields: Row, name: str, place: str) -> Document:
    value = fields[name]
    if name == "text":
        return _text(value, name, place)
    if name == "input_ids":
        mask = unpacked(fields.get("attention_mask") or None, "attention_mask", place)
        return _tokens(unpacked(value, name, place), mask, place)
    if name == "segments":
        return _segments(unpacked(value, name, place), place)
    messages = read_messages(value, name, place)
    if name != "messages" and not _is_empty(fields.get("chosen")):  # LLaMA-Factory's preference rows.
        messages = _joined(messages, _turns(fields, "chosen", "assistant", place))
    return _conversation(fields, messages, place, bare_tools=name != "messages")


def _segments(segments: object, place: str) -> str:
    """Axolotl's template-free form."""
    if not isinstance(segments, list) or not all(isinstance(each, dict) for each in segments):
        raise InputError(f'{place} has segments of the wrong type. Write each as {{"text": "..."}}.')
    return "".join(_text(segment.get("text"), "text", place) for segment in segments)


def _pair(fields: Row, request: str, answer: str, place: str) -> Document:
    if request == "prompt" and answer in ("completion", "chosen"):
        return _continuation(fields, answer, place)
    if request == "instruction":
        return _alpaca(fields, answer, place)
    asked = _turns(fields, request, "user", place)
    for name in ("input", "context"):  # Either holds what the request is about, as in Alpaca's rows.
        if name != request and isinstance(fields.get(name), str) and fields[name] and len(asked) == 1:
            asked[0]["content"] += "\n" + _field(fields, name, place)
    messages = _joined(asked, _turns(fields, answer, "assistant", place))
    return _conversation(fields, [*_history(fields, place), *messages], place)


def _continuation(fields: Row, answer: str, place: str) -> Document:
    """TRL's rows: strings are joined as they are, and lists of messages go through the template."""
    if _is_turns(fields.get("prompt")) or _is_turns(fields[answer]) or fields.get("system"):
        messages = _joined(
            _turns(fields, "prompt", "user", place), _turns(fields, answer, "assistant", place)
        )
        return _conversation(fields, messages, place)
    text = _field(fields, "prompt", place) + _field(fields, answer, place)
    return Completion(text) if text.strip() else ""


def _prompt_alone(fields: Row, place: str) -> Document:
    if _is_turns(fields["prompt"]):
        document = _conversation(fields, read_messages(fields["prompt"], "prompt", place), place)
        return replace(document, awaits_answer=True) if isinstance(document, Conversation) else document
    if any(isinstance(value, str) for name, value in fields.items() if name != "prompt"):
        raise no_document(place, fields, None)  # Another column may hold the answer.
    return _field(fields, "prompt", place)


def _alpaca(fields: Row, answer: str, place: str) -> Document:
    """LLaMA-Factory's turns for a chat model, and Stanford's prompt for a model without a template."""
    instruction = _field(fields, "instruction", place)
    context = _field(fields, "input", place) or _field(fields, "context", place)
    request = "\n".join(part for part in (instruction, context) if part)
    asked = [{"role": "user", "content": request}] if request else []
    answered = _turns(fields, answer, "assistant", place)
    document = _conversation(fields, [*_history(fields, place), *_joined(asked, answered)], place)
    if not isinstance(document, Conversation) or document.messages != [*asked, *answered[:1]]:
        return document
    if context:
        prompt = (
            f"{_ALPACA_TASK}, paired with an input that provides further context. {_ALPACA_REQUEST}\n\n"
            f"### Instruction:\n{instruction}\n\n### Input:\n{context}"
        )
    else:
        prompt = f"{_ALPACA_TASK}. {_ALPACA_REQUEST}\n\n### Instruction:\n{instruction}"
    response = answered[0]["content"] if answered else ""
    return replace(document, plain=f"{prompt}\n\n### Response:\n{response}")


def _turns(fields: Row, name: str, role: str, place: str) -> list[Message]:
    """A column's messages, or its text as one message of this role."""
    if _is_turns(fields.get(name)):
        return read_messages(fields[name], name, place)
    text = _field(fields, name, place)
    return [{"role": role, "content": text}] if text else []


def _joined(request: list[Message], answer: list[Message]) -> list[Message]:
    """Preference data often repeats the request at the start of each answer."""
    if answer and answer[0]["role"] in ("system", "user") and all(turn in answer for turn in request):
        return answer
    return [*request, *answer]


def _history(fields: Row, place: str) -> list[Message]:
    """LLaMA-Factory's earlier turns, as pairs of a request and an answer."""
    history = unpacked(fields.get("history") or [], "history", place)
    messages = []
    for entry in history if isinstance(history, list) else [history]:
        match entry:
            case [str(request), str(answer)]:
                messages.append({"role": "user", "content": checked_text(request, place)})
                messages.append({"role": "assistant", "content": checked_text(answer, place)})
            case _:
                messages += read_messages([entry], "history", place)
    return messages


def _conversation(fields: Row, messages: list[Message], place: str, *, bare_tools: bool = False) -> Document:
    """The messages, with what the row's other columns give the template."""
    if not messages:
        return ""
    system = _field(fields, "system", place) or _field(fields, "system_prompt", place)
    if system and messages[0]["role"] != "system":
        messages = [{"role": "system", "content": system}, *messages]
    tools = read_tools(fields.get("tools"), place)
    if tools and bare_tools:
        tools = [as_function(tool) for tool in tools]
    variables = unpacked(fields.get("chat_template_kwargs") or {}, "chat_template_kwargs", place)
    if not isinstance(variables, dict) or not all(isinstance(name, str) for name in variables):
        raise InputError(f"{place} has chat_template_kwargs of the wrong type. Give a JSON object.")
    documents = fields.get("documents")
    if isinstance(documents, str) and documents.startswith("[{"):
        documents = unpacked(documents, "documents", place)
    if isinstance(documents, list) and documents:
        variables = {"documents": documents} | variables
    return Conversation(messages, place, tools=tools, variables=variables)


def _tokens(ids: object, mask: object, place: str) -> Document:
    remedy = "Give one list of integers from 0 up."
    if not isinstance(ids, list):
        raise InputError(f"{place} has input_ids of the wrong type, {type(ids).__name__}. {remedy}")
    for token in ids:
        if type(token) is not int or token < 0:
            raise InputError(f"{place} has {token!r:.40} in input_ids. {remedy}")
    if mask is not None:
        if not isinstance(mask, list) or len(mask) != len(ids):
            raise InputError(f"{place} has an attention_mask unlike its input_ids. Give both one length.")
        ids = [token for token, kept in zip(ids, mask, strict=True) if kept]
    return Tokens(ids, place) if ids else ""
