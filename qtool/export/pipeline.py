"""Export: compile a checkpoint, verify the result, and only then let it appear."""

import shutil
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from qtool.errors import UnavailableError
from qtool.export import aoti, verify
from qtool.formats import artifact, manifest
from qtool.kernels import Backend, build, native
from qtool.models.decoder import Decoder
from qtool.models.pretrained import Pretrained
from qtool.output import MANIFEST, check_space
from qtool.progress import Progress, silent
from qtool.runtime.compiled import this_platform


def check_toolchain(size: int) -> None:
    """Refuse, before any calibration, an export of about `size` bytes that could not be compiled."""
    if sys.platform != "linux":
        raise UnavailableError("A .so or .pt2 is built only on Linux. Use 'qtool quantize' here.")
    build.compiler()
    if cause := native.missing():
        raise UnavailableError(cause)
    native.path()
    temporary = tempfile.gettempdir()
    if any(character in temporary for character in " \t'\":"):
        raise UnavailableError(
            f"torch cannot compile in '{temporary}'. Set TMPDIR to a path of plain characters."
        )
    check_space(Path(temporary), 2 * size)


def export(
    model: Pretrained,
    history: Mapping[str, Any],
    path: Path,
    format: artifact.Format,
    max_seq_length: int,
    verified: bool = True,
    progress: Progress = silent,
) -> tuple[dict[str, Any], dict[str, float] | None]:
    """Write the artifact at `path`, and return its manifest (`history` and more) and what was verified."""
    steps = 3 if verified else 2
    progress("Exporting", 0, steps)
    calls = verify.probe_calls(model, max_seq_length)
    plain = verify.run_plain(model, calls) if verified else None
    decoder = Decoder(model, Backend(torch.device("cpu"), model.checkpoint.dtype), max_seq_length)
    expected = None if plain is None else verify.Expected(calls, verify.run(decoder, calls), plain)
    facts = {
        "format": format,
        "device": "cpu",
        "max_seq_length": max_seq_length,
        "vocab_size": model.config.vocab_size,
        "stop_ids": sorted(model.tokenizer.stop_ids),
        "cpu_paths": list(build.PATHS),
        "platform": this_platform(),
        "verified": verified,
    }
    record = {"format_version": manifest.FORMAT_VERSION, **history, "artifact": facts}
    payload = artifact.bundle({MANIFEST: manifest.encode(record), **model.tokenizer_files})
    progress("Exporting", 1, steps)
    with tempfile.TemporaryDirectory(prefix="qtool-") as folder:
        built = aoti.compile_decoder(decoder, format, payload, Path(folder))
        del decoder
        if format == "so":
            artifact.seal(built)
        shutil.move(built, path)
        progress("Exporting", 2, steps)
        if expected is None:
            return record, None
        distances = verify.check(path, format, expected, Path(folder))
    progress("Exporting", 3, steps)
    return record, distances
