"""The feed-forward network of Llama and Gemma: down(activation(gate(x)) * up(x))."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

from qtool.models.branch import Norm
from qtool.models.linears import InputGroup, LinearInfo, Role
from qtool.models.mixers.interface import Mixer, Multiply

if TYPE_CHECKING:
    from torch import Tensor

    from qtool.kernels import Ops
    from qtool.kernels.interface import GatedActivation
    from qtool.models.step import Step


@dataclass(frozen=True, kw_only=True)
class GatedMlp(Mixer):
    name: str
    block: int
    input_norm: Norm
    intermediate: int
    activation: GatedActivation = "swiglu"
    bias: bool = False
    stacked: bool = False
    """Whether the checkpoint stores gate and up as one tensor."""

    @cached_property
    def in_proj(self) -> InputGroup:
        shape = (self.intermediate, self.input_norm.width)
        gate = LinearInfo(f"{self.name}.gate_proj", shape, Role.GATE, self.block)
        up = LinearInfo(f"{self.name}.up_proj", shape, Role.UP, self.block)
        stacked_as = f"{self.name}.gate_up_proj" if self.stacked else ""
        return self.input_norm.feeding("in_proj", (gate, up), bias=self.bias, stacked_as=stacked_as)

    @cached_property
    def out_proj(self) -> InputGroup:
        shape = (self.input_norm.width, self.intermediate)
        down = LinearInfo(f"{self.name}.down_proj", shape, Role.DOWN, self.block)
        _, up = self.in_proj.linears
        return InputGroup("out_proj", (down,), bias=self.bias, producer=up.name)

    @property
    def input_groups(self) -> tuple[InputGroup, ...]:
        return self.in_proj, self.out_proj

    @property
    def output_group(self) -> InputGroup:
        return self.out_proj

    def forward(
        self, x: Tensor, step: Step, *, state: None, parameters: object, linear: Multiply, ops: Ops
    ) -> Tensor:
        gated = ops.gated_activation(linear(self.in_proj, x), self.activation)
        return linear(self.out_proj, gated)
