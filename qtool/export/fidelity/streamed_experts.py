"""Routed experts that are read one at a time as a pass reaches them, and are never all in memory."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor

from qtool.kernels import Backend
from qtool.kernels.interface import Routes, Routing
from qtool.kernels.reference_experts import one_expert_at_a_time
from qtool.models.layers import load_float32
from qtool.models.linears import InputGroup
from qtool.models.mixers import Experts
from qtool.models.mixers.experts_parameters import routing_of
from qtool.models.mixers.interface import Multiply
from qtool.models.rope import RopeTables
from qtool.numerics.weight import Weight


class _Parameters(NamedTuple):
    """What `Experts.forward` uses of an `ExpertsParameters`."""

    routing: Routing
    choice_bias: Tensor | None
    in_proj: Callable[[Tensor, Routes], Tensor]
    out_proj: Callable[[Tensor, Routes], Tensor]
    in_proj_applies_gate: bool = False


@dataclass(frozen=True, kw_only=True)
class StreamedExperts(Experts):
    linear: Multiply
    """This multiplies the tokens that chose an expert by one of its groups."""

    @classmethod
    def of(cls, mixer: Experts, linear: Multiply) -> "StreamedExperts":
        return cls(**{field.name: getattr(mixer, field.name) for field in fields(mixer)}, linear=linear)

    def load(self, weights: Mapping[str, Weight], backend: Backend, ropes: RopeTables) -> Any:
        bias_name = self.router.choice_bias
        in_groups, out_groups = zip(*self.expert_groups, strict=True)
        return _Parameters(
            routing=routing_of(self),
            choice_bias=load_float32(weights[bias_name], backend) if bias_name else None,
            in_proj=partial(self._products, in_groups),
            out_proj=partial(self._products, out_groups),
        )

    def _products(self, groups: Sequence[InputGroup], x: Tensor, routes: Routes) -> Tensor:
        rows = sum(groups[0].rows_by_module.values())
        return one_expert_at_a_time(
            x, routes, lambda expert, inputs: self.linear(groups[expert], inputs), rows=rows
        )
