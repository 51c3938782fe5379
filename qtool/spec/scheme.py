"""Scheme: how a weight is stored, whatever method chose its codes."""

from pydantic import BaseModel, ConfigDict


class Scheme(BaseModel):
    """An integer grid. A `groupsize` of None is one group a row."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    bits: int
    groupsize: int | None
    symmetric: bool = True

    def group(self, width: int) -> int:
        """The size of a group in a row this wide."""
        return self.groupsize or width

    def __str__(self) -> str:
        grouping = f"g{self.groupsize}" if self.groupsize else "channel"
        return f"int{self.bits}-{grouping}" + ("" if self.symmetric else "-asym")
