"""Export: compile a checkpoint, verify the result, and only then let it appear."""

import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from qtool.export import baseline, verify
from qtool.export.builders import builder_for
from qtool.formats import artifact, manifest
from qtool.models.pretrained import Pretrained
from qtool.output import MANIFEST


def export(
    model: Pretrained,
    history: Mapping[str, Any],
    path: Path,
    format: artifact.Format,
    max_seq_length: int,
    verified: bool = True,
    device: torch.device = baseline.CPU,
) -> tuple[dict[str, Any], dict[str, float] | None]:
    """Write the artifact at `path`, and return its manifest (`history` and more) and what was verified."""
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
        shutil.move(builder.build(files, Path(folder)), path)
        if builder.expected is None:
            return record, None
        return record, verify.check(path, format, builder.expected, Path(folder), device)
