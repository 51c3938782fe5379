"""Reading text and JSON files as people really save them.

Text may be UTF-8, UTF-16 or UTF-32, with or without a byte order mark. `json.detect_encoding` tells those
apart by the first four bytes, which suits any text and not only JSON. A legacy encoding such as Windows-1252
is refused: it can only be guessed, and a wrong guess would give wrong text with no error.
"""

import gzip
import io
import json
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from qtool.errors import InputError
from qtool.system import input_limits
from qtool.system.relaxed_json import parse_json

_REMEDY = "Save it as UTF-8 text."
_GZIP_MAGIC = b"\x1f\x8b"
_LFS_POINTER = b"version https://git-lfs.github.com/spec/"
_BYTE_ORDER_MARK = "\ufeff"
# Unicode assigns no such character. It is a line end of UTF-16 that was read in the wrong byte order.
_SWAPPED_LINE_END = "\u0a00"
_FRAGMENT_CHARACTERS = 1 << 20
_ESCAPED_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]")


def refuse_lfs_pointer(head: bytes, name: object) -> None:
    """Refuse a file whose first bytes show that git left a pointer in its place."""
    if head.startswith(_LFS_POINTER):
        raise InputError(
            f"{name} is a Git LFS pointer, not the file itself. "
            "Run 'git lfs pull' in its folder, or fetch the model with 'qtool download'."
        )


def read_stream(stream: IO[bytes], name: object, max_bytes: int = input_limits.JSON_BYTES) -> bytes:
    data = stream.read(max_bytes + 1)
    if len(data) > max_bytes:
        raise input_limits.too_large(name, max_bytes)
    return data


def read_bytes(path: Path, max_bytes: int = input_limits.JSON_BYTES) -> bytes:
    try:
        with path.open("rb") as stream:
            return read_stream(stream, path, max_bytes)
    except OSError as error:
        raise _unreadable(path, error) from None


def decode_text(data: bytes, name: object) -> str:
    """Return a file's bytes as text with Unix line ends. `name` names the file in errors."""
    refuse_lfs_pointer(data, name)
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        raise InputError(f"{name} is not UTF-8 or UTF-16 text (byte {error.start}). {_REMEDY}") from None
    _refuse_binary(text, name)
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_text(path: Path, max_bytes: int = input_limits.JSON_BYTES) -> str:
    return decode_text(read_bytes(path, max_bytes), path)


def stream_lines(stream: Any, name: object, size: int = input_limits.ROW_CHARACTERS) -> Iterator[str]:
    """Decode a binary stream a line at a time. A long line comes in fragments of `size` characters."""
    if not hasattr(stream, "peek"):
        stream = io.BufferedReader(stream)
    head = stream.peek(len(_LFS_POINTER))
    refuse_lfs_pointer(head, name)
    text = io.TextIOWrapper(stream, json.detect_encoding(head))
    try:
        while line := text.readline(size):
            _refuse_binary(line, name)
            yield line.removeprefix(_BYTE_ORDER_MARK)  # Files that were joined by cat keep their marks.
    except UnicodeError:
        raise InputError(f"{name} is not UTF-8 or UTF-16 text. {_REMEDY}") from None


def read_lines(path: Path, size: int | None = None) -> Iterator[str]:
    """Apply `stream_lines` to a file, which may be compressed with gzip."""
    try:
        with path.open("rb") as file:
            is_gzip = file.peek(len(_GZIP_MAGIC)).startswith(_GZIP_MAGIC)
            stream = gzip.GzipFile(fileobj=file) if is_gzip else file
            yield from stream_lines(stream, path, size or _FRAGMENT_CHARACTERS)
    except (gzip.BadGzipFile, EOFError, zlib.error):
        raise InputError(f"{path} is a damaged gzip file. Compress or download it again.") from None
    except OSError as error:
        raise _unreadable(path, error) from None


def decode_json(data: bytes, name: object) -> dict[str, Any]:
    """Return a file's bytes as a JSON object."""
    text = decode_text(data, name)
    try:
        value = parse_json(text, name)
        if _ESCAPED_SURROGATE.search(text):
            # JSON can spell half of a surrogate pair, which no file can hold. Encoding it raises ValueError.
            json.dumps(value, ensure_ascii=False).encode()
    except ValueError as error:
        raise InputError(f"{name} is not valid JSON: {error}. Mend it, or download it again.") from None
    if not isinstance(value, dict):
        raise InputError(f"{name} must hold a JSON object. Mend it, or download it again.")
    return value


def read_json(path: Path) -> dict[str, Any]:
    return decode_json(read_bytes(path), path)


def _refuse_binary(text: str, name: object) -> None:
    if "\0" in text or _SWAPPED_LINE_END in text:
        raise InputError(f"{name} is a binary file, not text. {_REMEDY}")


def _unreadable(path: Path, error: OSError) -> InputError:
    return InputError(f"Cannot read {path}: {error.strerror}. Check the path.")
