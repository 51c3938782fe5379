"""A GGUF's header: its metadata, and where each tensor lies.

The gguf package's reader makes a numpy array of every token, which takes it seconds. This one only notes
where each value starts, and decodes those that are asked for.
"""

import io
import re
import struct
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import IO, Any

from qtool.errors import InputError
from qtool.formats.artifact import damaged
from qtool.formats.gguf.library import library
from qtool.formats.gguf.types import block_weights, tensor_bytes
from qtool.system import input_limits

ALIGNMENT = 32
LENGTH_BYTES = 8
"""Each string starts with its length."""

_MAGIC = b"GGUF"
_VERSIONS = (2, 3)
# These are struct's codes for GGUF's types of values.
_SCALARS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_STRING = 8
_ARRAY = 9
_MOST_ITEMS = 1 << 24
_MOST_DIMENSIONS = 4
_PART_NAME = re.compile(r"(.*)-(\d{5})-of-(\d{5})\.gguf")


def is_gguf(path: Path) -> bool:
    try:
        with path.open("rb") as stream:
            return stream.read(len(_MAGIC)) == _MAGIC
    except OSError:
        return False


def entry_bytes(name: str, dimensions: int) -> int:
    """Return the bytes in which a header gives a tensor's name, shape, type and offset."""
    return LENGTH_BYTES + len(name.encode()) + struct.calcsize(f"<I{dimensions}QIQ")


def aligned(size: int, alignment: int = ALIGNMENT) -> int:
    return size + -size % alignment


@contextmanager
def reporting_damage(path: Path) -> Iterator[None]:
    try:
        yield
    except (struct.error, ValueError, LookupError, TypeError, OverflowError, ZeroDivisionError):
        raise damaged(path) from None


@dataclass(frozen=True)
class Entry:
    """What a header says of a tensor."""

    file: Path
    kind: str
    shape: tuple[int, ...]
    """Its last dimension runs along a row, as in torch."""
    start: int
    stride: int = 0
    """The bytes from one expert's start to the next one's, if this is only a part of each."""


class _Cursor:
    """Reads a header's values, and never goes past `end`."""

    def __init__(self, stream: IO[bytes], end: int) -> None:
        self.stream = stream
        self._end = end

    def number(self, code: str) -> Any:
        return self.numbers(code, 1)[0]

    def numbers(self, code: str, count: int) -> tuple[Any, ...]:
        layout = f"<{count}{code}"
        return struct.unpack(layout, self.stream.read(struct.calcsize(layout)))

    def count(self, most: int = _MOST_ITEMS) -> int:
        count = self.number("Q")
        if count > most:
            raise ValueError("a count is too large")
        return int(count)

    def strings(self, count: int) -> Iterator[bytes]:
        read = self.stream.read
        room = self._end - self.stream.tell()
        for _ in range(count):
            length = int.from_bytes(read(LENGTH_BYTES), "little")
            room -= LENGTH_BYTES + length
            if room < 0:
                raise ValueError("a string passes the end")
            yield read(length)

    def string(self) -> str:
        return next(self.strings(1)).decode()

    def _type_and_count(self) -> tuple[int, int | None]:
        """Return the type of the next value's items, and their number if it is an array."""
        kind = self.number("I")
        return (self.number("I"), self.count()) if kind == _ARRAY else (kind, None)

    def value(self) -> Any:
        kind, count = self._type_and_count()
        length = 1 if count is None else count
        if kind == _STRING:
            items = [text.decode() for text in self.strings(length)]
        else:
            items = list(self.numbers(_SCALARS[kind], length))
        return items[0] if count is None else items

    def skip_value(self) -> None:
        kind, count = self._type_and_count()
        length = 1 if count is None else count
        if kind == _STRING:
            for _ in self.strings(length):
                pass
        else:
            self.stream.seek(length * struct.calcsize(_SCALARS[kind]), io.SEEK_CUR)


class Metadata(Mapping[str, Any]):
    """A header's values by key. An array is a list, which is decoded again each time that it is asked for."""

    def __init__(self, data: bytes, starts: Mapping[str, int]) -> None:
        self._data = data
        self._starts = starts

    def __getitem__(self, key: str) -> Any:
        stream = io.BytesIO(self._data)
        stream.seek(self._starts[key])
        return _Cursor(stream, len(self._data)).value()

    def __contains__(self, key: object) -> bool:
        return key in self._starts

    def __iter__(self) -> Iterator[str]:
        return iter(self._starts)

    def __len__(self) -> int:
        return len(self._starts)


@dataclass(frozen=True)
class Header:
    """The header of a model, which llama-gguf-split may have cut into several files."""

    path: Path
    metadata: Metadata
    entries: Mapping[str, Entry]


