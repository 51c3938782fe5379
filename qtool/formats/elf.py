"""The little that qtool reads and changes in a little-endian ELF64 library."""

import io
import struct
from typing import IO

from qtool.system import input_limits

_PT_LOAD = 1
_DT_RPATH = 15
_DT_RUNPATH = 29


def _read(stream: IO[bytes], offset: int, size: int) -> bytes:
    """A damaged header may give any offset and size, so both are held within the file."""
    end = stream.seek(0, io.SEEK_END)
    stream.seek(min(offset, end))
    return stream.read(min(size, end, input_limits.TOKENIZER_BYTES))


def _section_table(stream: IO[bytes], start: int = 0) -> tuple[int, ...]:
    """Its offset, the size and the count of its entries, and the index of the section that holds names."""
    return struct.unpack("<Q10xHHH", _read(stream, start + 0x28, 24))


def section(stream: IO[bytes], wanted: str, start: int = 0) -> tuple[int, bytes] | None:
    """The offset and the bytes of a section, in the library that begins at `start`."""
    table, entry_size, count, names_index = _section_table(stream, start)
    entries = [_read(stream, start + table + index * entry_size, 40) for index in range(count)]
    sections = [struct.unpack("<I20xQQ", entry) for entry in entries]
    _, names_offset, names_size = sections[names_index]
    names = _read(stream, start + names_offset, names_size)
    for name, offset, size in sections:
        if names.startswith(wanted.encode() + b"\0", name):
            return offset, _read(stream, start + offset, size)
    return None


def ends_with_section_table(stream: IO[bytes]) -> bool:
    """A library does so as a linker or `strip` leaves it, with nothing appended."""
    table, entry_size, count, _ = _section_table(stream)
    return table + entry_size * count == stream.seek(0, io.SEEK_END)


def loaded_bytes(stream: IO[bytes]) -> bytes:
    """The start of the file, as far as the dynamic loader maps it."""
    table, entry_size, count = struct.unpack("<Q14xHH", _read(stream, 0x20, 26))
    entries = [_read(stream, table + index * entry_size, 40) for index in range(count)]
    segments = [struct.unpack("<I4xQ16xQ", entry) for entry in entries]
    end = max(offset + size for kind, offset, size in segments if kind == _PT_LOAD)
    stream.seek(0)
    return stream.read(end)


def clear_search_paths(stream: IO[bytes]) -> None:
    """Blank the folders in which the library asks for its dependencies, which conda's compilers add."""
    dynamic = section(stream, ".dynamic")
    strings = section(stream, ".dynstr")
    assert dynamic is not None and strings is not None
    strings_offset, text = strings
    for tag, start in struct.iter_unpack("<qQ", dynamic[1]):
        if tag in (_DT_RPATH, _DT_RUNPATH):
            stream.seek(strings_offset + start)
            stream.write(bytes(text.index(0, start) - start))
