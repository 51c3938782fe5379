"""Export: compile a checkpoint, verify the result, and only then let it appear."""

import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from qtool.export.builders import builder_for
from qtool.export.verify import artifact as verify
from qtool.export.verify import reference
from qtool.formats import artifact, manifest
from qtool.models.pretrained import Pretrained
from qtool.system.output import MANIFEST
from qtool.system.programs import check_executable, is_noexec


def export(
    model: Pretrained,
    history: Mapping[str, Any],
    path: Path,
    format: artifact.Format,
    max_seq_length: int,
    verified: bool = True,
    device: torch.device = reference.CPU,
) -> tuple[dict[str, Any], dict[str, float] | None]:
    """Write the artifact at `path`, and return its manifest (`history` and more) and what was verified."""
    verifies_in_place = not verified or _runs_at_destination(path, format)
    builder = builder_for(format, device)(model, format, max_seq_length, device, verified)
    facts = {
        "format": format,
        "device": device.type,
        "max_seq_length": max_seq_length,
        "vocab_size": model.config.vocab_size,
        "stop_ids": sorted(model.tokenizer.stop_ids),
        **model.describe(),
        **builder.facts,
        "verified": verified,
    }
    record = {"format_version": manifest.FORMAT_VERSION, **history, "artifact": facts}
    files = {MANIFEST: manifest.encode(record), **model.tokenizer_files}
    with tempfile.TemporaryDirectory(prefix="qtool-") as folder:
        built = builder.build(files, Path(folder))
        if verifies_in_place:
            built = Path(shutil.move(built, path))
        distances = None
        if builder.expected is not None:
            distances = verify.check(built, format, builder.expected, Path(folder), device)
        if not verifies_in_place:
            shutil.move(built, path)
    return record, distances


def _runs_at_destination(path: Path, format: artifact.Format) -> bool:
    """Whether the artifact can be verified at `path`. Otherwise it is verified where it is built."""
    on_noexec_disk = format == "so" and is_noexec(path.parent)
    if on_noexec_disk or format == "pt2":  # torch unpacks a .pt2 in the temporary folder.
        remedy = "The artifact is run there to verify it, so set TMPDIR to a folder on another disk."
        check_executable(Path(tempfile.gettempdir()), remedy)
    return not on_noexec_disk
