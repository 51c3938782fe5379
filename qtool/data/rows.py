"""Turning one row of a data set into a document, as TRL, axolotl, LLaMA-Factory and torchtune read it."""

from dataclasses import dataclass, replace
from typing import Any

from pydantic import NonNegativeInt, TypeAdapter, ValidationError

from qtool.data.cells import as_object, as_objects, as_text, clean_text, is_empty, lower_keys, parse_if_string
from qtool.data.columns import REQUESTS_AND_ANSWERS, WHOLE_DOCUMENTS, has_document, no_document_error
from qtool.data.documents import CompletedPrompt, Conversation, Document, Message, Tokens
from qtool.data.messages import as_function, holds_messages, read_messages, read_tools
from qtool.errors import InputError

_TOKEN_IDS = TypeAdapter(list[NonNegativeInt])
_ALPACA_TASK = "Below is an instruction that describes a task"
_ALPACA_REQUEST = "Write a response that appropriately completes the request."


@dataclass(frozen=True)
class _Row:
    cells: dict[str, Any]
    """The values, by their columns' names in lower case."""
    place: str

    def fills(self, column: str) -> bool:
        return not is_empty(self.cells.get(column))

    def holds_messages(self, column: str) -> bool:
        return holds_messages(self.cells.get(column))

    def parsed(self, column: str, default: object) -> Any:
        """Return a cell that holds a list or an object, or `default` if it is empty."""
        return parse_if_string(self.cells.get(column) or default, column, self.place)

    def text(self, column: str) -> str:
        """Return a part of an example. It may be missing, or be a number, as an answer often is."""
        value = self.cells.get(column)
        if is_empty(value):
            return ""
        if isinstance(value, int | float):
            return str(value)
        return as_text(value, column, self.place)

    def messages(self, column: str, role: str) -> list[Message]:
        """Return a cell's messages, or its text as one message of this role."""
        if self.holds_messages(column):
            return read_messages(self.cells[column], column, self.place)
        text = self.text(column)
        return [{"role": role, "content": text}] if text else []


def to_document(value: object, place: str, column: str | None = None) -> Document:
    """Return a row's document, which for an empty row is an empty text. The user may name its `column`."""
    if isinstance(value, str):
        value = {"text": value}
    elif isinstance(value, list):
        value = {"messages": value}
    if not isinstance(value, dict):
        raise InputError(f'{place} is not a JSON object. Write each row as {{"text": "..."}}.')
    if not has_document(value, column):
        raise no_document_error(place, value, column)
    row = _Row(lower_keys(value), place)
    if column is None:
        return _from_known_columns(row)
    cell = value.get(column, row.cells[column.lower()])  # The exact spelling wins over another case.
    return _from_named_column(row, column, cell)


def _from_known_columns(row: _Row) -> Document:
    for column in WHOLE_DOCUMENTS:
        if row.fills(column):
            return _from_whole_column(row, column)
    pairs = [pair for pair in REQUESTS_AND_ANSWERS if all(column in row.cells for column in pair)]
    if pairs:
        filled_pairs = (pair for pair in pairs if all(row.fills(column) for column in pair))
        request, answer = next(filled_pairs, pairs[0])
        return _from_pair(row, request, answer)
    if row.fills("chosen"):
        return _from_trl(row, "chosen")
    if row.fills("prompt"):
        return _from_prompt_alone(row)
    return ""


def _from_named_column(row: _Row, column: str, cell: object) -> Document:
    if is_empty(cell):
        return ""
    if column.lower() in WHOLE_DOCUMENTS:
        return _from_whole_column(row, column.lower())
    if isinstance(cell, list) and isinstance(cell[0], int):
        return _tokens(cell, attention_mask=None, place=row.place)
    if holds_messages(cell):
        return _conversation(row, read_messages(cell, column, row.place))
    return as_text(cell, column, row.place)


def _from_whole_column(row: _Row, column: str) -> Document:
    cell = row.cells[column]
    if column == "text":
        return as_text(cell, column, row.place)
    if column == "input_ids":
        attention_mask = row.parsed("attention_mask", default=None)
        return _tokens(parse_if_string(cell, column, row.place), attention_mask, row.place)
    if column == "segments":
        return _from_segments(parse_if_string(cell, column, row.place), row.place)
    messages = read_messages(cell, column, row.place)
    is_sharegpt = column != "messages"
    if is_sharegpt and row.fills("chosen"):  # This is LLaMA-Factory's form of preference data.
        messages = _join(messages, row.messages("chosen", "assistant"))
    return _conversation(row, messages, wrap_tools=is_sharegpt)


def _from_segments(cell: object, place: str) -> str:
    """Read axolotl's template-free form."""
    segments = as_objects(cell, "segments", place, remedy='Write each as {"text": "..."}.')
    return "".join(as_text(segment.get("text"), "text", place) for segment in segments)


