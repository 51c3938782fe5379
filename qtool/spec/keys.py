"""The table of a spec's quantizing keys, such as "linear:int4-gptq". A new key is a line in `KEYS`."""

from typing import NamedTuple

from qtool.spec.grids import FLOAT8, INTEGER
from qtool.spec.options import (
    A8w4dq,
    Awq,
    CalibrationOptions,
    Fp8,
    Gptq,
    Hqq,
    LinearOptions,
    SmoothQuant,
    Table,
    W4a8,
    WeightOptions,
)
from qtool.spec.scheme import Activations

BITS = (2, 3, 4, 8)


class Key(NamedTuple):
    method: str
    """A name in `qtool.quantize.methods.table`. An option `method` overrides it."""
    bits: int
    """This is fixed for a linear key. For the embedding and the head, it is the default of `bitwidth`."""
    options: type[WeightOptions]
    activations: Activations | None = None
    grid: str = INTEGER


KEYS = {
    **{f"linear:int{bits}": Key("rtn", bits, LinearOptions) for bits in BITS},
    **{f"linear:int{bits}-gptq": Key("gptq", bits, Gptq) for bits in BITS},
    **{f"linear:int{bits}-awq": Key("awq", bits, Awq) for bits in BITS},
    "linear:hqq": Key("hqq", 4, Hqq),
    "linear:a8w4dq": Key("rtn", 4, A8w4dq, activations="int8-asym"),
    "linear:fp8": Key("rtn", 8, Fp8, activations="fp8", grid=FLOAT8),
    "linear:int8-sq": Key("smoothquant", 8, SmoothQuant, activations="int8"),
    "linear:w4a8-awq": Key("awq", 4, W4a8, activations="fp8"),
    "embedding": Key("rtn", 8, Table),
    "head": Key("rtn", 8, Table),
}

ALIASES = {"linear:gptq": "linear:int4-gptq"}

# These keys name no single scheme, so an override cannot use them.
AUTO = "linear:auto"
KV_CACHE = "kv_cache"


def is_calibrated(method: str) -> bool:
    """Return whether a method reads calibration text, as it does if all its keys take the options for it."""
    return all(issubclass(key.options, CalibrationOptions) for key in KEYS.values() if key.method == method)
