"""The options of each kind of key.

Users see the names and docstrings of the classes that `KEYS` lists, and of `Auto` and `KvCache`, in the
spec's JSON Schema.
"""

import re
from decimal import Decimal
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field, WithJsonSchema, field_validator

from qtool.spec.fields import SpecObject
from qtool.spec.grids import FLOAT8, GRID_INFO, INTEGER

PER_CHANNEL = 0
SMALLEST_GROUP = 8

_PER_CHANNEL_SCHEMA = {"enum": [0, -1, None]}
_GROUPSIZE_SCHEMA = {"anyOf": [{"type": "integer", "minimum": SMALLEST_GROUP}, _PER_CHANNEL_SCHEMA]}
_SIZE = re.compile(r"(?P<number>[0-9]{1,18}(?:\.[0-9]+)?) ?(?:(?P<prefix>[kmgt])(?P<binary>i?))?b")
_POWER_OF_PREFIX = {None: 0, "k": 1, "m": 2, "g": 3, "t": 4}

_Ignored = Annotated[Any, Field(exclude=True, description="anything: torchchat's option, without effect")]
_Count = Annotated[int | None, Field(ge=1, description="an integer from 1 up")]
_Flag = Annotated[bool, Field(description="true or false")]
_Scaling = Annotated[Literal["dynamic", "static"], Field(description='"dynamic" or "static"')]
_Method = Annotated[Literal["rtn", "gptq"], Field(description='"rtn" or "gptq"')]
_Rounding = Annotated[Literal["rounded", "float"], Field(description='"rounded" or "float"')]
_TABLE_GRIDS = [name for name in GRID_INFO if name != FLOAT8]


def _require_true(flag: bool) -> bool:
    if not flag:
        raise ValueError
    return flag


_Symmetric = Annotated[
    bool,
    AfterValidator(_require_true),
    WithJsonSchema({"const": True}),
    Field(description="true: these weights have no zero point"),
]


def parse_size(size: int | str) -> int:
    """Return the bytes in a size such as "5GiB" or "800MB". Raise ValueError if it is not a size."""
    if isinstance(size, int):
        return size
    found = _SIZE.fullmatch(size.lower())
    if found is None:
        raise ValueError
    base = 1024 if found["binary"] else 1000
    return int(Decimal(found["number"]) * base ** _POWER_OF_PREFIX[found["prefix"]])


class CalibrationOptions(SpecObject):
    """What every key that reads calibration text takes."""

    calibration_limit: _Count = None
    calibration_seq_length: _Count = None
    calibration_tasks: list[str] | None = Field(
        default=None, description='a list of different names, such as ["wikitext"]'
    )

    @field_validator("calibration_tasks")
    @classmethod
    def _check_tasks(cls, tasks: list[str] | None) -> list[str] | None:
        if tasks and (len(set(tasks)) < len(tasks) or not all(map(str.strip, tasks))):
            raise ValueError
        return tasks or None


class TuningOptions(CalibrationOptions):
    """What every key that calibrates weights takes. `tune` adds a slower stage, aimed at the model's KL."""

    tune: _Flag = False


class GptqSettings(SpecObject):
    """What every key that can use GPTQ takes. `Recipe` says what each setting means."""

    percdamp: float = Field(default=0.01, ge=0, le=1, description="a number from 0 to 1")
    blocksize: int = Field(default=128, ge=1, description="an integer from 1 up")
    actorder: _Flag = True
    equalize: _Flag = True


def _unused_gptq_settings(method: str) -> dict[str, str]:
    return {} if method == "gptq" else dict.fromkeys(GptqSettings.model_fields, '"method": "gptq"')


class MethodChoice(GptqSettings, TuningOptions):
    """What a key takes whose weights are either rounded or solved by GPTQ."""

    method: _Method = "gptq"

    def without_effect(self) -> dict[str, str]:
        unused = TuningOptions.model_fields if self.method == "rtn" else ()
        return _unused_gptq_settings(self.method) | dict.fromkeys(unused, '"method": "gptq"')


