"""Gated DeltaNet (Yang et al., 2024), the linear attention of Qwen3.5."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, ClassVar

from qtool.models.branch import Norm, group_after
from qtool.models.linears import InputGroup, LinearInfo, Role, TensorShapes
from qtool.models.mixers.interface import Mixer, Multiply

if TYPE_CHECKING:
    from torch import Tensor

    from qtool.kernels import Backend, ExtendedOps
    from qtool.kernels.interface import DeltaNetWeights
    from qtool.models.cache import RecurrentState
    from qtool.models.rope import RopeTables
    from qtool.models.step import Step
    from qtool.numerics.weight import Weight


@dataclass(frozen=True, kw_only=True)
class GatedDeltaNet(Mixer):
    """`ExtendedOps.gated_delta_net` gives the arithmetic between its two products."""

    recurrent: ClassVar[bool] = True

    name: str
    block: int
    hidden: int
    input_norm: Norm | None
    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    taps: int
    """How many tokens the convolution sees."""
    eps: float
    """That of the norm of each head's output. This norm adds nothing to its stored weight."""

    @property
    def channels(self) -> int:
        """The width of q, k and v together, all of which pass the convolution."""
        return 2 * self.key_heads * self.key_dim + self.value_heads * self.value_dim

    @cached_property
    def in_proj(self) -> InputGroup:
        rows = {
            "in_proj_qkv": self.channels,
            "in_proj_z": self.value_heads * self.value_dim,
            "in_proj_b": self.value_heads,
            "in_proj_a": self.value_heads,
        }
        linears = tuple(
            LinearInfo(f"{self.name}.{name}", (count, self.hidden), Role.OTHER, self.block)
            for name, count in rows.items()
        )
        return group_after(self.input_norm, "in_proj", linears)

    @cached_property
    def out_proj(self) -> InputGroup:
        shape = (self.hidden, self.value_heads * self.value_dim)
        return InputGroup("out_proj", (LinearInfo(f"{self.name}.out_proj", shape, Role.OTHER, self.block),))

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
        return {
            f"{self.name}.conv1d.weight": (self.channels, 1, self.taps),
            f"{self.name}.A_log": (self.value_heads,),
            f"{self.name}.dt_bias": (self.value_heads,),
            f"{self.name}.norm.weight": (self.value_dim,),
        }

    def float32_names(self) -> tuple[str, ...]:
        return tuple(self.tensors())

    def load(self, weights: Mapping[str, Weight], backend: Backend, ropes: RopeTables) -> DeltaNetWeights:
        # These import torch, which planning does without.
        from qtool.kernels.interface import DeltaNetWeights
        from qtool.models.layers import load_float32, load_taps

        return DeltaNetWeights(
            key_heads=self.key_heads,
            value_heads=self.value_heads,
            key_dim=self.key_dim,
            value_dim=self.value_dim,
            taps=load_taps(weights[f"{self.name}.conv1d.weight"], backend),
            decay_rates=load_float32(weights[f"{self.name}.A_log"], backend).exp(),
            dt_bias=load_float32(weights[f"{self.name}.dt_bias"], backend),
            norm=load_float32(weights[f"{self.name}.norm.weight"], backend),
            eps=self.eps,
        )

    def state(
        self, parameters: DeltaNetWeights, backend: Backend, capacity: int, slots: int
    ) -> RecurrentState:
        from qtool.models.cache import RecurrentState  # This imports torch too.

        return RecurrentState(*backend.extended_ops.new_delta_net_state(parameters, slots))

    def forward(
        self,
        x: Tensor,
        step: Step,
        *,
        state: RecurrentState,
        parameters: DeltaNetWeights,
        linear: Multiply,
        ops: ExtendedOps,
    ) -> Tensor:
        mixed = ops.gated_delta_net(
            linear(self.in_proj, x),
            step.positions,
            parameters,
            state=state.tensors,
            sequence_starts=step.sequence_starts,
            slots=step.slots,
        )
        return linear(self.out_proj, mixed)
