"""What an artifact carries beside its code: a zip of its manifest and tokenizer files.

The zip is the ELF section `.qtool` of a library, or the end of a `.pte`, so it is read without loading any
code. A `.so` also has a CRC-32 of all its other bytes in the section `.qtool_crc`, and a `.pte` one of its
program in the zip's member of that name. A `.pt2` has its own zip's.
"""

import io
import struct
import sys
import zipfile
import zlib
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Literal

from qtool.errors import InputError
from qtool.formats import elf
from qtool.formats.manifest import ArtifactRecord, Manifest
from qtool.system import input_limits
from qtool.system.output import MANIFEST
from qtool.system.text import refuse_lfs_pointer

SECTION = ".qtool"
CHECKSUM = ".qtool_crc"
Format = Literal["so", "pt2", "pte"]

# Parsing a damaged file raises one of these.
_DAMAGE = (
    struct.error,
    zipfile.BadZipFile,
    zlib.error,
    EOFError,
    IndexError,
    OverflowError,
    ValueError,
    RuntimeError,
)
_ELF_MAGIC = b"\x7fELF"
_ZIP_MAGIC = b"PK\x03\x04"
_PTE_MAGIC = b"ET12"  # It follows the four bytes of the FlatBuffer's root offset.
_HEAD_BYTES = 64
_CRC_BYTES = 4
_READ_BYTES = 1 << 20
# A zip member's local header ends with the lengths of its name and of its extra field, which follow it.
_ZIP_LOCAL_HEADER = struct.Struct("<26xHH")


@dataclass(frozen=True)
class Artifact:
    path: Path
    format: Format
    manifest: Manifest
    files: dict[str, bytes]

    @property
    def facts(self) -> ArtifactRecord:
        """What the manifest says of the compiled code."""
        if self.manifest.artifact is None:
            raise damaged(self.path)
        return self.manifest.artifact

    @property
    def device(self) -> Literal["cpu", "cuda"]:
        return "cuda" if self.facts.device == "cuda" else "cpu"


def bundle(files: Mapping[str, bytes]) -> bytes:
    """Return the zip of these files."""
    buffer = io.BytesIO()
    _zip(buffer, files)
    return buffer.getvalue()


def _zip(stream: IO[bytes], files: Mapping[str, bytes]) -> None:
    with zipfile.ZipFile(stream, "w") as archive:
        for name, data in files.items():
            archive.writestr(zipfile.ZipInfo(name), data, zipfile.ZIP_DEFLATED)


def append(path: Path, files: Mapping[str, bytes]) -> None:
    """Put the zip after a new .pte's program, where ExecuTorch does not look and unzip does."""
    with path.open("r+b") as stream:
        program_end = stream.seek(0, io.SEEK_END)
        checksum = _checksum(stream, end=program_end)
        _zip(stream, {**files, CHECKSUM: checksum})


def read(path: Path) -> Artifact | None:
    """Return the artifact at `path`, which is told by its content, or None for what may be a checkpoint."""
    if path.is_dir():
        return None
    if path.exists() and not path.is_file():
        raise InputError(f"{path} is a pipe or a device. Name a model's file or folder.")
    try:
        with path.open("rb") as stream:
            found = _recognize(path, stream)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    except _DAMAGE:
        raise damaged(path) from None
    if found is None and path.suffix.lower() in (".so", ".pt2", ".pte"):
        raise damaged(path)
    return found


def _recognize(path: Path, stream: IO[bytes]) -> Artifact | None:
    head = stream.read(_HEAD_BYTES)
    refuse_lfs_pointer(head, path)
    if head.startswith(_ELF_MAGIC):
        return _from_library(path, "so", stream, start=0)
    if head[4:8] == _PTE_MAGIC:
        if not zipfile.is_zipfile(stream):
            raise InputError(f"{path} is cut short, or was not written by qtool. Copy or export it again.")
        return _from_zip(path, "pte", stream)
    if head.startswith(_ZIP_MAGIC):
        start = _library_offset(stream)
        if start is not None:
            return _from_library(path, "pt2", stream, start=start)
    return None


