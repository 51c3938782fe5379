"""The branch by which a block of Gemma 4 takes in its own embedding of each token."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

from qtool.models.linears import InputGroup, LinearInfo, Role
from qtool.models.mixers.interface import Mixer, Multiply

if TYPE_CHECKING:
    from torch import Tensor

    from qtool.kernels import Backend, Ops
    from qtool.kernels.interface import GatedActivation
    from qtool.models.rope import RopeTables
    from qtool.models.step import Step
    from qtool.numerics.weight import Weight


@dataclass(frozen=True, kw_only=True)
class BlockInputGate(Mixer):
    """out_proj(activation(in_proj(x)) * e), where e is this block's columns of the model's block inputs.

    It keeps nothing. In the place of a state it is given all the block inputs, [tokens, blocks * width].
    """

    name: str
    """The name of the block, which holds its linears."""
    block: int
    hidden: int
    width: int
    activation: GatedActivation = "geglu"

    @cached_property
    def in_proj(self) -> InputGroup:
        shape = (self.width, self.hidden)
        linear = LinearInfo(f"{self.name}.per_layer_input_gate", shape, Role.OTHER, self.block)
        return InputGroup("in_proj", (linear,))

    @cached_property
    def out_proj(self) -> InputGroup:
        shape = (self.hidden, self.width)
        linear = LinearInfo(f"{self.name}.per_layer_projection", shape, Role.OTHER, self.block)
        return InputGroup("out_proj", (linear,))

    @property
    def input_groups(self) -> tuple[InputGroup, ...]:
        return self.in_proj, self.out_proj

    @property
    def output_group(self) -> InputGroup:
        return self.out_proj

    def load(self, weights: Mapping[str, Weight], backend: Backend, ropes: RopeTables) -> Tensor:
        """Return the indices of this block's columns."""
        import torch  # Planning does without torch.

        start = self.block * self.width
        return torch.arange(start, start + self.width, dtype=torch.int32, device=backend.device)

    def forward(
        self, x: Tensor, step: Step, *, state: Tensor, parameters: Tensor, linear: Multiply, ops: Ops
    ) -> Tensor:
        gate_and_input = ops.join([linear(self.in_proj, x), ops.reorder(state, parameters)])
        return linear(self.out_proj, ops.gated_activation(gate_and_input, self.activation))