class WeightOptions(SpecObject):
    """What every quantizing key takes. A `groupsize` of None was left out, for the plan to choose."""

    groupsize: Annotated[int | None, WithJsonSchema(_GROUPSIZE_SCHEMA)] = Field(
        default=None, description=f"an integer from {SMALLEST_GROUP} up, or 0, -1 or null for per channel"
    )
    symmetric: _Flag = True
    bitwidth: Literal[2, 3, 4, 5, 6, 8] | None = Field(default=None, description="2, 3, 4, 5, 6 or 8")
    # These are accepted so that torchchat's specs can be used as they are.
    inner_k_tiles: _Ignored = None
    padding_allowed: _Ignored = None
    packed: _Ignored = None
    pad_calibration_inputs: _Ignored = None

    @field_validator("groupsize")
    @classmethod
    def _check_groupsize(cls, size: int | None) -> int:
        # A default skips this validator, so None here is a null that the user typed.
        if size is None or size in (0, -1):
            return PER_CHANNEL
        if size < SMALLEST_GROUP:
            raise ValueError
        return size


class Table(MethodChoice, WeightOptions):
    """The embedding or the head, on any grid."""

    method: _Method = "rtn"
    grid: Annotated[str, WithJsonSchema({"enum": [*_TABLE_GRIDS]})] = Field(
        default=INTEGER, description=f"one of {', '.join(_TABLE_GRIDS)}"
    )

    @field_validator("grid")
    @classmethod
    def _check_grid(cls, spelled: str) -> str:
        name = spelled.lower().replace("-", "_")
        if name not in _TABLE_GRIDS:
            raise ValueError
        return name


class LinearOptions(WeightOptions):
    """Rounding to the nearest code."""

    node_type: Literal["*", "output", "!output"] | None = Field(
        default=None, description='"*" (all linears), "output" (the head) or "!output" (all but the head)'
    )


class Hqq(LinearOptions):
    """Half-quadratic quantization, which needs no calibration."""

    symmetric: _Flag = False


class Gptq(GptqSettings, TuningOptions, LinearOptions):
    """GPTQ: rounding that corrects its error on the calibration text."""


class Awq(TuningOptions, LinearOptions):
    """AWQ: rounding after the channels with large inputs have been scaled up."""

    symmetric: _Flag = False


class SmoothQuant(TuningOptions, LinearOptions):
    """SmoothQuant: int8 weights and activations, with the activations' outliers moved into the weights."""

    alpha: float = Field(default=0.5, ge=0, le=1, description="a number from 0 to 1")


class A8w4dq(GptqSettings, TuningOptions, LinearOptions):
    """int4 weights, and int8 activations with a scale and a zero for each token."""

    symmetric: _Symmetric = True
    method: Literal["rtn", "gptq", "awq"] = Field(default="rtn", description='"rtn", "gptq" or "awq"')

    def without_effect(self) -> dict[str, str]:
        unused = TuningOptions.model_fields if self.method == "rtn" else ()
        return _unused_gptq_settings(self.method) | dict.fromkeys(unused, '"method": "gptq" or "awq"')


class W4a8(TuningOptions, LinearOptions):
    """int4 weights by AWQ, and FP8 activations."""

    activations: _Scaling = "dynamic"


class Fp8(TuningOptions, LinearOptions):
    """FP8 (E4M3) weights and activations."""

    groupsize: Annotated[int | None, WithJsonSchema(_PER_CHANNEL_SCHEMA)] = Field(
        default=None, le=0, description="left out, or 0, -1 or null: FP8 weights have one scale a row"
    )
    symmetric: _Symmetric = True
    activations: _Scaling = "dynamic"

    def without_effect(self) -> dict[str, str]:
        unused = TuningOptions.model_fields if self.activations == "dynamic" else ()
        return dict.fromkeys(unused, '"activations": "static"')


class OnGrid(MethodChoice, LinearOptions):
    """Weights on a grid that has no zero points, such as a K-quant, by GPTQ or by rounding."""

    symmetric: _Symmetric = True


class Mxfp4(OnGrid):
    """MXFP4 weights, and activations that are rounded likewise unless they are "float"."""

    activations: _Rounding = "rounded"


class Nvfp4(Mxfp4):
    """NVFP4 weights, and activations that are rounded likewise unless they are "float"."""

    def without_effect(self) -> dict[str, str]:
        unused = super().without_effect()
        if self.activations == "float":
            return unused
        # The activations' global scale is calibrated, whatever the method.
        return {name: needed for name, needed in unused.items() if name not in TuningOptions.model_fields}


class Fp8Block(OnGrid):
    """FP8 weights with a scale for each 128 x 128, and FP8 activations unless they are "float"."""

    method: _Method = "rtn"
    activations: _Rounding = "rounded"


class KvCache(CalibrationOptions):
    """Calibrated scales for an FP8 cache of keys and values."""

    dtype: Literal["fp8"] = Field(default="fp8", description='"fp8"')
