# mypy: allow-untyped-defs
"""Triton kernels that choose each token's experts, sort the choices by expert, and sum the experts' outputs.

A choice is one token's choice of one expert. Token t has the choices from t * top_k on. They never leave the
device, so a CUDA graph can hold these launches. expert_ops.py makes them.
"""

import triton
import triton.language as tl

from qtool.kernels.gpu.ordering import follow_previous

_SMALLEST_SUM = tl.constexpr(1e-20)
_NOWHERE = tl.constexpr(1 << 30)


@triton.jit
def _best(ranks, indices, is_open, axis: tl.constexpr):
    """Return the highest open rank along an axis, and the lowest index that has it."""
    highest = tl.max(tl.where(is_open, ranks, -float("inf")), axis, keep_dims=True)
    index = tl.min(tl.where(is_open & (ranks == highest), indices, _NOWHERE), axis, keep_dims=True)
    return highest, index


@triton.jit
def _in_best_groups(ranks, experts, exists, groups, ROUTING: tl.constexpr):
    """Return [groups, 1], which says whether each is among the best, by the sum of its two best ranks."""
    first, first_expert = _best(ranks, experts, exists, axis=1)
    second, _second_expert = _best(ranks, experts, exists & (experts != first_expert), axis=1)
    group_ranks = first + second
    is_open = groups < ROUTING.groups
    for _ in range(ROUTING.top_groups):
        _rank, group = _best(group_ranks, groups, is_open, axis=0)
        is_open &= groups != group
    return ~is_open


@triton.jit
def route(
    logits,
    choice_bias,
    ids,
    gates,
    ROUTING: tl.constexpr,
    EXPERTS: tl.constexpr,
    BLOCK_GROUPS: tl.constexpr,
    BLOCK_MEMBERS: tl.constexpr,
    BLOCK_CHOICES: tl.constexpr,
    DEPENDENT: tl.constexpr = False,
):
    """Choose one token's experts, as `ExtendedOps.route` says. They lie in a block [groups, members]."""
    follow_previous(DEPENDENT)
    MEMBERS: tl.constexpr = EXPERTS // ROUTING.groups
    token = tl.program_id(0).to(tl.int64)
    groups = tl.arange(0, BLOCK_GROUPS)[:, None]
    members = tl.arange(0, BLOCK_MEMBERS)[None, :]
    experts = groups * MEMBERS + members
    exists = (groups < ROUTING.groups) & (members < MEMBERS)

    values = tl.load(logits + token * EXPERTS + experts, mask=exists, other=-float("inf")).to(tl.float32)
    if ROUTING.sigmoid:
        scores = tl.sigmoid(values)
    else:
        scores = tl.exp(values - tl.max(values))
        scores /= tl.sum(scores)
    ranks = scores
    if choice_bias is not None:
        ranks += tl.load(choice_bias + experts, mask=exists, other=0)
    # An id becomes an address, so even a token of NaNs must choose real experts. Its gates stay NaN.
    ranks = tl.where(ranks != ranks, float("inf"), ranks)
    is_open = exists
    if ROUTING.top_groups < ROUTING.groups:
        ranks = tl.where(_in_best_groups(ranks, experts, exists, groups, ROUTING), ranks, -float("inf"))

    places = tl.arange(0, BLOCK_CHOICES)
    chosen = tl.full((BLOCK_CHOICES,), 0, tl.int32)
    chosen_scores = tl.full((BLOCK_CHOICES,), 0, tl.float32)
    for place in range(ROUTING.top_k):
        highest = tl.max(tl.where(is_open, ranks, -float("inf")))
        expert = tl.min(tl.where(is_open & (ranks == highest), experts, _NOWHERE))
        is_chosen = is_open & (experts == expert)
        is_open &= ~is_chosen
        chosen = tl.where(places == place, expert, chosen)
        chosen_scores = tl.where(places == place, tl.sum(tl.where(is_chosen, scores, 0.0)), chosen_scores)

    if ROUTING.normalize:
        chosen_scores /= tl.sum(chosen_scores) + _SMALLEST_SUM
    choices = token * ROUTING.top_k + places
    tl.store(ids + choices, chosen, mask=places < ROUTING.top_k)
    tl.store(gates + choices, chosen_scores * ROUTING.scale, mask=places < ROUTING.top_k)


@triton.jit(do_not_specialize=["choice_count"])
def sort_choices(ids, order, starts, choice_count, BLOCK: tl.constexpr, DEPENDENT: tl.constexpr = False):
    """List the choices by expert: those of expert e are order[starts[e] : starts[e + 1]].

    It is a counting sort, with a program for each expert. That needs no atomics, so every run has one order.
    """
    follow_previous(DEPENDENT)
    expert = tl.program_id(0)
    end = tl.full((), 0, tl.int32)
    for first in range(0, choice_count, BLOCK):
        choices = first + tl.arange(0, BLOCK)
        chosen = tl.load(ids + choices, mask=choices < choice_count, other=expert)
        end += tl.sum((chosen < expert).to(tl.int32))
    tl.store(starts + expert, end)

    for first in range(0, choice_count, BLOCK):
        choices = first + tl.arange(0, BLOCK)
        is_own = tl.load(ids + choices, mask=choices < choice_count, other=-1) == expert
        tl.store(order + end + tl.cumsum(is_own.to(tl.int32), 0) - 1, choices, mask=is_own)
        end += tl.sum(is_own.to(tl.int32))
    if expert == tl.num_programs(0) - 1:
        tl.store(starts + expert + 1, end)


@triton.jit
def combine(
    y,
    gates,
    shared,
    shared_gate,
    output,
    WIDTH: tl.constexpr,
    TOP_K: tl.constexpr,
    BLOCK: tl.constexpr,
    DEPENDENT: tl.constexpr = False,
):
    """Add a token's rows of y times their gates, and then `shared` times the sigmoid of `shared_gate`."""
    follow_previous(DEPENDENT)
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    in_row = columns < WIDTH
    sums = tl.full((BLOCK,), 0, tl.float32)
    for place in tl.static_range(TOP_K):
        choice = token * TOP_K + place
        sums += tl.load(y + choice * WIDTH + columns, mask=in_row, other=0).to(tl.float32) * tl.load(
            gates + choice
        )
    if shared is not None:
        values = tl.load(shared + token * WIDTH + columns, mask=in_row, other=0).to(tl.float32)
        if shared_gate is not None:
            values *= tl.sigmoid(tl.load(shared_gate + token).to(tl.float32))
        sums += values
    tl.store(output + token * WIDTH + columns, sums.to(output.dtype.element_ty), mask=in_row)
