"""A residual branch, of which each block lists several. This module does not import torch."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from qtool.models.linears import InputGroup, LinearInfo, TensorShapes

if TYPE_CHECKING:
    from qtool.models.mixers import Mixer


@dataclass(frozen=True)
class Norm:
    """An RMS norm: x / sqrt(mean(x²) + eps) * (weight + offset)."""

    name: str
    width: int
    eps: float
    offset: float = 0.0

    def tensors(self) -> TensorShapes:
        return {f"{self.name}.weight": (self.width,)}

    def feeding(
        self, name: str, linears: tuple[LinearInfo, ...], bias: bool = False, stacked_as: str = ""
    ) -> InputGroup:
        """Return the group of all the linears that read this norm's output."""
        return InputGroup(
            name,
            linears,
            bias=bias,
            producer=self.name,
            producer_is_norm=True,
            offset=self.offset,
            stacked_as=stacked_as,
        )


@dataclass(frozen=True)
class Branch:
    """One update of the residual stream: x + residual_scale * post_norm(mixer(norm(x)))."""

    norm: Norm
    mixer: Mixer
    post_norm: Norm | None = None
    residual_scale: float = 1.0

    @property
    def groups(self) -> tuple[InputGroup, ...]:
        return self.mixer.input_groups

    def small_tensors(self) -> TensorShapes:
        """Return the shapes of the tensors that belong to no linear, which are never quantized."""
        shapes = self.norm.tensors()
        if self.post_norm:
            shapes |= self.post_norm.tensors()
        return shapes | self.mixer.tensors()

    def tensors(self) -> TensorShapes:
        shapes = self.small_tensors()
        for group in self.groups:
            shapes |= group.tensors()
        return shapes
