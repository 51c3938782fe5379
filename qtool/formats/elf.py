"""The little that qtool reads and changes in a little-endian ELF64 library."""

import io
import struct
from typing import IO

from qtool.system import input_limits

_PT_LOAD = 1
_DT_RPATH = 15
_DT_RUNPATH = 29

# Each structure skips the fields that qtool does not need. The comments give the ELF standard's names.
_SEGMENT_TABLE_OFFSET = 0x20
_SEGMENT_TABLE = struct.Struct("<Q14xHH")  # e_phoff, e_phentsize, e_phnum
_SECTION_TABLE_OFFSET = 0x28
_SECTION_TABLE = struct.Struct("<Q10xHHH")  # e_shoff, e_shentsize, e_shnum, e_shstrndx
_SEGMENT = struct.Struct("<I4xQ16xQ")  # p_type, p_offset, p_filesz
_SECTION = struct.Struct("<I20xQQ")  # sh_name, sh_offset, sh_size
_DYNAMIC_ENTRY = struct.Struct("<qQ")  # d_tag, d_val


def _read(stream: IO[bytes], offset: int, size: int) -> bytes:
    """A damaged header may give any offset and size, so both are held within the file."""
    end = stream.seek(0, io.SEEK_END)
    stream.seek(min(offset, end))
    return stream.read(min(size, end, input_limits.TOKENIZER_BYTES))


def _unpack(stream: IO[bytes], offset: int, structure: struct.Struct) -> tuple[int, ...]:
    return structure.unpack(_read(stream, offset, structure.size))


def section(stream: IO[bytes], wanted: str, start: int = 0) -> tuple[int, bytes] | None:
    """Return the offset and the bytes of a section, in the library that begins at `start` in the stream."""
    table, entry_size, count, names_index = _unpack(stream, start + _SECTION_TABLE_OFFSET, _SECTION_TABLE)
    sections = [_unpack(stream, start + table + index * entry_size, _SECTION) for index in range(count)]
    _, names_offset, names_size = sections[names_index]
    names = _read(stream, start + names_offset, names_size)
    for name_offset, offset, size in sections:
        if names.startswith(wanted.encode() + b"\0", name_offset):
            return offset, _read(stream, start + offset, size)
    return None


def ends_with_section_table(stream: IO[bytes]) -> bool:
    """Return whether the library is as a linker or `strip` leaves it, with nothing appended."""
    table, entry_size, count, _ = _unpack(stream, _SECTION_TABLE_OFFSET, _SECTION_TABLE)
    return table + entry_size * count == stream.seek(0, io.SEEK_END)


def loaded_bytes(stream: IO[bytes]) -> bytes:
    """Return the start of the file, as far as the dynamic loader maps it."""
    table, entry_size, count = _unpack(stream, _SEGMENT_TABLE_OFFSET, _SEGMENT_TABLE)
    segments = [_unpack(stream, table + index * entry_size, _SEGMENT) for index in range(count)]
    end = max(offset + size for kind, offset, size in segments if kind == _PT_LOAD)
    stream.seek(0)
    return stream.read(end)


def clear_search_paths(stream: IO[bytes]) -> None:
    """Blank the folders in which the library asks for its dependencies, which conda's compilers add."""
    dynamic_section = section(stream, ".dynamic")
    string_section = section(stream, ".dynstr")
    assert dynamic_section is not None and string_section is not None
    _, entries = dynamic_section
    strings_offset, strings = string_section
    for tag, start in _DYNAMIC_ENTRY.iter_unpack(entries):
        if tag in (_DT_RPATH, _DT_RUNPATH):
            length = strings.index(b"\0", start) - start
            stream.seek(strings_offset + start)
            stream.write(bytes(length))
