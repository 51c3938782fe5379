"""The little that qtool reads and changes in a little-endian ELF64 library."""

import io
import struct
from collections.abc import Collection
from typing import IO

from qtool.system import input_limits

_PT_LOAD = 1
_DT_NEEDED = 1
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


def _required_section(stream: IO[bytes], name: str) -> tuple[int, bytes]:
    found = section(stream, name)
    assert found is not None
    return found


def dynamic_names(stream: IO[bytes]) -> bytes:
    """Return the names of all the symbols and libraries that the library gives or needs, end to end."""
    _, strings = _required_section(stream, ".dynstr")
    return strings


def _dynamic_strings(stream: IO[bytes], tags: Collection[int]) -> list[tuple[int, bytes]]:
    """Return the offset and the text of the string of each dynamic entry that has one of these tags."""
    _, entries = _required_section(stream, ".dynamic")
    strings_offset, strings = _required_section(stream, ".dynstr")
    starts = [start for tag, start in _DYNAMIC_ENTRY.iter_unpack(entries) if tag in tags]
    return [(strings_offset + start, strings[start : strings.index(b"\0", start)]) for start in starts]


def needed_libraries(stream: IO[bytes]) -> list[str]:
    return [name.decode() for _, name in _dynamic_strings(stream, [_DT_NEEDED])]


def drop_needed_libraries(stream: IO[bytes], prefixes: tuple[bytes, ...]) -> None:
    """Stop the library asking for those whose names start so. It must use no symbol of theirs."""
    offset, entries = _required_section(stream, ".dynamic")
    strings = dynamic_names(stream)
    kept = b"".join(
        _DYNAMIC_ENTRY.pack(tag, value)
        for tag, value in _DYNAMIC_ENTRY.iter_unpack(entries)
        if tag != _DT_NEEDED or not strings.startswith(prefixes, value)
    )
    stream.seek(offset)
    stream.write(kept.ljust(len(entries), b"\0"))  # An entry of zeros ends the list.


def clear_search_paths(stream: IO[bytes]) -> None:
    """Blank the folders in which the library asks for its dependencies, which conda's compilers add."""
    for offset, folders in _dynamic_strings(stream, [_DT_RPATH, _DT_RUNPATH]):
        stream.seek(offset)
        stream.write(bytes(len(folders)))
