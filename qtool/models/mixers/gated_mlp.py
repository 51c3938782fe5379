"""The feed-forward network of Llama and Gemma: down(activation(gate(x)) * up(x))."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

from qtool.models.branch import Norm, group_after
from qtool.models.linears import InputGroup, LinearInfo, Role
from qtool.models.mixers.interface import Mixer, Multiply, gated_product

if TYPE_CHECKING:
    from torch import Tensor

    from qtool.kernels import Ops
    from qtool.kernels.interface import GatedActivation
    from qtool.models.step import Step


@dataclass(frozen=True, kw_only=True)
class GatedMlp(Mixer):
    name: str
    block: int
    hidden: int
    input_norm: Norm | None
    intermediate: int
    activation: GatedActivation = "swiglu"
    bias: bool = False
    stacked: bool = False
    """Whether the checkpoint stores gate and up as one tensor."""
    linear_names: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj")
    """What the checkpoint calls gate, up and down."""

    @cached_property
    def in_proj(self) -> InputGroup:
        shape = (self.intermediate, self.hidden)
        gate_name, up_name, _ = self.linear_names
        gate = LinearInfo(f"{self.name}.{gate_name}", shape, Role.GATE, self.block)
        up = LinearInfo(f"{self.name}.{up_name}", shape, Role.UP, self.block)
        stacked_as = f"{self.name}.gate_up_proj" if self.stacked else ""
        return group_after(self.input_norm, "in_proj", (gate, up), bias=self.bias, stacked_as=stacked_as)

    @cached_property
    def out_proj(self) -> InputGroup:
        shape = (self.hidden, self.intermediate)
        _, _, down_name = self.linear_names
        down = LinearInfo(f"{self.name}.{down_name}", shape, Role.DOWN, self.block)
        _, up = self.in_proj.linears
        return InputGroup("out_proj", (down,), bias=self.bias, producer=up.name)

    @property
    def input_groups(self) -> tuple[InputGroup, ...]:
        return self.in_proj, self.out_proj

    @property
    def sole_reader(self) -> InputGroup:
        return self.in_proj

    @property
    def output_group(self) -> InputGroup:
        return self.out_proj

    @property
    def gated_groups(self) -> dict[str, GatedActivation]:
        return {self.in_proj.name: self.activation}

    def forward(
        self, x: Tensor, step: Step, *, state: None, parameters: object, linear: Multiply, ops: Ops
    ) -> Tensor:
        gated = gated_product(linear, self.in_proj, x, activation=self.activation, ops=ops)
        return linear(self.out_proj, gated)
