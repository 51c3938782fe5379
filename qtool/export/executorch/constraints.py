"""Which schemes a .pte can hold, which is decided by what XNNPACK can multiply."""

from qtool.models.config import EMBEDDING
from qtool.spec.constraints import FormatConstraints, Shape
from qtool.spec.grids import INTEGER
from qtool.spec.scheme import FP8_ACTIVATIONS, Scheme


def _obstacle(module: str, scheme: Scheme, shape: Shape) -> str | None:
    if scheme.activations in FP8_ACTIVATIONS:
        return "FP8"
    if module == EMBEDDING:  # Its rows are only looked up.
        return None
    if not scheme.symmetric:
        return "zero points"
    if scheme.groupsize and scheme.bits > 4:
        return f"int{scheme.bits} in groups"
    if scheme.groupsize and scheme.groupsize % 32:
        return "groups that are not a multiple of 32"
    return None


CONSTRAINTS = FormatConstraints(
    "A .pte",
    _obstacle,
    grids=(INTEGER,),
    scale_dtype_name="bfloat16",
    fp8_cache=False,
    least_bits=4,
    ties=False,
    signed_scales=False,  # It can hold them (see signs.py), but they cost more space than they are worth.
)
