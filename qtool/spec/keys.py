"""The table of a spec's quantizing keys, such as "linear:int4-gptq". A new key is a line in `KEYS`."""

from typing import NamedTuple

from qtool.spec.grids import (
    AFFINE,
    FLOAT8,
    FP8_BLOCK,
    INTEGER,
    IQ4_NL,
    IQ4_XS,
    MXFP4,
    NVFP4,
    Q2_K,
    Q3_K,
    Q4_K,
    Q5_K,
    Q6_K,
)
from qtool.spec.options import (
    A8w4dq,
    Awq,
    CalibrationOptions,
    Fp8,
    Fp8Block,
    Gptq,
    Hqq,
    LinearOptions,
    Mxfp4,
    Nvfp4,
    OnGrid,
    SmoothQuant,
    Table,
    W4a8,
    WeightOptions,
)
from qtool.spec.scheme import Activations

INTEGER_BITS = (2, 3, 4, 5, 6, 8)
BITS = (2, 3, 4, 8)
"""The widths of integer codes that servers' formats have."""

_GGUF_GRIDS = {Q2_K: 2, Q3_K: 3, Q4_K: 4, Q5_K: 5, Q6_K: 6, IQ4_NL: 4, IQ4_XS: 4}


class Key(NamedTuple):
    method: str
    """A name in `qtool.quantize.methods.table`. An option `method` overrides it."""
    bits: int
    """This is fixed for a linear key. For the embedding and the head, it is the default of `bitwidth`."""
    options: type[WeightOptions]
    activations: Activations | None = None
    grid: str = INTEGER


KEYS = {
    **{f"linear:int{bits}": Key("rtn", bits, LinearOptions) for bits in INTEGER_BITS},
    **{f"linear:int{bits}-gptq": Key("gptq", bits, Gptq) for bits in INTEGER_BITS},
    **{f"linear:int{bits}-awq": Key("awq", bits, Awq) for bits in INTEGER_BITS},
    **{f"linear:affine{bits}": Key("gptq", bits, OnGrid, grid=AFFINE) for bits in INTEGER_BITS},
    **{f"linear:{grid}": Key("gptq", bits, OnGrid, grid=grid) for grid, bits in _GGUF_GRIDS.items()},
    "linear:nvfp4": Key("gptq", 4, Nvfp4, activations="nvfp4", grid=NVFP4),
    "linear:mxfp4": Key("gptq", 4, Mxfp4, activations="mxfp4", grid=MXFP4),
    "linear:fp8-block": Key("rtn", 8, Fp8Block, activations="fp8-group", grid=FP8_BLOCK),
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