def _library_offset(stream: IO[bytes]) -> int | None:
    """Return where the library starts in a `.pt2`. torch stores it uncompressed, so it is read in place."""
    with zipfile.ZipFile(stream) as archive:
        for member in archive.infolist():
            if member.filename.endswith(".so"):
                return data_offset(member, stream)
    return None


def data_offset(member: zipfile.ZipInfo, stream: IO[bytes]) -> int:
    """Return where a member's data starts in the stream of its zip."""
    stream.seek(member.header_offset)
    name_length, extra_length = _ZIP_LOCAL_HEADER.unpack(stream.read(_ZIP_LOCAL_HEADER.size))
    return stream.tell() + name_length + extra_length


def damaged(path: Path) -> InputError:
    return InputError(f"{path} is cut short or damaged. Copy or export it again.")


def _from_library(path: Path, format: Format, stream: IO[bytes], *, start: int) -> Artifact:
    found = elf.section(stream, SECTION, start)
    if found is None:
        raise InputError(f"{path} was not written by qtool. Make one with 'qtool export'.")
    _, contents = found
    return _from_zip(path, format, io.BytesIO(contents))


def unzip(stream: IO[bytes], path: Path) -> dict[str, bytes]:
    """Return the files that `path` carries. One of them is the manifest."""
    try:
        with zipfile.ZipFile(stream) as archive:
            members = [member for member in archive.infolist() if member.filename != CHECKSUM]
            if any(each.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) for each in members):
                raise damaged(path)
            if sum(member.file_size for member in members) > input_limits.TOKENIZER_BYTES:
                raise input_limits.too_large(f"What {path} carries", input_limits.TOKENIZER_BYTES)
            # Asking for one byte more reaches the member's end, where zipfile checks its CRC.
            files = {each.filename: archive.open(each).read(each.file_size + 1) for each in members}
    except (*_DAMAGE, OSError):
        raise damaged(path) from None
    if MANIFEST not in files:
        raise damaged(path)
    return files


def _from_zip(path: Path, format: Format, stream: IO[bytes]) -> Artifact:
    files = unzip(stream, path)
    return Artifact(path, format, Manifest.decode(files.pop(MANIFEST), path), files)


def _checksum(stream: IO[bytes], skipped: int | None = None, end: int = sys.maxsize) -> bytes:
    """Return the CRC-32 of all that lies before `end`, but for the checksum that is stored at `skipped`."""
    spans = [(0, end)] if skipped is None else [(0, skipped), (skipped + _CRC_BYTES, end)]
    crc = 0
    for start, stop in spans:
        stream.seek(start)
        while chunk := stream.read(min(_READ_BYTES, stop - stream.tell())):
            crc = zlib.crc32(chunk, crc)
    return struct.pack("<I", crc)


def seal(path: Path) -> None:
    """Fill in a new .so's checksum."""
    with path.open("r+b") as stream:
        found = elf.section(stream, CHECKSUM)
        assert found is not None
        offset, _ = found
        checksum = _checksum(stream, skipped=offset)
        stream.seek(offset)
        stream.write(checksum)


def _is_whole(artifact: Artifact, stream: IO[bytes]) -> bool:
    if artifact.format == "so":
        found = elf.section(stream, CHECKSUM)
        if found is None:
            return False
        offset, stored = found
        return stored == _checksum(stream, skipped=offset)
    with zipfile.ZipFile(stream) as archive:
        if artifact.format == "pt2":
            return archive.testzip() is None
        if CHECKSUM not in archive.namelist():
            return False
        stored = archive.open(CHECKSUM).read(_CRC_BYTES + 1)
        program_end = archive.infolist()[0].header_offset
        return stored == _checksum(stream, end=program_end)


def check_whole(artifact: Artifact) -> None:
    """Refuse a damaged artifact, whose weights would otherwise run and give a wrong model."""
    with artifact.path.open("rb") as stream, suppress(*_DAMAGE, OSError):
        if _is_whole(artifact, stream):
            return
        if artifact.format == "so" and elf.ends_with_section_table(stream):
            raise InputError(
                f"{artifact.path} has lost its weights, which strip removes. "
                "Copy or export it again, and do not strip it."
            )
    raise damaged(artifact.path)
