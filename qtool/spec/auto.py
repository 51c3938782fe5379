"""The options of linear:auto."""

from typing import Any, Literal

from pydantic import Field, field_validator, model_validator

from qtool.spec import names
from qtool.spec.options import GptqSettings, TuningOptions, parse_size

EVERYTHING = {"grids": "all", "tables": True}
"""The options under which linear:auto chooses all that it can."""


class Auto(GptqSettings, TuningOptions):
    """A scheme for each linear, chosen to meet a budget: either `bits` or `size`."""

    bits: float | None = Field(
        default=None, gt=0, allow_inf_nan=False, description="a positive number of bits a weight"
    )
    size: int | str | None = Field(
        default=None, description='a size such as "5GiB" or "800MB", bytes, or a name such as "q4_k_m"'
    )
    method: Literal["rtn", "gptq"] = Field(default="gptq", description='"rtn" or "gptq"')
    symmetric: bool = Field(default=False, description="true, which rules out zero points, or false")
    grids: Literal["int", "fast", "all"] = Field(default="int", description='"int", "fast" or "all"')
    tables: bool = Field(default=False, description="true, to choose for the embedding and head, or false")

    @model_validator(mode="before")
    @classmethod
    def _expand_name(cls, data: dict[str, Any]) -> dict[str, Any]:
        """One of llama.cpp's names as the size also stands for its types, and for the whole file."""
        size = data.get("size")
        name = names.llama_cpp_name(size) if isinstance(size, str) else None
        return EVERYTHING | data | {"size": name} if name else data

    @field_validator("size")
    @classmethod
    def _check_size(cls, size: int | str | None) -> int | str | None:
        if size is not None and size not in names.LLAMA_CPP and parse_size(size) <= 0:
            raise ValueError
        return size

    @property
    def llama_cpp_name(self) -> str | None:
        return str(self.size) if self.size in names.LLAMA_CPP else None

    @property
    def size_bytes(self) -> int | None:
        return None if self.size is None or self.llama_cpp_name else parse_size(self.size)

    def without_effect(self) -> dict[str, str]:
        unused = [*GptqSettings.model_fields, "tune"] if self.method == "rtn" else []
        return dict.fromkeys(unused, '"method": "gptq"')
