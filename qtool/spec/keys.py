"""The table of quantizing keys. A new one is a line in KEYS, and leaves NOT_BUILT."""

from typing import Literal, NamedTuple

from qtool.spec.options import Gptq, Grid, Linear

Method = Literal["rtn", "gptq"]


class Key(NamedTuple):
    method: Method
    bits: int  # fixed for a linear key; for the others, the default of `bitwidth`
    options: type[Grid]


KEYS = {
    "linear:int4": Key("rtn", 4, Linear),
    "linear:int8": Key("rtn", 8, Linear),
    "linear:int4-gptq": Key("gptq", 4, Gptq),
    "linear:int8-gptq": Key("gptq", 8, Gptq),
    "embedding": Key("rtn", 8, Grid),
    "head": Key("rtn", 8, Grid),
}

ALIASES = {"linear:gptq": "linear:int4-gptq"}

# Reserved names, each with the nearest key that works.
NOT_BUILT = {
    "linear:int2": "linear:int4",
    "linear:int3": "linear:int4",
    "linear:int2-gptq": "linear:int4-gptq",
    "linear:int3-gptq": "linear:int4-gptq",
    "linear:int2-awq": "linear:int4-gptq",
    "linear:int3-awq": "linear:int4-gptq",
    "linear:int4-awq": "linear:int4-gptq",
    "linear:int8-awq": "linear:int8-gptq",
    "linear:hqq": "linear:int4",
    "linear:a8w4dq": "linear:int4",
    "linear:fp8": "linear:int8",
    "linear:int8-sq": "linear:int8",
    "linear:w4a8-awq": "linear:int4-gptq",
    "linear:auto": "linear:int4-gptq",
    "kv_cache": "linear:int8",
}
