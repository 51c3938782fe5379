"""A residual branch, of which each block lists several. This module does not import torch."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import chain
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


def group_after(
    norm: Norm | None, name: str, linears: tuple[LinearInfo, ...], bias: bool = False, stacked_as: str = ""
) -> InputGroup:
    """Return the group of linears that read a branch's norm, or the residual stream itself if it has none."""
    if norm is None:
        return InputGroup(name, linears, bias=bias, stacked_as=stacked_as)
    return norm.feeding(name, linears, bias=bias, stacked_as=stacked_as)


@dataclass(frozen=True)
class Branch:
    """One update of the residual stream: (x + residual_scale * post_norm(mixer(norm(x)))) * stream_scale."""

    norm: Norm | None
    mixer: Mixer
    post_norm: Norm | None = None
    residual_scale: float = 1.0
    stream_scale: str = ""
    """The name of a tensor of one number, such as Gemma 4's layer_scalar, if there is one."""

    @property
    def groups(self) -> tuple[InputGroup, ...]:
        return self.mixer.input_groups

    def small_tensors(self) -> TensorShapes:
        """Return the shapes of the tensors that belong to no linear, which are never quantized."""
        shapes = self.norm.tensors() if self.norm else {}
        if self.post_norm:
            shapes |= self.post_norm.tensors()
        if self.stream_scale:
            shapes[self.stream_scale] = (1,)
        return shapes | self.mixer.tensors()

    def tensors(self) -> TensorShapes:
        shapes = self.small_tensors()
        for group in chain(self.groups, *self.mixer.expert_groups):
            shapes |= group.tensors()
        return shapes
