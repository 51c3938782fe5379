"""The ops of routed experts behind the `ExtendedOps` interface, for a decoder that runs one op at a time."""

from torch import Tensor

from qtool.kernels.cpu import native
from qtool.kernels.interface import Feature, Routes, Routing

FEATURES: frozenset[Feature] = frozenset({"experts", "clamped gate"})


def route(logits: Tensor, routing: Routing, choice_bias: Tensor | None) -> Routes:
    chosen = native.route(
        logits.contiguous(),
        choice_bias,
        top_k=routing.top_k,
        sigmoid=int(routing.sigmoid),
        normalize=int(routing.normalize),
        groups=routing.groups,
        top_groups=routing.top_groups,
        scale=routing.scale,
    )
    ids, gates = chosen.split(routing.top_k, dim=1)
    return Routes(ids.int().contiguous(), gates.contiguous())


def combine(y: Tensor, routes: Routes, shared: Tensor | None, shared_gate: Tensor | None) -> Tensor:
    return native.combine(
        y.contiguous(),
        ids=routes.ids.long(),
        gates=routes.gates,
        shared=None if shared is None else shared.contiguous(),
        shared_gate=None if shared_gate is None else shared_gate.contiguous(),
    )


def clamped_swiglu(x: Tensor, alpha: float, limit: float) -> Tensor:
    return native.clamped_swiglu(x.contiguous(), alpha, limit)
