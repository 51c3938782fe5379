"""Scheme: how a weight is stored and how its input is rounded, whatever method chose its codes."""

from collections.abc import Sequence
from typing import Literal

from pydantic import BaseModel, ConfigDict, field_validator

from qtool.spec.grids import GRID_INFO, INTEGER, GridInfo, packed_bytes

Activations = Literal["int8", "int8-asym", "fp8", "fp8-static"]
"""How a linear's input is rounded. "fp8-static" has one calibrated scale, and the rest one for each token."""

FP8_ACTIVATIONS: tuple[Activations, ...] = ("fp8", "fp8-static")


class Scheme(BaseModel):
    """The names of these fields are stored in files, so they cannot change."""

    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)

    bits: int
    """The width of one code."""
    groupsize: int | None
    """How many neighbouring weights of a row share a scale. None means the whole row."""
    symmetric: bool = True
    """If False, each group also stores a zero point."""
    type: str = INTEGER
    """The name of the grid."""
    activations: Activations | None = None
    ordered: bool = False
    """Whether a group's columns are scattered over the row, as by another tool's activation order."""

    @field_validator("type")
    @classmethod
    def _check_grid(cls, name: str) -> str:
        if name not in GRID_INFO:
            raise ValueError(f"the grid '{name}' is unknown")
        return name

    @property
    def grid_info(self) -> GridInfo:
        return GRID_INFO[self.type]

    @property
    def grid_title(self) -> str:
        """What a message calls these weights, such as "int4" or "FP8"."""
        return self.grid_info.title.format(bits=self.bits)

    @property
    def static(self) -> bool:
        """Whether the linear's input is rounded on a calibrated scale."""
        return self.activations == "fp8-static"

    def group(self, width: int) -> int:
        """Return how many weights share a scale in a row this wide."""
        return self.groupsize or width

    def bytes(self, shape: Sequence[int], itemsize: int) -> int:
        """Return the size of a weight's codes, scales and zero points, where a float takes `itemsize`."""
        rows, width = shape
        groups = width // self.group(width)
        codes = rows * packed_bytes(width, self.bits)
        scales = self.grid_info.scale_bytes(rows, groups, itemsize)
        zeros = 0 if self.symmetric else groups * packed_bytes(rows, self.bits)
        return codes + scales + zeros

    def __str__(self) -> str:
        words = [f"{self.type}{self.bits}", f"g{self.groupsize}" if self.groupsize else "channel"]
        if not self.symmetric:
            words.append("asym")
        if self.ordered:
            words.append("ordered")
        if self.activations:
            words.append(f"act-{self.activations}")
        return "-".join(words)