def _from_pair(row: _Row, request_column: str, answer_column: str) -> Document:
    if request_column == "prompt" and answer_column in ("completion", "chosen"):
        return _from_trl(row, answer_column)
    if request_column == "instruction":
        return _from_alpaca(row, answer_column)
    request = row.messages(request_column, "user")
    for column in ("input", "context"):  # Either holds what the request is about, as in Alpaca's rows.
        has_text = isinstance(row.cells.get(column), str) and row.fills(column)
        if has_text and column != request_column and len(request) == 1:
            request[0]["content"] += "\n" + row.text(column)
    answer = row.messages(answer_column, "assistant")
    return _conversation(row, _history(row) + _join(request, answer))


def _from_trl(row: _Row, answer_column: str) -> Document:
    """Read TRL's rows: strings are joined as they are, and lists of messages go through the template."""
    if row.holds_messages("prompt") or row.holds_messages(answer_column) or row.cells.get("system"):
        request = row.messages("prompt", "user")
        answer = row.messages(answer_column, "assistant")
        return _conversation(row, _join(request, answer))
    text = row.text("prompt") + row.text(answer_column)
    return CompletedPrompt(text) if text.strip() else ""


def _from_prompt_alone(row: _Row) -> Document:
    if row.holds_messages("prompt"):
        document = _conversation(row, row.messages("prompt", "user"))
        return replace(document, awaits_answer=True) if isinstance(document, Conversation) else document
    if any(isinstance(cell, str) for column, cell in row.cells.items() if column != "prompt"):
        raise no_document_error(row.place, row.cells, None)  # Another column may hold the answer.
    return row.text("prompt")


def _from_alpaca(row: _Row, answer_column: str) -> Document:
    """Give LLaMA-Factory's turns for a chat model, and Stanford's prompt for a model without a template."""
    instruction = row.text("instruction")
    context = row.text("input") or row.text("context")
    request_text = "\n".join(part for part in (instruction, context) if part)
    request = [{"role": "user", "content": request_text}] if request_text else []
    answer = row.messages(answer_column, "assistant")
    document = _conversation(row, _history(row) + _join(request, answer))
    # Stanford's prompt has room for one request and one answer, and for no system message or history.
    if not isinstance(document, Conversation) or document.messages != request + answer[:1]:
        return document
    response = answer[0]["content"] if answer else ""
    return replace(document, plain=_alpaca_prompt(instruction, context) + response)


def _alpaca_prompt(instruction: str, context: str) -> str:
    if not context:
        return f"{_ALPACA_TASK}. {_ALPACA_REQUEST}\n\n### Instruction:\n{instruction}\n\n### Response:\n"
    return (
        f"{_ALPACA_TASK}, paired with an input that provides further context. {_ALPACA_REQUEST}\n\n"
        f"### Instruction:\n{instruction}\n\n### Input:\n{context}\n\n### Response:\n"
    )


def _join(request: list[Message], answer: list[Message]) -> list[Message]:
    """Put the request before the answer, unless the answer repeats it, as in much preference data."""
    if answer and answer[0]["role"] in ("system", "user") and all(turn in answer for turn in request):
        return answer
    return request + answer


def _history(row: _Row) -> list[Message]:
    """Read LLaMA-Factory's earlier turns, which are pairs of a request and an answer."""
    history = row.parsed("history", default=[])
    entries = history if isinstance(history, list) else [history]
    messages = []
    for entry in entries:
        match entry:
            case [str(request), str(answer)]:
                messages.append({"role": "user", "content": clean_text(request, row.place)})
                messages.append({"role": "assistant", "content": clean_text(answer, row.place)})
            case _:
                messages += read_messages([entry], "history", row.place)
    return messages


def _conversation(row: _Row, messages: list[Message], *, wrap_tools: bool = False) -> Document:
    """Return the messages together with what the row's other columns give the chat template."""
    if not messages:
        return ""
    system = row.text("system") or row.text("system_prompt")
    if system and messages[0]["role"] != "system":
        messages = [{"role": "system", "content": system}, *messages]
    tools = read_tools(row.cells.get("tools"), row.place)
    if tools and wrap_tools:
        tools = [as_function(tool) for tool in tools]
    return Conversation(messages, row.place, tools=tools, variables=_template_variables(row))


def _template_variables(row: _Row) -> dict[str, Any]:
    variables = as_object(row.parsed("chat_template_kwargs", default={}), "chat_template_kwargs", row.place)
    documents = row.cells.get("documents")
    if isinstance(documents, str) and documents.startswith("[{"):
        documents = parse_if_string(documents, "documents", row.place)
    if isinstance(documents, list) and documents:
        return {"documents": documents} | variables
    return variables


def _tokens(cell: object, attention_mask: object, place: str) -> Document:
    try:
        ids = _TOKEN_IDS.validate_python(cell, strict=True)
    except ValidationError as error:
        fault = f"input_ids of the wrong type, {type(cell).__name__}"
        if isinstance(cell, list):
            fault = f"{error.errors()[0]['input']!r:.40} in input_ids"
        raise InputError(f"{place} has {fault}. Give one list of integers from 0 up.") from None
    if attention_mask is not None:
        if not isinstance(attention_mask, list) or len(attention_mask) != len(ids):
            raise InputError(f"{place} has an attention_mask unlike its input_ids. Give both one length.")
        ids = [token_id for token_id, is_kept in zip(ids, attention_mask, strict=True) if is_kept]
    return Tokens(ids, place) if ids else ""
