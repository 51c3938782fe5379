"""The options of each kind of key. A field's description completes the sentence "It must be ..."."""

import json
from collections.abc import Iterable
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, WithJsonSchema, field_validator

from qtool.errors import InputError, suggestion

PER_CHANNEL = 0
SMALLEST_GROUP = 8

_SPELLINGS = {"group_size": "groupsize"}
_GROUPSIZE_SCHEMA = {"anyOf": [{"type": "integer", "minimum": SMALLEST_GROUP}, {"enum": [0, -1, None]}]}
_Ignored = Annotated[Any, Field(exclude=True, description="anything: torchchat's option, without effect")]
_Count = Annotated[int | None, Field(ge=1, description="an integer from 1 up")]
_Flag = Annotated[bool, Field(description="true or false")]


def show(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)


def unknown_key(name: str, where: str, valid: Iterable[str]) -> InputError:
    valid = list(valid)
    return InputError(
        f"Unknown key '{name}' in {where}.{suggestion(name.lower(), valid)} Valid keys: {', '.join(valid)}."
    )


def as_object(value: object, where: str, example: str = "{}") -> dict[str, Any]:
    if not isinstance(value, dict):
        raise InputError(f"Expected an object for {where}, not {show(value)}. Write, for example, {example}.")
    return value


class Fields(BaseModel):
    """A JSON object whose faults are reported in the user's terms."""

    model_config = ConfigDict(frozen=True, extra="forbid", strict=True)

    @classmethod
    def parse(cls, value: object, where: str, example: str = "{}") -> Self:
        data: dict[str, Any] = {}
        for spelled, item in as_object(value, where, example).items():
            name = _SPELLINGS.get(spelled, spelled)
            if name not in cls.model_fields:
                raise unknown_key(spelled, where, cls.model_fields)
            if name in data:
                raise InputError(f"The key '{name}' is given twice in {where}, in two spellings. Keep one.")
            data[name] = item
        try:
            return cls.model_validate(data)
        except ValidationError as error:
            name = str(error.errors()[0]["loc"][0])
            fault = f"cannot be {show(data[name])}" if name in data else "is missing"
            raise InputError(
                f"'{name}' in {where} {fault}. It must be {cls.model_fields[name].description}."
            ) from None


class Grid(Fields):
    """What every quantizing key takes. A `groupsize` of None was left out, for the plan to choose."""

    groupsize: Annotated[int | None, WithJsonSchema(_GROUPSIZE_SCHEMA)] = Field(
        default=None, description=f"an integer from {SMALLEST_GROUP} up, or 0, -1 or null for per channel"
    )
    symmetric: _Flag = True
    bitwidth: Literal[4, 8] | None = Field(default=None, description="4 or 8")
    inner_k_tiles: _Ignored = None
    padding_allowed: _Ignored = None
    packed: _Ignored = None
    pad_calibration_inputs: _Ignored = None

    @field_validator("groupsize")
    @classmethod
    def _check_groupsize(cls, size: int | None) -> int:
        if size is None or size in (0, -1):
            return PER_CHANNEL
        if size < SMALLEST_GROUP:
            raise ValueError
        return size


class Linear(Grid):
    """Rounding to the nearest code."""

    node_type: Literal["*", "output", "!output"] | None = Field(
        default=None, description='"*" (all linears), "output" (the head) or "!output" (all but the head)'
    )


class Calibrated(Linear):
    """What every method that reads calibration text takes."""

    calibration_limit: _Count = None
    calibration_seq_length: _Count = None
    calibration_tasks: list[str] | None = Field(default=None, exclude=True, description="a list of names")

    @field_validator("calibration_tasks")
    @classmethod
    def _refuse_tasks(cls, tasks: list[str] | None) -> None:
        if tasks:
            raise InputError(
                "'calibration_tasks' is not built yet. Leave it out to use the built-in corpus, "
                "or pass your own text with --calibration FILE."
            )


class Gptq(Calibrated):
    """GPTQ: rounding that corrects its error on the calibration text."""

    percdamp: float = Field(default=0.01, ge=0, le=1, description="a number from 0 to 1")
    blocksize: int = Field(default=128, ge=1, description="an integer from 1 up")
    actorder: _Flag = True
