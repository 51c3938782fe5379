"""The table of quantizing keys. A new one is a line in KEYS."""

from typing import NamedTuple

from qtool.spec.options import (
    A8w4dq,
    Awq,
    Calibration,
    Fp8,
    Gptq,
    Grid,
    Hqq,
    Linear,
    SmoothQuant,
    Table,
    W4a8,
)
from qtool.spec.scheme import Activations

BITS = (2, 3, 4, 8)


class Key(NamedTuple):
    method: str  # a module of qtool.quantize; unless the options have a `method`
    bits: int  # fixed for a linear key; for the others, the default of `bitwidth`
    options: type[Grid]
    activations: Activations | None = None
    grid: str = "int"


KEYS = {
    **{f"linear:int{bits}": Key("rtn", bits, Linear) for bits in BITS},
    **{f"linear:int{bits}-gptq": Key("gptq", bits, Gptq) for bits in BITS},
    **{f"linear:int{bits}-awq": Key("awq", bits, Awq) for bits in BITS},
    "linear:hqq": Key("hqq", 4, Hqq),
    "linear:a8w4dq": Key("rtn", 4, A8w4dq, "int8-asym"),
    "linear:fp8": Key("rtn", 8, Fp8, "fp8", "fp"),
    "linear:int8-sq": Key("smoothquant", 8, SmoothQuant, "int8"),
    "linear:w4a8-awq": Key("awq", 4, W4a8, "fp8"),
    "embedding": Key("rtn", 8, Table),
    "head": Key("rtn", 8, Table),
}

ALIASES = {"linear:gptq": "linear:int4-gptq"}

# These name no single scheme, so an override cannot use them.
AUTO = "linear:auto"
KV_CACHE = "kv_cache"


def is_calibrated(method: str) -> bool:
    """Whether it reads calibration text, as it does if all its keys take the options for that."""
    return all(issubclass(key.options, Calibration) for key in KEYS.values() if key.method == method)
