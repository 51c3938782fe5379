"""Scheme: how a weight is stored and how its input is rounded, whatever method chose its codes."""

from collections.abc import Sequence
from typing import Literal

from pydantic import BaseModel, ConfigDict

# Dynamic ones take a scale from each token. A static one has a single calibrated scale for the layer.
Activations = Literal["int8", "int8-asym", "fp8", "fp8-static"]


class Scheme(BaseModel):
    """An integer grid, or E4M3 when `type` is "fp". A `groupsize` of None is one group a row."""

    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)

    bits: int
    groupsize: int | None
    symmetric: bool = True
    type: Literal["int", "fp"] = "int"
    activations: Activations | None = None
    ordered: bool = False  # whether a group's columns are scattered, as by another tool's activation order

    @property
    def static(self) -> bool:
        return self.activations == "fp8-static"

    def group(self, width: int) -> int:
        """The size of a group in a row this wide."""
        return self.groupsize or width

    def bytes(self, shape: Sequence[int], itemsize: int) -> int:
        """Of a weight's codes, zeros and scales, in a checkpoint whose scales take `itemsize` each."""
        rows, width = shape
        groups = width // self.group(width)
        zeros = 0 if self.symmetric else groups * 4 * -(-rows * self.bits // 32)
        return rows * 4 * -(-width * self.bits // 32) + rows * groups * itemsize + zeros

    def __str__(self) -> str:
        grouping = f"g{self.groupsize}" if self.groupsize else "channel"
        weights = (
            f"{self.type}{self.bits}-{grouping}"
            + ("" if self.symmetric else "-asym")
            + "-ordered" * self.ordered
        )
        return f"{weights}-act-{self.activations}" if self.activations else weights
