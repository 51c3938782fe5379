"""The ops around the experts' products on a GPU, as launches of the Triton kernels in routing.py."""

from typing import NamedTuple

import torch
from torch import Tensor

from qtool.kernels.gpu.launch import Launch, next_power_of_two
from qtool.kernels.interface import Routes, Routing
from qtool.kernels.sizes import ceil_div

_SORT_BLOCK = 1024
_COMBINE_BLOCK = 512


class Grouping(NamedTuple):
    """The choices sorted by expert, as int32. Those of expert e are order[starts[e] : starts[e + 1]]."""

    order: Tensor
    starts: Tensor


def is_worth_grouping(ids: Tensor, experts: int) -> bool:
    """With fewer choices than experts, few tokens share one, and each choice reads its expert by itself."""
    return len(ids) > 1 and ids.numel() >= experts


def group_choices(ids: Tensor, experts: int) -> Grouping:
    grouping = Grouping(order=ids.new_empty(ids.numel()), starts=ids.new_empty(experts + 1))
    Launch(
        "routing.sort_choices",
        grid=(experts,),
        arguments=(ids, grouping.order, grouping.starts, ids.numel()),
        constants={"BLOCK": _SORT_BLOCK},
    ).run()
    return grouping


def route(logits: Tensor, routing: Routing, choice_bias: Tensor | None) -> Routes:
    tokens, experts = logits.shape
    if routing.top_k > experts or experts % routing.groups:
        raise ValueError(f"{routing} does not fit {experts} experts")
    ids = logits.new_empty(tokens, routing.top_k, dtype=torch.int32)
    gates = logits.new_empty(tokens, routing.top_k, dtype=torch.float32)
    Launch(
        "routing.route",
        grid=(tokens,),
        arguments=(logits.contiguous(), choice_bias, ids, gates),
        constants={
            "ROUTING": routing,
            "EXPERTS": experts,
            "BLOCK_GROUPS": next_power_of_two(routing.groups),
            "BLOCK_MEMBERS": next_power_of_two(experts // routing.groups),
            "BLOCK_CHOICES": next_power_of_two(routing.top_k),
        },
        warps=1,  # One warp finds a maximum without shared memory.
    ).run()
    # Both of the experts' products use this one grouping.
    return Routes(ids, gates, group_choices(ids, experts) if is_worth_grouping(ids, experts) else None)


def combine(y: Tensor, routes: Routes, shared: Tensor | None, shared_gate: Tensor | None) -> Tensor:
    tokens, top_k = routes.gates.shape
    width = y.shape[1]
    # A kernel gets bare pointers, so it would read a tensor of the wrong shape out of bounds.
    for given, shape in ((y, (tokens * top_k, width)), (shared, (tokens, width)), (shared_gate, (tokens, 1))):
        if given is not None and (given.shape != shape or not given.is_contiguous()):
            raise ValueError(f"expected a contiguous tensor of shape {shape}, not {tuple(given.shape)}")
    output = y.new_empty(tokens, width)
    Launch(
        "routing.combine",
        grid=(tokens, ceil_div(width, _COMBINE_BLOCK)),
        arguments=(y, routes.gates, shared, shared_gate, output),
        constants={"WIDTH": width, "TOP_K": top_k, "BLOCK": _COMBINE_BLOCK},
    ).run()
    return output
