"""Measuring a model against its original, and refusing one that is too far from it."""

import logging

import torch

from qtool.api.lazy_model import LazyModel
from qtool.api.model_request import ModelRequest
from qtool.export.fidelity import gate, record
from qtool.export.fidelity.measure import Measurement, measure
from qtool.export.fidelity.rounding import rounding_for
from qtool.formats.manifest import Manifest, Verification
from qtool.models.placement import choose_device
from qtool.models.pretrained import Pretrained
from qtool.spec.constraints import FormatConstraints

log = logging.getLogger(__name__)


def verify(
    quantized: Pretrained, model: LazyModel, *, format: str, constraints: FormatConstraints
) -> Verification:
    """Measure the checkpoint that was made from `model`, and apply the gates.

    Activations are rounded where its schemes or `format` say so, but not as qtool's own kernels round them.
    """
    request = model.request
    has_float_source = request.quantizes or is_original(model.pretrained)
    measured = measure(
        quantized,
        model.pretrained if has_float_source else None,
        rounding=rounding_for(format, quantized),
        device=_measuring_device(request),
        progress=request.progress,
    )
    gate.check_range(measured, quantized.checkpoint.dtype, constraints)
    verification = _with_earlier_loss(measured, model)
    gate.check_kl(
        verification,
        max_kl=request.options["max_kl"],
        reference=_kl_reference(model.pretrained),
        model=quantized,
        format=format,
        constraints=constraints,
    )
    return verification


def check_activations(model: Pretrained, request: ModelRequest) -> None:
    """Refuse a model whose activations overflow its dtype."""
    measured = measure(
        model, None, rounding=None, device=_measuring_device(request), progress=request.progress
    )
    gate.check_range(measured, model.checkpoint.dtype)


def known_kl(model: Pretrained) -> float | None:
    """Return the KL that a model's manifest records, unless an adapter has changed the model since."""
    manifest = model.checkpoint.manifest
    return manifest.kl if manifest and not model.checkpoint.adapter else None


def is_original(model: Pretrained) -> bool:
    """Tell whether the weights were never quantized. A quantized model may have been exported as floats."""
    checkpoint = model.checkpoint
    if checkpoint.adapter and checkpoint.format not in ("hf", "meta"):
        return False  # An adapter turns the quantized weights that it changes into floats.
    if checkpoint.quantized or checkpoint.dequantization:
        return False
    manifest = checkpoint.manifest or Manifest()
    return not (manifest.layers or manifest.quantized_before)


def _kl_reference(source: Pretrained) -> str:
    """Return what the KL is measured from, for a sentence."""
    if first_rounding := source.checkpoint.source_quantization:
        return Manifest(source_quantization=first_rounding).kl_reference
    if is_original(source) or known_kl(source) is not None:
        return (source.checkpoint.manifest or Manifest()).kl_reference
    return "its quantized source"


def _measuring_device(request: ModelRequest) -> torch.device:
    """Return the device that measures. The measurement needs FP8 casts, which some accelerators lack."""
    device = choose_device(request.device)
    return device if device.type == "cuda" else torch.device("cpu")


def _with_earlier_loss(measured: Measurement, model: LazyModel) -> Verification:
    """Return what to record, counting what the source had lost before this run."""
    input_model = model.pretrained
    if is_original(input_model):
        return record.of_measurement(measured)
    earlier = (input_model.checkpoint.manifest or Manifest()).verification
    if earlier is None or known_kl(input_model) is None:
        if model.request.quantizes:
            log.warning("%s was quantized before. The KL counts only what this run loses.", model.name)
        return record.of_measurement(measured)
    if model.request.quantizes:
        return record.of_second_quantization(measured, earlier)
    return record.of_conversion(measured, earlier)
