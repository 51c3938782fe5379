"""Documents from text and JSONL files, told apart by content and read as a stream."""

import datetime
import json
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import Any

from qtool.errors import InputError
from qtool.text import read_lines
from qtool.tokenizers import Tokenizer

Conversation = list[dict[str, Any]]
Document = str | Conversation

_TODAY = datetime.date(2025, 1, 1)  # some chat templates write the date, which must not change the result
_ROW = 'Write each line as {"text": "..."} or {"messages": [{"role": "user", "content": "..."}]}.'


def read_documents(path: Path, size: int | None = None) -> Iterator[Document]:
    """A JSONL file's rows, or a text file. With `size`, text comes in parts of about that many characters."""
    lines = read_lines(path)
    head = []
    for line in lines:
        head.append(line)
        if line.strip():
            break
    everything = chain(head, lines)
    if not _holds_rows(path, "".join(head)):
        yield from _parts(everything, size)
        return
    for number, line in enumerate(everything, 1):
        if line.strip():
            row = _row(line, f"Line {number} of {path}")
            yield from _parts(row.splitlines(keepends=True), size) if isinstance(row, str) else [row]


def encode(document: Document, tokenizer: Tokenizer) -> list[int]:
    """A document's ids, without the prefix that starts every sequence."""
    if isinstance(document, str):
        return tokenizer.encode(document, bos=False)
    if not tokenizer.has_chat_template:
        return tokenizer.encode("\n\n".join(str(turn.get("content") or "") for turn in document), bos=False)
    ids = tokenizer.encode_chat(document, add_generation_prompt=False, today=_TODAY)
    return ids[1:] if ids[:1] == tokenizer.prefix else ids


def _holds_rows(path: Path, first: str) -> bool:
    if path.suffix.lower() in (".jsonl", ".ndjson", ".json"):
        return True
    try:
        row = json.loads(first)
    except (ValueError, RecursionError):
        return False
    return isinstance(row, dict) and ("text" in row or "messages" in row)


def _row(line: str, place: str) -> Document:
    try:
        row = json.loads(line, strict=False)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{place} is not valid JSON ({getattr(error, 'msg', 'too deep')}). {_ROW}") from None
    match row:
        case {"messages": [_, *_] as messages}:
            if all(isinstance(message, dict) and "role" in message for message in messages):
                return list(messages)
            raise InputError(f"{place} has a message without a role. {_ROW}")
        case {"text": str(text)}:
            return text.replace("\r\n", "\n")
        case {"text": None} | {"messages": []}:
            return ""
        case dict():
            raise InputError(f"{place} has the keys {list(row)}, and neither text nor messages. {_ROW}")
    raise InputError(f"{place} is not a JSON object. {_ROW}")


def _parts(lines: Iterable[str], size: int | None) -> Iterator[str]:
    held: list[str] = []
    count = 0
    for line in lines:
        for piece in [line[at : at + size] for at in range(0, len(line), size)] if size else [line]:
            held.append(piece)
            count += len(piece)
            if size and count >= size:
                yield "".join(held)
                held, count = [], 0
    if (rest := "".join(held)).strip():
        yield rest
