"""Documents from text, JSONL and Parquet files, told apart by content and read as a stream."""

import datetime
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, count
from pathlib import Path
from typing import Any

from qtool.bounds import ROW_CHARACTERS
from qtool.errors import InputError, missing_extra
from qtool.text import parse_json, read_lines, strict_json
from qtool.tokenizers import Tokenizer


@dataclass(frozen=True)
class Tokens:
    """A sequence that is tokenized already, with its BOS if it has one."""

    ids: list[int]
    place: str


Conversation = list[dict[str, Any]]
Document = str | Conversation | Tokens

_TODAY = datetime.date(2025, 1, 1)  # some chat templates write the date, which must not change the result
_KEYS = ("messages", "text", "conversations", "input_ids")
_ROW = (
    'Write each row as {"text": "..."}, {"messages": [{"role": "user", "content": "..."}]} '
    'or {"input_ids": [1, 2]}.'
)
_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant"}
_BATCH = 64  # Parquet rows


def read_documents(path: Path, size: int | None = None, joined: bool = False) -> Iterator[Document]:
    """A file's rows, or its text. With `size`, text comes in parts of about that many characters.

    `joined` is for rows that are the lines of one running text.
    """
    if _is_parquet(path):
        rows = _parquet_rows(path)
    else:
        head = _first_line(fragments := read_lines(path, size))
        if not _holds_rows(path, "".join(head)):
            yield from _parts(chain(head, fragments), size)
            return
        rows = _json_rows(chain(head, fragments), path)
    if joined:
        yield from _parts((row or " \n" for row in rows if isinstance(row, str)), size)
        return
    for row in rows:
        yield from _parts(row.splitlines(keepends=True), size) if isinstance(row, str) else [row]


def encode(document: Document, tokenizer: Tokenizer) -> list[int]:
    """A document's ids, without the prefix that starts every sequence. Given ids stay as they are."""
    if isinstance(document, str):
        return tokenizer.encode(document, bos=False)
    if isinstance(document, Tokens):
        if (highest := max(document.ids)) >= tokenizer.vocab_size:
            raise InputError(
                f"{document.place} has the id {highest}, but the tokenizer has {tokenizer.vocab_size} "
                "tokens. Make the ids with this model's tokenizer."
            )
        return document.ids
    if not tokenizer.has_chat_template:
        return tokenizer.encode("\n\n".join(str(turn.get("content") or "") for turn in document), bos=False)
    ids = tokenizer.encode_chat(document, add_generation_prompt=False, today=_TODAY)
    return ids[1:] if ids[:1] == tokenizer.prefix else ids


def prefix(document: Document, tokenizer: Tokenizer) -> list[int]:
    """What goes before each sequence that is cut from the document."""
    return [] if isinstance(document, Tokens) else tokenizer.prefix


def _is_parquet(path: Path) -> bool:
    try:
        if not path.is_file():  # a pipe can be read only once
            return False
        with path.open("rb") as stream:
            return stream.read(5) == b"PAR1\x15"  # the mark, then the first field of a header
    except OSError:
        return False


def _parquet_rows(path: Path) -> Iterator[Document]:
    try:
        import pyarrow
        import pyarrow.parquet
    except ImportError:
        raise missing_extra(f"Reading the Parquet file {path}", "pyarrow", "parquet") from None
    try:
        with pyarrow.parquet.ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file:
            names = file.schema_arrow.names
            if not set(map(str.lower, names)) & set(_KEYS):
                raise InputError(
                    f"{path} has the columns {names}, and neither text nor messages. "
                    "Rename the one to use to text."
                )
            columns = [name for name in names if name.lower() in (*_KEYS, "attention_mask")]
            numbers = count(1)
            for group in range(file.num_row_groups):  # one reader for all would keep what it has read
                for batch in file.iter_batches(_BATCH, [group], columns, use_threads=False):
                    for row in batch.to_pylist():
                        yield _document(row, f"Row {next(numbers)} of {path}")
    except (pyarrow.ArrowException, OSError, UnicodeError) as error:
        cause = str(error).partition("\n")[0].rstrip(". ")
        raise InputError(f"{path} is a damaged Parquet file ({cause}). Write or download it again.") from None


def _first_line(fragments: Iterator[str]) -> list[str]:
    """Past blanks and comments to the first fragment, and to the end of its line if that may be JSON."""
    head, length = [], 0
    for fragment in fragments:
        head.append(fragment)
        if not length and (fragment.isspace() or (len(head) < 20 and fragment.startswith(("//", "#")))):
            continue
        if not length and not fragment.lstrip().startswith("{"):
            break
        length += len(fragment)
        if fragment.endswith("\n") or length > ROW_CHARACTERS:
            break
    return head


