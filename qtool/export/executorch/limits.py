"""What XNNPACK multiplies."""

from qtool.models.config import EMBEDDING
from qtool.spec import Scheme
from qtool.spec.constraints import FormatConstraints, Shape


def _obstacle(module: str, scheme: Scheme, shape: Shape) -> str | None:
    if scheme.type == "fp" or scheme.activations in ("fp8", "fp8-static"):
        return "FP8"
    if module == EMBEDDING:
        return None
    if not scheme.symmetric:
        return "zero points"
    if scheme.groupsize and scheme.bits == 8:
        return "int8 in groups"
    return "groups that are not a multiple of 32" if (scheme.groupsize or 0) % 32 else None


CONSTRAINTS = FormatConstraints(
    "A .pte", _obstacle, scales="bfloat16", kv_cache=False, least_bits=4, ties=False
)
