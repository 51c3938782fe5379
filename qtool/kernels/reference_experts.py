"""The ops of routed experts in plain torch. `ExtendedOps` says what each computes."""

from collections.abc import Callable

import torch
from torch import Tensor

from qtool.kernels.interface import Routes, Routing

_SMALLEST_SUM = 1e-20


def _best(values: Tensor, count: int) -> Tensor:
    """Return the indices of each row's largest values. Unlike `topk`, this settles ties for the earlier."""
    return values.argsort(dim=-1, descending=True, stable=True)[:, :count]


def _within_best_groups(ranks: Tensor, routing: Routing) -> Tensor:
    by_group = ranks.unflatten(-1, (routing.groups, -1))
    group_ranks = by_group.topk(2).values.sum(-1)
    is_kept = torch.zeros_like(group_ranks, dtype=torch.bool)
    is_kept.scatter_(1, _best(group_ranks, routing.top_groups), True)
    return by_group.masked_fill(~is_kept[..., None], -torch.inf).flatten(1)


def route(logits: Tensor, routing: Routing, choice_bias: Tensor | None) -> Routes:
    scores = logits.float().sigmoid() if routing.sigmoid else logits.float().softmax(-1)
    ranks = scores if choice_bias is None else scores + choice_bias
    if routing.top_groups < routing.groups:
        ranks = _within_best_groups(ranks, routing)
    ids = _best(ranks, routing.top_k)
    gates = scores.gather(1, ids)
    if routing.normalize:
        gates = gates / (gates.sum(-1, keepdim=True) + _SMALLEST_SUM)
    return Routes(ids.int().contiguous(), gates * routing.scale)


def one_expert_at_a_time(
    x: Tensor, routes: Routes, multiply: Callable[[int, Tensor], Tensor], rows: int
) -> Tensor:
    """Do the work of `matmul_experts` by calling `multiply(expert, its inputs)` for each chosen expert.

    This reads the choices on the host, so it waits for a GPU.
    """
    ids = routes.ids.flatten()
    choices_per_row = len(ids) // len(x)
    y = x.new_empty(len(ids), rows)
    by_expert = ids.argsort(stable=True).split(ids.bincount().tolist())
    for expert, choices in enumerate(by_expert):
        if len(choices):
            y[choices] = multiply(expert, x[choices // choices_per_row])
    return y


def combine(y: Tensor, routes: Routes, shared: Tensor | None, shared_gate: Tensor | None) -> Tensor:
    total = (y.unflatten(0, routes.gates.shape) * routes.gates[..., None]).sum(1)
    if shared is not None:
        total += shared if shared_gate is None else shared * shared_gate.float().sigmoid()
    return total.to(y.dtype)


def clamped_swiglu(x: Tensor, alpha: float, limit: float) -> Tensor:
    gate, up = x.chunk(2, -1)
    gate = gate.clamp(max=limit)
    return (up.clamp(-limit, limit) + 1) * gate * torch.sigmoid(alpha * gate)
