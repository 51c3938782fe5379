"""Makes the object file with all that an artifact's library knows of its model, beside the weights."""

import io
import zipfile
from pathlib import Path

from qtool.export.aoti import c_interface
from qtool.formats import artifact
from qtool.formats.manifest import Manifest
from qtool.kernels.cpu import build
from qtool.system.output import MANIFEST

# The two sections are loaded with the code, but a page takes memory only once it is read.
_SOURCE = """\
#include "facts.h"

asm(R"(.pushsection {zip_section},"a"
.globl artifact_zip
artifact_zip: .incbin "payload.zip"
.popsection
.pushsection {checksum_section},"a"
.balign 4
.globl artifact_checksum
artifact_checksum: .zero 4
.popsection)");

// An array cannot be empty, so this one has an entry that is not counted.
static const int32_t kStopTokens[] = {{{stop_tokens} -1}};
static const qtool::CarriedFile kFiles[] = {{{files}}};

const qtool::Facts qtool::kFacts = {{
    .vocab_size = {vocab_size},
    .capacity = {capacity},
    .has_mtp = {has_mtp:d},
    .stop_tokens = kStopTokens,
    .stop_token_count = {stop_token_count},
    .files = kFiles,
    .file_count = {file_count},
}};
"""


def compile_payload(payload: bytes, work: Path) -> Path:
    """Make an object file in `work`, and return its path. `payload` is what `artifact.bundle` made.

    The object has that zip, room for a checksum, and the definitions that csrc/facts.h declares.
    """
    stream = io.BytesIO(payload)
    with zipfile.ZipFile(stream) as archive:
        facts = Manifest.model_validate_json(archive.read(MANIFEST)).artifact
        files = [_carried_file(member, stream) for member in archive.infolist()]
    assert facts is not None
    source = _SOURCE.format(
        zip_section=artifact.SECTION,
        checksum_section=artifact.CHECKSUM,
        vocab_size=facts.vocab_size,
        capacity=facts.max_seq_length,
        has_mtp=facts.mtp,
        stop_tokens="".join(f"{token}," for token in facts.stop_ids),
        stop_token_count=len(facts.stop_ids),
        files=",".join(files),
        file_count=len(files),
    )
    (work / "payload.zip").write_bytes(payload)
    (work / "payload.cpp").write_text(source)
    flags = [*build.FLAGS, f"-I{c_interface.SOURCES}"]
    build.run_compiler(*flags, "-c", "payload.cpp", "-o", "payload.o", folder=work)
    return work / "payload.o"


def _carried_file(member: zipfile.ZipInfo, stream: io.BytesIO) -> str:
    """Return the initializer of a `CarriedFile`. A name may have any character, so each byte is escaped."""
    name = "".join(f"\\{byte:03o}" for byte in member.filename.encode())
    offset = artifact.data_offset(member, stream)
    return f'{{"{name}", {offset}, {member.compress_size}, {member.file_size}, {member.CRC}u}}'
