"""A mixture of experts: many gated MLPs, of which a router chooses a few for each token."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Literal

from qtool.models.branch import Norm, group_after
from qtool.models.linears import InputGroup, LinearInfo, Role, TensorShapes
from qtool.models.mixers.interface import Mixer, Multiply, gated_product

if TYPE_CHECKING:
    from torch import Tensor

    from qtool.kernels import Backend, ExtendedOps
    from qtool.kernels.interface import GatedActivation
    from qtool.models.mixers.experts_parameters import ExpertsParameters
    from qtool.models.rope import RopeTables
    from qtool.models.step import Step
    from qtool.numerics.weight import Weight


@dataclass(frozen=True, kw_only=True)
class Router:
    """A linear that gives each expert a logit. `ExtendedOps.route` says how the settings choose by those."""

    name: str
    """The linear's whole name."""
    top_k: int
    scoring: Literal["softmax", "sigmoid"] = "softmax"
    normalize: bool = True
    bias: bool = False
    """Whether the linear has a bias."""
    choice_bias: str = ""
    """The whole name of a tensor that is added to the scores only to rank them, if there is one."""
    groups: int = 1
    top_groups: int = 1
    scale: float = 1.0


@dataclass(frozen=True, kw_only=True)
class SharedExpert:
    """A gated MLP that every token passes, beside its routed experts."""

    name: str
    """The whole name of the module that holds its gate_proj, up_proj and down_proj."""
    intermediate: int
    gate: str = ""
    """The whole name of a linear of one row, by whose sigmoid the output is multiplied, if there is one."""


@dataclass(frozen=True)
class Clamp:
    """gpt-oss's form of SwiGLU, which `ExtendedOps.clamped_swiglu` defines."""

    alpha: float
    limit: float


@dataclass(frozen=True, kw_only=True)
class Experts(Mixer):
    """Expert i has its linears under `{name}.experts.{i}`."""

    name: str
    block: int
    hidden: int
    input_norm: Norm | None
    count: int
    intermediate: int
    """The width inside one routed expert."""
    router: Router
    activation: GatedActivation = "swiglu"
    clamp: Clamp | None = None
    """If it is given, the routed experts use it in the place of `activation`."""
    bias: bool = False
    """Whether the routed experts' linears have biases."""
    shared: SharedExpert | None = None
    linear_names: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj")
    """What a routed expert calls its gate, up and down."""

    @cached_property
    def router_proj(self) -> InputGroup:
        linear = LinearInfo(self.router.name, (self.count, self.hidden), Role.ROUTER, self.block)
        return group_after(self.input_norm, "router", (linear,), bias=self.router.bias)

    @cached_property
    def shared_in_proj(self) -> InputGroup | None:
        if not self.shared:
            return None
        shape = (self.shared.intermediate, self.hidden)
        gate = LinearInfo(f"{self.shared.name}.gate_proj", shape, Role.GATE, self.block)
        up = LinearInfo(f"{self.shared.name}.up_proj", shape, Role.UP, self.block)
        return group_after(self.input_norm, "shared_in_proj", (gate, up))

    @cached_property
    def shared_out_proj(self) -> InputGroup | None:
        if not self.shared:
            return None
        shape = (self.hidden, self.shared.intermediate)
        down = LinearInfo(f"{self.shared.name}.down_proj", shape, Role.DOWN, self.block)
        return InputGroup("shared_out_proj", (down,))

    @cached_property
    def shared_gate(self) -> InputGroup | None:
        if not self.shared or not self.shared.gate:
            return None
        linear = LinearInfo(self.shared.gate, (1, self.hidden), Role.ROUTER, self.block)
        return group_after(self.input_norm, "shared_gate", (linear,))

    @property
    def input_groups(self) -> tuple[InputGroup, ...]:
        groups = (self.router_proj, self.shared_in_proj, self.shared_out_proj, self.shared_gate)
        return tuple(group for group in groups if group)

    @cached_property
    def expert_groups(self) -> tuple[tuple[InputGroup, InputGroup], ...]:
        return tuple(self._groups_of(expert) for expert in range(self.count))

    def _groups_of(self, expert: int) -> tuple[InputGroup, InputGroup]:
        def linear(name: str, shape: tuple[int, int], role: Role) -> LinearInfo:
            return LinearInfo(
                f"{self.name}.experts.{expert}.{name}", shape, role, block=self.block, expert=expert
            )

        gate_name, up_name, down_name = self.linear_names
        gate = linear(gate_name, (self.intermediate, self.hidden), Role.GATE)
        up = linear(up_name, (self.intermediate, self.hidden), Role.UP)
        down = linear(down_name, (self.hidden, self.intermediate), Role.DOWN)
        return (
            InputGroup(f"expert_{expert}_in_proj", (gate, up), bias=self.bias),
            InputGroup(f"expert_{expert}_out_proj", (down,), bias=self.bias),
        )

    @property
    def gated_groups(self) -> dict[str, GatedActivation]:
        return {self.shared_in_proj.name: self.activation} if self.shared_in_proj else {}

    def tensors(self) -> TensorShapes:
        return {self.router.choice_bias: (self.count,)} if self.router.choice_bias else {}

    def float32_names(self) -> tuple[str, ...]:
        return tuple(self.tensors())

    def load(self, weights: Mapping[str, Weight], backend: Backend, ropes: RopeTables) -> ExpertsParameters:
        # This imports torch, which planning does without.
        from qtool.models.mixers.experts_parameters import ExpertsParameters

        return ExpertsParameters(self, weights, backend)

    def forward(
        self,
        x: Tensor,
        step: Step,
        *,
        state: None,
        parameters: ExpertsParameters,
        linear: Multiply,
        ops: ExtendedOps,
    ) -> Tensor:
        routes = ops.route(linear(self.router_proj, x), parameters.routing, parameters.choice_bias)
        projected = parameters.in_proj(x, routes)
        if parameters.in_proj_applies_gate:
            gated = projected
        elif self.clamp:
            gated = ops.clamped_swiglu(projected, self.clamp.alpha, self.clamp.limit)
        else:
            gated = ops.gated_activation(projected, self.activation)
        routed = parameters.out_proj(gated, routes)

        shared = None
        if self.shared_in_proj and self.shared_out_proj:
            shared_gated = gated_product(linear, self.shared_in_proj, x, activation=self.activation, ops=ops)
            shared = linear(self.shared_out_proj, shared_gated)
        shared_gate = linear(self.shared_gate, x) if self.shared_gate else None
        return ops.combine(routed, routes, shared=shared, shared_gate=shared_gate)
