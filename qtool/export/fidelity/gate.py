"""Refusing a model that is too far from its original, or that overflows its dtype."""

import json
import logging
import statistics
from collections.abc import Iterator
from typing import Any

import torch

from qtool.errors import CheckError, InputError, option
from qtool.export.fidelity.measure import Measurement
from qtool.formats.manifest import DEFAULT_MAX_KL, Manifest, Verification, describe_kl
from qtool.models.pretrained import Pretrained
from qtool.quantize.plan import plan_outline
from qtool.spec import parse_spec
from qtool.spec.constraints import ANY, FormatConstraints, in_block
from qtool.spec.grids import INTEGER

log = logging.getLogger(__name__)

_FLOAT_BITS = 16


def check_range(measured: Measurement, dtype: torch.dtype, constraints: FormatConstraints = ANY) -> None:
    """Refuse activations that a runtime could not hold in its dtype, and logits that are not finite."""
    largest = torch.finfo(torch.float16).max
    if measured.peak > largest and (dtype == torch.float16 or constraints.float16):
        remedy = f"Use {option('dtype', 'bf16')} (bfloat16), which has the same size and float32's range."
        if constraints.float16:
            remedy = (
                f"{constraints.name} runs this format only in float16, "
                f"so use {option('format', 'compressed-tensors')} with {option('dtype', 'bf16')}."
            )
        raise CheckError(
            f"This model's activations reach {measured.peak:.3g} at {measured.peak_module}, and "
            f"float16 ends at {largest:,.0f}, so a runtime would give infinite logits. {remedy}"
        )
    if not measured.finite:
        raise CheckError(
            "The model's logits are not finite, even in float32, so its weights are damaged. "
            "Download it again, or use an earlier save."
        )


def check_kl(
    verification: Verification,
    *,
    max_kl: float | None,
    reference: str,
    model: Pretrained,
    format: str,
    constraints: FormatConstraints,
) -> None:
    """Refuse a KL over `max_kl`. `reference` says what it was measured from.

    The advice names a spec that a format with these constraints can hold.
    """
    rounding_kl = verification.rounding_kl or 0.0
    # Where the original is not at hand, the output's own rounding must still keep within the limit.
    kl = rounding_kl if verification.kl is None else verification.kl
    finding = f"The model's KL from {reference} is {kl:.3g} ({describe_kl(kl)})"
    if max_kl is None and kl > DEFAULT_MAX_KL:
        log.warning("%s.", finding)
    if max_kl is None or kl <= max_kl:
        return
    sentences = [f"{finding}, over {option('max_kl')} {max_kl:g}."]
    from_rounding = rounding_kl > kl / 2
    if from_rounding:
        sentences.append(f"Rounding its activations or its cache adds {rounding_kl:.3g} by itself.")
    # A .pte rounds its activations whatever the spec says, so no other spec avoids that.
    sentences.append(_advice(model, constraints, from_rounding and format != "pte"))
    sentences.append(f"To accept it as it is, pass {option('max_kl', None)}.")
    raise CheckError(" ".join(sentences), {"verification": verification.data()})


def _advice(model: Pretrained, constraints: FormatConstraints, from_rounding: bool) -> str:
    """Return a sentence that offers the smallest closer spec that is within the constraints."""
    for spec in _closer_specs(model, from_rounding):
        try:
            plan_outline(parse_spec(spec), model.outline, constraints)
        except InputError:
            continue
        return f"Quantizing the float model with {option('quant', json.dumps(spec))} would lose less."
    if model.checkpoint.quantized:
        return f"No closer spec fits here: choose another {option('format')}, or leave out {option('quant')}."
    return f"Leave out {option('dtype')}, or use {option('dtype', 'float32')}."


def _closer_specs(model: Pretrained, from_rounding: bool) -> Iterator[dict[str, Any]]:
    """Yield the specs that should lose less than the model's own, from the smallest to the largest."""
    schemes = model.schemes.values()
    least_bits = min((scheme.bits for scheme in schemes), default=_FLOAT_BITS)
    usual_bits = _usual_bits(model)
    layers = (model.checkpoint.manifest or Manifest()).layers.values()
    calibrated = any(layer.output_error is not None for layer in layers)
    int4_could_be_better = least_bits < 4 or from_rounding or not calibrated
    if usual_bits < 4 or (usual_bits == 4 and int4_could_be_better):
        yield {"linear:int4-gptq": {"groupsize": 32}}
        yield {"linear:int4-gptq": {}}
        yield {"linear:int4-awq": {}}
    if least_bits < 8 or from_rounding or any(scheme.type != INTEGER for scheme in schemes):
        yield {"linear:int8": {}}
    if least_bits < 8 and not from_rounding:
        yield {"linear:fp8": {}}


def _usual_bits(model: Pretrained) -> int:
    """Return the median of the bits of the blocks' linears."""
    schemes = model.schemes
    linears = filter(in_block, model.outline.matrix_shapes)
    return statistics.median_low(schemes[name].bits if name in schemes else _FLOAT_BITS for name in linears)
