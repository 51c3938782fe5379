"""Reading text and JSON files as people really save them."""

import codecs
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

# UTF-32 comes first because its little-endian mark begins with UTF-16's.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_REMEDY = "Save it as UTF-8 text."
_GZIP = b"\x1f\x8b"
_LFS_POINTER = b"version https://git-lfs.github.com/spec/"
_FRAGMENT = 1 << 20
_STRING = r'"(?:[^"\\]|\\.)*+"?'
_COMMENT = re.compile(rf"({_STRING})|(?://|#)[^\n]*|/\*.*?\*/|(/\*.*)", re.DOTALL)
_LAST_COMMA = re.compile(rf"({_STRING}|[\[{{]\s*+,)|,(?=\s*+(?:[\]}}]|\Z))", re.DOTALL)


def refuse_lfs_pointer(head: bytes, name: object) -> None:
    """Refuse a file whose first bytes show that git left a pointer in its place."""
    if head.startswith(_LFS_POINTER):
        raise InputError(
            f"{name} is a Git LFS pointer, not the file itself. "
            "Run 'git lfs pull' in its folder, or fetch the model with 'qtool download'."
        )


def _encoding(data: bytes) -> str:
    for mark, encoding in _MARKS:
        if data.startswith(mark):
            return encoding
    head = data[:4096]
    even, odd = head[0::2].count(0), head[1::2].count(0)
    if max(even, odd) > len(head) // 4:  # UTF-16 without a mark: half of its bytes are zero
        return "utf-16-le" if odd > even else "utf-16-be"
    return "utf-8-sig"


def decode_text(data: bytes, name: object) -> str:
    """UTF-8, UTF-16 or UTF-32 bytes as text with Unix line ends."""
    refuse_lfs_pointer(data, name)
    try:
        text = data.decode(_encoding(data))
    except UnicodeDecodeError as error:
        raise InputError(f"{name} is not UTF-8 or UTF-16 text (byte {error.start}). {_REMEDY}") from None
    if "\0" in text:
        raise InputError(f"{name} is a binary file, not text. {_REMEDY}")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _unreadable(path: Path, error: OSError) -> InputError:
    return InputError(f"Cannot read {path}: {error.strerror}. Check the path.")


def read_stream(stream: IO[bytes], name: object, most: int = input_limits.JSON_BYTES) -> bytes:
    if len(data := stream.read(most + 1)) > most:
        raise input_limits.too_large(name, most)
    return data


def read_bytes(path: Path, most: int = input_limits.JSON_BYTES) -> bytes:
    try:
        with path.open("rb") as stream:
            return read_stream(stream, path, most)
    except OSError as error:
        raise _unreadable(path, error) from None


def read_text(path: Path, most: int = input_limits.JSON_BYTES) -> str:
    return decode_text(read_bytes(path, most), path)


def stream_lines(stream: Any, name: object, size: int = input_limits.ROW_CHARACTERS) -> Iterator[str]:
    """Like decode_text, a line at a time. A long line comes in fragments of `size`."""
    stream = stream if hasattr(stream, "peek") else io.BufferedReader(stream)
    refuse_lfs_pointer(head := stream.peek(4096), name)
    text = io.TextIOWrapper(stream, _encoding(head))
    try:
        while line := text.readline(size):
            if "\0" in line:
                raise InputError(f"{name} is a binary file, not text. {_REMEDY}")
            yield line.removeprefix("\ufeff")  # files joined by cat keep their marks
    except UnicodeError:
        raise InputError(f"{name} is not UTF-8 or UTF-16 text. {_REMEDY}") from None


def read_lines(path: Path, size: int | None = None) -> Iterator[str]:
    """The same for a file, which may be gzip'd."""
    try:
        with path.open("rb") as file:
            stream = gzip.GzipFile(fileobj=file) if file.peek(2).startswith(_GZIP) else file
            yield from stream_lines(stream, path, size or _FRAGMENT)
    except (gzip.BadGzipFile, EOFError, zlib.error):
        raise InputError(f"{path} is a damaged gzip file. Compress or download it again.") from None
    except OSError as error:
        raise _unreadable(path, error) from None


def strict_json(text: str) -> str:
    """With blanks for comments and trailing commas, so that all else keeps its line and column."""
    for pattern in (_COMMENT, _LAST_COMMA):
        text = pattern.sub(
            lambda found: found[0] if found.lastindex else re.sub(r"[^\n]", " ", found[0]), text
        )
    return text


def parse_json(text: str, name: object, strict: bool = True) -> Any:
    """Raises ValueError for what is not JSON. Unless `strict`, a string may hold control characters."""
    try:
        try:
            value = json.loads(text, strict=strict)
        except ValueError:
            value = json.loads(strict_json(text), strict=strict)
    except RecursionError:
        raise input_limits.too_deep(name) from None
    input_limits.check_nesting(value, name)
    return value


def decode_json(data: bytes, name: object) -> dict[str, Any]:
    """A file's bytes as a JSON object."""
    try:
        value = parse_json(text := decode_text(data, name), name)
        if re.search(r"\\u[dD][89a-fA-F]", text):
            json.dumps(value, ensure_ascii=False).encode()  # which fails for half of a character
    except ValueError as error:
        raise InputError(f"{name} is not valid JSON: {error}. Mend it, or download it again.") from None
    if not isinstance(value, dict):
        raise InputError(f"{name} must hold a JSON object. Mend it, or download it again.")
    return value


def read_json(path: Path) -> dict[str, Any]:
    return decode_json(read_bytes(path), path)