def _holds_rows(path: Path, first: str) -> bool:
    if path.name.lower().removesuffix(".gz").endswith((".jsonl", ".ndjson", ".json")):
        return True
    try:
        row = _lowered(parse_json(first, f"Line 1 of {path}", strict=False))
    except ValueError:
        return len(first) > ROW_CHARACTERS and first.lstrip().startswith('{"')
    return isinstance(row, dict) and any(key in row for key in _KEYS)


def _json_rows(fragments: Iterable[str], path: Path) -> Iterator[Document]:
    held: list[str] = []
    number, length = 1, 0
    for fragment in chain(fragments, ["\n"]):
        held.append(fragment)
        length += len(fragment)
        if length > ROW_CHARACTERS:
            raise InputError(
                f"Line {number} of {path} is longer than {ROW_CHARACTERS:,} characters, and a row is "
                "read whole. Split it into rows, one a line, or save the text as a plain file."
            )
        if fragment.endswith("\n"):
            if (line := "".join(held).strip()).startswith("{") or strict_json(line).strip():
                yield _parse(line, f"Line {number} of {path}")
            held, number, length = [], number + 1, 0


def _parse(line: str, place: str) -> Document:
    if line.startswith("["):
        raise InputError(f"{place} starts an array, not a JSON object. Put one row on each line. {_ROW}")
    try:
        row = parse_json(line, place, strict=False)
    except ValueError as error:
        if strict_json(line).lstrip().startswith("/*"):
            raise InputError(f"{place} starts a comment of several lines. Start each with //.") from None
        raise InputError(f"{place} is not valid JSON ({getattr(error, 'msg', error)}). {_ROW}") from None
    return _document(row, place)


def _lowered(row: object) -> Any:
    """With its keys in lower case. A key that is so already wins."""
    return {key.lower(): row.get(key.lower(), row[key]) for key in row} if isinstance(row, dict) else row


def _document(row: object, place: str) -> Document:
    match row := _lowered(row):
        case {"messages": [_, *_] as turns}:
            return [_message(turn, place) for turn in turns]
        case {"text": str(text)}:
            return _text(text, place)
        case {"conversations": [_, *_] as turns}:
            return [_message(turn, place) for turn in turns]
        case {"input_ids": [_, *_] as ids, **rest}:
            return _tokens(list(ids), rest.get("attention_mask"), place)
        case dict() if any(row[key] in (None, []) for key in _KEYS if key in row):
            return ""
        case dict() if key := next((key for key in _KEYS if key in row), None):
            raise InputError(f"{place} has {key} of the wrong type, {type(row[key]).__name__}. {_ROW}")
        case dict():
            raise InputError(f"{place} has the keys {list(row)}, and neither text nor messages. {_ROW}")
    raise InputError(f"{place} is not a JSON object. {_ROW}")


def _message(turn: object, place: str) -> dict[str, Any]:
    fields: dict[str, Any] = _lowered(turn) if isinstance(turn, dict) else {}
    match fields:
        case {"role": str(role)}:
            content = _content(fields.get("content"), bool(fields.get("tool_calls")), place)
            return fields | {"role": role.lower(), "content": content}
        case {"from": str(speaker), "value": content}:
            role = _SHAREGPT_ROLES.get(speaker.lower(), speaker.lower())
            return {"role": role, "content": _content(content, False, place)}
    raise InputError(f"{place} has a message without a role. {_ROW}")


def _content(content: object, optional: bool, place: str) -> str:
    """A template would pass over content that it cannot read, and leave only itself to calibrate on."""
    match content:
        case str():
            return _text(content, place)
        case None if optional:
            return ""
        case list(parts) if parts and all(isinstance(p, dict) and type(p.get("text")) is str for p in parts):
            return _text("".join(part["text"] for part in parts), place)
    raise InputError(f"{place} has a message whose content is missing or is not text. {_ROW}")


def _text(text: str, place: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InputError(f"{place} has half of a character, {text[error.start]!a}. Remove it.") from None
    return text.replace("\r\n", "\n")


def _tokens(ids: list[Any], mask: object, place: str) -> Document:
    for token in ids:
        if type(token) is not int or token < 0:
            raise InputError(f"{place} has {token!r:.40} in input_ids. Give one list of integers from 0 up.")
    if mask is not None:
        if not isinstance(mask, list) or len(mask) != len(ids):
            raise InputError(f"{place} has an attention_mask unlike its input_ids. Give both one length.")
        ids = [token for token, kept in zip(ids, mask, strict=True) if kept]
    return Tokens(ids, place) if ids else ""


def _parts(lines: Iterable[str], size: int | None) -> Iterator[str]:
    held: list[str] = []
    length = 0
    for line in lines:
        for piece in [line[at : at + size] for at in range(0, len(line), size)] if size else [line]:
            held.append(piece)
            length += len(piece)
            if size and length >= size:
                yield "".join(held)
                held, length = [], 0
    if (rest := "".join(held)).strip():
        yield rest
