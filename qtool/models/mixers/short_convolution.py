"""LFM2's gated short convolution."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, ClassVar, NamedTuple

from qtool.models.branch import Norm, group_after
from qtool.models.linears import InputGroup, LinearInfo, Role, TensorShapes
from qtool.models.mixers.interface import Mixer, Multiply

if TYPE_CHECKING:
    from torch import Tensor

    from qtool.kernels import Backend, ExtendedOps
    from qtool.models.cache import RecurrentState
    from qtool.models.rope import RopeTables
    from qtool.models.step import Step
    from qtool.numerics.weight import Weight


class ConvolutionParameters(NamedTuple):
    """The convolution's float32 tensors, as `ExtendedOps.short_convolution` takes them."""

    taps: Tensor
    bias: Tensor | None


@dataclass(frozen=True, kw_only=True)
class ShortConvolution(Mixer):
    """out_proj(C * convolution(B * u)), where in_proj gives B, C and u."""

    recurrent: ClassVar[bool] = True

    name: str
    block: int
    hidden: int
    input_norm: Norm | None
    taps: int
    """How many tokens the convolution sees."""
    bias: bool = False
    """Whether both linears and the convolution have biases."""

    @cached_property
    def in_proj(self) -> InputGroup:
        linear = LinearInfo(f"{self.name}.in_proj", (3 * self.hidden, self.hidden), Role.OTHER, self.block)
        return group_after(self.input_norm, "in_proj", (linear,), bias=self.bias)

    @cached_property
    def out_proj(self) -> InputGroup:
        linear = LinearInfo(f"{self.name}.out_proj", (self.hidden, self.hidden), Role.OTHER, self.block)
        return InputGroup("out_proj", (linear,), bias=self.bias)

    @property
    def input_groups(self) -> tuple[InputGroup, ...]:
        return self.in_proj, self.out_proj

    @property
    def sole_reader(self) -> InputGroup:
        return self.in_proj

    @property
    def output_group(self) -> InputGroup:
        return self.out_proj

    def tensors(self) -> TensorShapes:
        shapes: TensorShapes = {f"{self.name}.conv.weight": (self.hidden, 1, self.taps)}
        if self.bias:
            shapes[f"{self.name}.conv.bias"] = (self.hidden,)
        return shapes

    def float32_names(self) -> tuple[str, ...]:
        return tuple(self.tensors())

    def load(
        self, weights: Mapping[str, Weight], backend: Backend, ropes: RopeTables
    ) -> ConvolutionParameters:
        # This imports torch, which planning does without.
        from qtool.models.layers import load_float32, load_taps

        return ConvolutionParameters(
            taps=load_taps(weights[f"{self.name}.conv.weight"], backend),
            bias=load_float32(weights[f"{self.name}.conv.bias"], backend) if self.bias else None,
        )

    def state(
        self, parameters: ConvolutionParameters, backend: Backend, capacity: int, slots: int
    ) -> RecurrentState:
        from qtool.models.cache import RecurrentState  # This imports torch too.

        return RecurrentState(*backend.new_convolution_state(parameters.taps, slots, capacity))

    def forward(
        self,
        x: Tensor,
        step: Step,
        *,
        state: RecurrentState,
        parameters: ConvolutionParameters,
        linear: Multiply,
        ops: ExtendedOps,
    ) -> Tensor:
        mixed = ops.short_convolution(
            linear(self.in_proj, x),
            step.positions,
            parameters.taps,
            bias=parameters.bias,
            state=state.tensors,
            sequence_starts=step.sequence_starts,
            slots=step.slots,
        )
        return linear(self.out_proj, mixed)