def read_header(path: Path) -> Header:
    """Return the header of the model that this file is, or is any part of."""
    with reporting_damage(path):
        parts = [_file_header(file) for file in files_of(path)]
        if len(parts) == 1:
            return parts[0]
        entries = {name: entry for part in parts for name, entry in part.entries.items()}
        numbers = [part.metadata.get("split.no") for part in parts]
        if numbers != list(range(len(parts))) or len(entries) != parts[0].metadata["split.tensors.count"]:
            raise InputError(f"The parts of {path} are not those of one model. Download them all again.")
        return Header(path, parts[0].metadata, entries)


def files_of(path: Path) -> list[Path]:
    """Return all the parts of a model, or else its one file."""
    with reporting_damage(path):
        count = _file_header(path).metadata.get("split.count", 1)
        return _parts(path, count) if count > 1 else [path]


def _parts(path: Path, count: int) -> list[Path]:
    found = _PART_NAME.fullmatch(path.name)
    if found is None or int(found[3]) != count:
        raise InputError(
            f"{path} is one of {count} parts, and the others are found by its name. "
            f"Give each the name that it had, such as model-00001-of-{count:05}.gguf."
        )
    parts = [path.with_name(f"{found[1]}-{number:05}-of-{found[3]}.gguf") for number in range(1, count + 1)]
    for part in parts:
        if not part.is_file():
            raise InputError(f"{path} is one of {count} parts, and {part.name} is missing. Put it beside it.")
    return parts


def _file_header(path: Path) -> Header:
    status = path.stat()
    version = (status.st_dev, status.st_ino, status.st_mtime_ns, status.st_ctime_ns)
    return _parsed(path, status.st_size, version)


@lru_cache(maxsize=2)
def _parsed(path: Path, size: int, version: tuple[int, ...]) -> Header:
    """The result is kept, because a model is opened several times."""
    with path.open("rb") as stream:
        cursor = _Cursor(stream, min(size, input_limits.TOKENIZER_BYTES))
        _check_start(cursor, path)
        tensor_count = cursor.count()
        starts = {}
        for _ in range(cursor.count()):
            key = cursor.string()
            if key in starts:
                raise damaged(path)
            starts[key] = stream.tell()
            cursor.skip_value()
        listed = [_read_entry(cursor, path) for _ in range(tensor_count)]
        end = stream.tell()
        if end > min(size, input_limits.TOKENIZER_BYTES):
            raise damaged(path)
        stream.seek(0)
        metadata = Metadata(stream.read(end), starts)

    # As llama.cpp requires, each tensor starts where the padding of the one before it ends.
    alignment = metadata.get("general.alignment", ALIGNMENT)
    data_start = aligned(end, alignment)
    entries = {}
    expected = 0
    for name, kind, shape, offset in listed:
        length = tensor_bytes(kind, shape)
        if offset != expected or name in entries or data_start + offset + length > size:
            raise damaged(path)
        entries[name] = Entry(path, kind, shape, start=data_start + offset)
        expected += aligned(length, alignment)
    return Header(path, metadata, entries)


def _check_start(cursor: _Cursor, path: Path) -> None:
    if cursor.stream.read(len(_MAGIC)) != _MAGIC:
        raise damaged(path)
    stored = cursor.stream.read(4)
    version = struct.unpack("<I", stored)[0]
    if int.from_bytes(stored, "big") in _VERSIONS:
        raise InputError(f"{path} is a big-endian GGUF. Convert it with gguf-convert-endian.")
    if version not in _VERSIONS:
        raise InputError(
            f"{path} is damaged, or is in version {version} of GGUF, and qtool reads 2 and 3. "
            "Convert the original model again."
        )


def _read_entry(cursor: _Cursor, path: Path) -> tuple[str, str, tuple[int, ...], int]:
    """Return a tensor's name, type, shape, and offset from the start of the data."""
    name = cursor.string()
    dimensions = cursor.number("I")
    if not 1 <= dimensions <= _MOST_DIMENSIONS:
        raise damaged(path)
    shape = cursor.numbers("Q", dimensions)[::-1]
    type_id = cursor.number("I")
    try:
        kind = library().GGMLQuantizationType(type_id).name
    except ValueError:
        raise InputError(
            f"{name} in {path} has the GGML type {type_id}, which the gguf package does not know. "
            "The file is damaged, or is for a later llama.cpp or a fork of it. Name a file of another type."
        ) from None
    if 0 in shape or shape[-1] % block_weights(kind):
        raise damaged(path)
    return name, kind, shape, cursor.number("Q")
