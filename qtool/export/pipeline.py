"""Export: compile a checkpoint, verify the result, and only then let it appear."""

import gc
import shutil
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from qtool.errors import UnavailableError
from qtool.export import aoti, cuda, verify
from qtool.export.plan import make_plan
from qtool.formats import artifact, manifest
from qtool.kernels import build, native, reference
from qtool.kernels.gpu import nvcc
from qtool.models.decoder import Decoder, backend_for
from qtool.models.pretrained import Pretrained
from qtool.output import MANIFEST, check_space
from qtool.progress import Progress, silent
from qtool.runtime.compiled import this_platform


def check_toolchain(size: int, device: torch.device = verify.CPU) -> None:
    """Refuse, before any calibration, an export of about `size` bytes that could not be compiled."""
    if sys.platform != "linux":
        raise UnavailableError("A .so or .pt2 is built only on Linux. Use 'qtool quantize' here.")
    build.compiler()
    if device.type != "cpu":
        cuda.check_toolchain(device)
    elif cause := native.missing():
        raise UnavailableError(cause)
    else:
        native.path()
    temporary = tempfile.gettempdir()
    if any(character in temporary for character in " \t'\":"):
        raise UnavailableError(
            f"torch cannot compile in '{temporary}'. Set TMPDIR to a path of plain characters."
        )
    check_space(Path(temporary), 2 * size)


def _decoder(model: Pretrained, capacity: int, device: torch.device) -> Decoder:
    backend = backend_for(model, device, self_contained=True)
    decoder = Decoder(model, backend, capacity, one_op=True)
    if backend.ops is reference or (device.type != "cpu" and reference.NAME in backend.used):
        raise UnavailableError(f"An artifact holds only qtool's own kernels. {backend.fallbacks[-1]}")
    return decoder


def _release(device: torch.device) -> None:
    if device.type == "cuda":
        gc.collect()
        torch.cuda.empty_cache()


def export(
    model: Pretrained,
    history: Mapping[str, Any],
    path: Path,
    format: artifact.Format,
    max_seq_length: int,
    verified: bool = True,
    progress: Progress = silent,
    device: torch.device = verify.CPU,
) -> tuple[dict[str, Any], dict[str, float] | None]:
    """Write the artifact at `path`, and return its manifest (`history` and more) and what was verified."""
    steps = 3 if verified else 2
    progress("Exporting", 0, steps)
    calls = verify.probe_calls(model, max_seq_length, on_gpu := device.type != "cpu")
    plain = verify.run_plain(model, calls, device) if verified else None
    decoder = _decoder(model, max_seq_length, device)
    expected = None if plain is None else verify.Expected(calls, verify.run(decoder, calls), plain, on_gpu)
    target: dict[str, Any] = {} if on_gpu else {"cpu_paths": build.built_paths()}
    if on_gpu:
        capability = nvcc.capability(device)
        plan = make_plan(decoder, lambda launch: launch.compile(capability))
        target = {
            "cuda_arch": f"sm_{capability}",
            "kernels": plan.kernels,
            "fallbacks": decoder.backend.fallbacks,
        }
    facts = {
        "format": format,
        "device": device.type,
        "max_seq_length": max_seq_length,
        "vocab_size": model.config.vocab_size,
        "stop_ids": sorted(model.tokenizer.stop_ids),
        **target,
        "platform": this_platform(),
        "verified": verified,
    }
    record = {"format_version": manifest.FORMAT_VERSION, **history, "artifact": facts}
    payload = artifact.bundle({MANIFEST: manifest.encode(record), **model.tokenizer_files})
    progress("Exporting", 1, steps)
    with tempfile.TemporaryDirectory(prefix="qtool-") as folder:
        if on_gpu:
            del decoder  # the GPU holds one copy of the weights at a time
            _release(device)
            built = cuda.compile_plan(plan, model.config.vocab_size, device, format, payload, Path(folder))
            del plan
        else:
            built = aoti.compile_decoder(decoder, format, payload, Path(folder))
            del decoder
        _release(device)
        if format == "so":
            artifact.seal(built)
        shutil.move(built, path)
        progress("Exporting", 2, steps)
        if expected is None:
            return record, None
        distances = verify.check(path, format, expected, Path(folder), device)
    progress("Exporting", 3, steps)
    return record, distances
