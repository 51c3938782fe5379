"""What a `.so` or `.pt2` carries beside its code: a zip of its manifest and tokenizer files.

The zip is the ELF section `.qtool` of the library, so it is read without loading any code.
"""

import io
import struct
import zipfile
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, Literal

from qtool.errors import InputError
from qtool.formats import manifest
from qtool.output import MANIFEST
from qtool.text import refuse_lfs_pointer

SECTION = ".qtool"
Format = Literal["so", "pt2"]


@dataclass(frozen=True)
class Artifact:
    path: Path
    format: Format
    manifest: dict[str, Any]
    files: dict[str, bytes]


def bundle(files: Mapping[str, bytes]) -> bytes:
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, data in files.items():
            archive.writestr(zipfile.ZipInfo(name), data, zipfile.ZIP_DEFLATED)
    return buffer.getvalue()


def read(path: Path) -> Artifact | None:
    """The artifact at `path`, told by its content; None for what may be a checkpoint."""
    if path.is_dir():
        return None
    try:
        with path.open("rb") as stream:
            head = stream.read(64)
            refuse_lfs_pointer(head, path)
            if head.startswith(b"\x7fELF"):
                return _unbundle(path, "so", _section(stream))
            if head.startswith(b"PK\x03\x04"):
                with zipfile.ZipFile(stream) as archive:
                    for name in archive.namelist():
                        if name.endswith(".so"):
                            return _unbundle(path, "pt2", _section(io.BytesIO(archive.read(name))))
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    except (struct.error, zipfile.BadZipFile, zlib.error, IndexError, OverflowError, ValueError):
        raise damaged(path) from None
    if path.suffix in (".so", ".pt2"):
        raise damaged(path)
    return None


def damaged(path: Path) -> InputError:
    return InputError(f"{path} is cut short or damaged. Copy or export it again.")


def _unbundle(path: Path, format: Format, data: bytes | None) -> Artifact:
    if data is None:
        raise InputError(f"{path} was not written by qtool. Make one with 'qtool export'.")
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        files = {name: archive.read(name) for name in archive.namelist()}
    if MANIFEST not in files:
        raise damaged(path)
    return Artifact(path, format, manifest.decode(files.pop(MANIFEST), path), files)


def _section(stream: IO[bytes]) -> bytes | None:
    """SECTION of a little-endian ELF64 file."""
    end = stream.seek(0, io.SEEK_END)

    def at(offset: int, size: int) -> bytes:
        stream.seek(offset)
        return stream.read(min(size, end))

    table, entry, count, names_index = struct.unpack("<Q10xHHH", at(0x28, 24))
    sections = [struct.unpack("<I20xQQ", at(table + index * entry, 40)) for index in range(count)]
    names = at(*sections[names_index][1:])
    for name, offset, size in sections:
        if names.startswith(SECTION.encode() + b"\0", name):
            return at(offset, size)
    return None
