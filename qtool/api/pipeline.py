"""The steps that every command with a spec shares: quantize, measure against the original, and gate."""

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import torch

from qtool.export.fidelity import gate, record
from qtool.export.fidelity.measure import Measurement, measure
from qtool.export.fidelity.rounding import rounding_for
from qtool.formats.manifest import Manifest, Verification
from qtool.models.placement import choose_device
from qtool.models.pretrained import Pretrained
from qtool.quantize.calibration.selection import public_source
from qtool.quantize.job import Job, origin
from qtool.spec.constraints import FormatConstraints

if TYPE_CHECKING:
    from qtool.api.model_request import ModelRequest

log = logging.getLogger(__name__)

# These describe the folder or file that a manifest came from, and not the model in it.
_CONTAINER_FIELDS = ("files", "checksums", "tensor_parallel")


@dataclass(frozen=True)
class Checked:
    """A model that has passed the gate. `history` is the manifest that its output starts from."""

    model: Pretrained
    history: Manifest


def quantize_and_check(
    request: "ModelRequest",
    job: Job | None,
    *,
    folder: Path,
    format: str,
    limits: FormatConstraints,
    state: Path | None = None,
    force: bool = False,
) -> Checked:
    """Run the job into `folder`, if there is a job, and measure the result as `format` will run it.

    `state` is the folder from which an interrupted job goes on. `force` gives up what other jobs left there.
    """
    source = request.pretrained
    model = source
    history = source.checkpoint.manifest or Manifest()
    if job:
        folder.mkdir(exist_ok=True)
        history = job.write(folder, request.progress, state, force=force)
        model = Pretrained(folder, source.checkpoint.dtype)

    now = origin(source, request.source)
    history = now.updated(**history.data()).updated(dtype=now.dtype).without(*_CONTAINER_FIELDS)
    if now.adapter:
        history = history.updated(adapter=now.adapter)
    if calibration := history.calibration:  # A stored manifest may name its maker's calibration files.
        history = history.updated(calibration=calibration.updated(source=public_source(calibration.source)))
    if not is_original(source) and not history.layers:
        # Floats that another tool's codes gave are no original either.
        history = history.updated(quantized_before=True)
    if request.verify:
        history = history.updated(verification=_verify(request, model, format, limits))
    else:
        history = history.without("verification")
    return Checked(model, history)


def known_kl(model: Pretrained) -> float | None:
    """Return the KL that a model's manifest records, unless an adapter has changed the model since."""
    manifest = model.checkpoint.manifest
    return manifest.kl if manifest and not model.checkpoint.adapter else None


def is_original(model: Pretrained) -> bool:
    """Tell whether the weights were never quantized. A quantized model may have been exported as floats."""
    checkpoint = model.checkpoint
    if checkpoint.adapter and checkpoint.format not in ("hf", "meta"):
        return False  # An adapter turns the quantized weights that it changes into floats.
    manifest = checkpoint.manifest or Manifest()
    return not (checkpoint.quantized or manifest.layers or manifest.quantized_before)


def measuring_device(request: "ModelRequest") -> torch.device:
    """Return the device that measures. The measurement needs FP8 casts, which some accelerators lack."""
    device = choose_device(request.device)
    return device if device.type == "cuda" else torch.device("cpu")


def check_dtype(request: "ModelRequest", model: Pretrained) -> None:
    """Refuse a model whose activations overflow its dtype."""
    device = measuring_device(request)
    measured = measure(model, None, rounding=None, device=device, progress=request.progress)
    gate.check_range(measured, model.checkpoint.dtype)


def _verify(
    request: "ModelRequest", model: Pretrained, format: str, limits: FormatConstraints
) -> Verification:
    source = request.pretrained
    comparable = request.quantizes or is_original(source)
    measured = measure(
        model,
        source if comparable else None,
        rounding=rounding_for(format, model),
        device=measuring_device(request),
        progress=request.progress,
    )
    gate.check_range(measured, model.checkpoint.dtype, limits)
    verification = _verification(request, measured)
    gate.check_kl(verification, max_kl=request.max_kl, model=model, format=format, limits=limits)
    return verification


def _verification(request: "ModelRequest", measured: Measurement) -> Verification:
    """Return what to record, counting what the source had lost before this run."""
    source = request.pretrained
    manifest = source.checkpoint.manifest
    if is_original(source):
        return record.of_measurement(measured)
    if manifest is None or manifest.verification is None or known_kl(source) is None:
        if request.quantizes:
            log.warning("%s was quantized before. The KL counts only what this run loses.", request.name)
        return record.of_measurement(measured)
    if request.quantizes:
        return record.of_second_quantization(measured, manifest.verification)
    return record.of_conversion(measured, manifest.verification)
