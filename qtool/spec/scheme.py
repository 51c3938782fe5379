"""Scheme: how a weight is stored and how its input is rounded, whatever method chose its codes."""

from collections.abc import Sequence
from typing import Literal, Self

from pydantic import BaseModel, ConfigDict, field_validator, model_validator

from qtool.spec.grids import GRID_INFO, INTEGER, GridInfo, packed_bytes

Activations = Literal["int8", "int8-asym", "fp8", "fp8-static", "fp8-group", "nvfp4", "mxfp4"]
"""How a linear's input is rounded.

The first three have a scale for each token, and "fp8-static" has one calibrated scale. The last three have
a scale for each group of a token's channels, and "nvfp4" has a calibrated global scale above those.
"""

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

    @model_validator(mode="after")
    def _check_fixed_values(self) -> Self:
        info = self.grid_info
        if info.bits not in (None, self.bits):
            raise ValueError(f"{self.grid_title} has {info.bits} bits")
        if info.groupsize not in (None, self.groupsize):
            is_multiple = self.groupsize and self.groupsize % info.width_multiple == 0
            if not (info.takes_larger_groups and is_multiple):
                raise ValueError(f"{self.grid_title} has groups of {info.groupsize}")
        return self

    @classmethod
    def on(cls, grid: str, activations: Activations | None = None) -> Self:
        """Return the scheme of a grid that fixes its own bits and group size, such as "q4_k"."""
        info = GRID_INFO[grid]
        assert info.bits
        return cls(bits=info.bits, groupsize=info.groupsize, type=grid, activations=activations)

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
        return self.activations in ("fp8-static", "nvfp4")

    def group(self, width: int) -> int:
        """Return how many weights share a scale in a row this wide."""
        return self.groupsize or width

    def fits(self, width: int) -> bool:
        """Return whether a row this wide is made of whole groups, and of whole blocks of them."""
        return width % self.group(width) == 0 and width % self.grid_info.width_multiple == 0

    def bytes(self, shape: Sequence[int], itemsize: int) -> int:
        """Return the size of a weight's codes, scales and zero points, where a float takes `itemsize`."""
        rows, width = shape
        groups = width // self.group(width)
        codes = rows * packed_bytes(width, self.bits)
        scales = self.grid_info.scale_bytes(rows, groups, itemsize)
        zeros = 0 if self.symmetric else groups * packed_bytes(rows, self.bits)
        return codes + scales + zeros

    def __str__(self) -> str:
        info = self.grid_info
        words = [self.type if info.bits else f"{self.type}{self.bits}"]
        if info.groupsize is None or self.groupsize != info.groupsize:
            words.append(f"g{self.groupsize}" if self.groupsize else "channel")
        if not self.symmetric:
            words.append("asym")
        if self.ordered:
            words.append("ordered")
        if self.activations:
            words.append(f"act-{self.activations}")
        return "-".join(words)
