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
_DAMAGE = (
    *(struct.error, zipfile.BadZipFile, zlib.error, EOFError),
    *(IndexError, OverflowError, ValueError, RuntimeError),
)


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
    _zip(buffer := io.BytesIO(), files)
    return buffer.getvalue()


def _zip(stream: IO[bytes], files: Mapping[str, bytes]) -> None:
    with zipfile.ZipFile(stream, "w") as archive:
        for name, data in files.items():
            archive.writestr(zipfile.ZipInfo(name), data, zipfile.ZIP_DEFLATED)


def append(path: Path, files: Mapping[str, bytes]) -> None:
    """Put the zip after a new .pte's program, where ExecuTorch does not look and unzip does."""
    with path.open("r+b") as stream:
        _zip(stream, {**files, CHECKSUM: _checksum(stream, end=stream.seek(0, io.SEEK_END))})


def read(path: Path) -> Artifact | None:
    """The artifact at `path`, told by its content; None for what may be a checkpoint."""
    if path.is_dir():
        return None
    if path.exists() and not path.is_file():
        raise InputError(f"{path} is a pipe or a device. Name a model's file or folder.")
    try:
        with path.open("rb") as stream:
            head = stream.read(64)
            refuse_lfs_pointer(head, path)
            if head.startswith(b"\x7fELF"):
                return _unbundle(path, "so", stream, 0)
            if head[4:8] == b"ET12":
                if not zipfile.is_zipfile(stream):
                    raise InputError(
                        f"{path} is cut short, or was not written by qtool. Copy or export it again."
                    )
                return _unzip(path, "pte", stream)
            if head.startswith(b"PK\x03\x04"):
                with zipfile.ZipFile(stream) as archive:
                    for member in archive.infolist():
                        if member.filename.endswith(".so"):  # torch stores it as it is
                            stream.seek(member.header_offset + 26)
                            start = member.header_offset + 30 + sum(struct.unpack("<HH", stream.read(4)))
                            return _unbundle(path, "pt2", stream, start)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    except _DAMAGE:
        raise damaged(path) from None
    if path.suffix.lower() in (".so", ".pt2", ".pte"):
        raise damaged(path)
    return None


def damaged(path: Path) -> InputError:
    return InputError(f"{path} is cut short or damaged. Copy or export it again.")


def _unbundle(path: Path, format: Format, stream: IO[bytes], start: int) -> Artifact:
    if (found := elf.section(stream, SECTION, start)) is None:
        raise InputError(f"{path} was not written by qtool. Make one with 'qtool export'.")
    return _unzip(path, format, io.BytesIO(found[1]))


def unzip(stream: IO[bytes], path: Path) -> dict[str, bytes]:
    """The files that `path` carries. One of them is the manifest."""
    try:
        with zipfile.ZipFile(stream) as archive:
            members = [member for member in archive.infolist() if member.filename != CHECKSUM]
            if any(each.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) for each in members):
                raise damaged(path)
            if sum(member.file_size for member in members) > input_limits.TOKENIZER_BYTES:
                raise input_limits.too_large(f"What {path} carries", input_limits.TOKENIZER_BYTES)
            files = {each.filename: archive.open(each).read(each.file_size + 1) for each in members}
    except (*_DAMAGE, OSError):
        raise damaged(path) from None
    if MANIFEST not in files:
        raise damaged(path)
    return files


def _unzip(path: Path, format: Format, stream: IO[bytes]) -> Artifact:
    files = unzip(stream, path)
    return Artifact(path, format, Manifest.decode(files.pop(MANIFEST), path), files)


def _checksum(stream: IO[bytes], skipped: int | None = None, end: int = sys.maxsize) -> bytes:
    """Of all before `end`, less the four bytes at `skipped`."""
    crc = 0
    for start, stop in [(0, end)] if skipped is None else [(0, skipped), (skipped + 4, end)]:
        stream.seek(start)
        while chunk := stream.read(min(1 << 20, stop - stream.tell())):
            crc = zlib.crc32(chunk, crc)
    return struct.pack("<I", crc)


def seal(path: Path) -> None:
    """Fill in a new .so's checksum."""
    with path.open("r+b") as stream:
        found = elf.section(stream, CHECKSUM)
        assert found is not None
        checksum = _checksum(stream, found[0])
        stream.seek(found[0])
        stream.write(checksum)


def _is_whole(artifact: Artifact, stream: IO[bytes]) -> bool:
    if artifact.format == "so":
        found = elf.section(stream, CHECKSUM)
        return found is not None and found[1] == _checksum(stream, found[0])
    with zipfile.ZipFile(stream) as archive:
        if artifact.format == "pt2":
            return archive.testzip() is None
        kept = archive.open(CHECKSUM).read(5) if CHECKSUM in archive.namelist() else None
        return kept == _checksum(stream, end=archive.infolist()[0].header_offset)


def check_whole(artifact: Artifact) -> None:
    """Damaged weights would run, and give a wrong model."""
    with artifact.path.open("rb") as stream, suppress(*_DAMAGE, OSError):
        if _is_whole(artifact, stream):
            return
        if artifact.format == "so" and elf.ends_with_section_table(stream):
            raise InputError(
                f"{artifact.path} has lost its weights, which strip removes. "
                "Copy or export it again, and do not strip it."
            )
    raise damaged(artifact.path)
