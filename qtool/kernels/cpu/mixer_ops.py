"""The ops of csrc/mixer_ops.cpp: their schemas, and the functions that give them the form of `ExtendedOps`.

csrc/mixer_kernels.h describes the layouts of their states.
"""

import functools
from collections.abc import Callable, Sequence
from itertools import pairwise

import torch
from torch import Tensor

from qtool.kernels.cpu.schemas import define
from qtool.kernels.interface import PLAIN_ATTENTION, AttentionExtras, DeltaNetWeights, Feature
from qtool.kernels.sizes import round_up

FEATURES: frozenset[Feature] = frozenset(
    {
        "attention gate",
        "attention sinks",
        "wide norms",
        "value norm",
        "borrowed cache",
        "query growth",
        "delta net",
        "short convolution",
    }
)

PANEL = 16  # This many rows are stored side by side. csrc/basics.h has the same number.

_cached_attention = define(
    "cached_attention",
    "Tensor qkv, Tensor input_pos, Tensor rope, Tensor cache, Tensor? q_norm, Tensor? k_norm, "
    "int heads, int kv_heads, int window, float eps, Tensor? kv_scales, float softcap, int gated, "
    "Tensor? sinks, int wide_norms, int value_norm, int borrows, float growth, int growth_length",
    lambda call: (call.qkv.shape[0], call.heads * call.rope.shape[1]),
)
_short_convolution = define(
    "short_convolution",
    "Tensor x, Tensor positions, Tensor state, Tensor taps, Tensor? bias",
    lambda call: (call.x.shape[0], call.taps.shape[1]),
)
_delta_net = define(
    "delta_net",
    "Tensor x, Tensor positions, Tensor state, int key_heads, int value_heads, int key_dim, int value_dim, "
    "Tensor taps, Tensor decay_rates, Tensor dt_bias, Tensor norm, float eps",
    lambda call: (call.x.shape[0], call.value_heads * call.value_dim),
)


def attention(
    qkv: Tensor,
    input_pos: Tensor,
    rope: Tensor,
    cache: Tensor,
    q_norm: Tensor | None,
    k_norm: Tensor | None,
    heads: int,
    kv_heads: int,
    window: int,
    eps: float,
    kv_scales: Tensor | None = None,
    softcap: float = 0.0,
    extras: AttentionExtras = PLAIN_ATTENTION,
) -> Tensor:
    growth, growth_length = extras.query_growth or (0.0, 0)
    return _cached_attention(
        qkv,
        input_pos,
        rope=rope,
        cache=cache,
        q_norm=q_norm,
        k_norm=k_norm,
        heads=heads,
        kv_heads=kv_heads,
        window=window,
        eps=eps,
        kv_scales=kv_scales,
        softcap=softcap,
        gated=int(extras.gated),
        sinks=extras.sinks,
        wide_norms=int(extras.wide_norms),
        value_norm=int(extras.value_norm),
        borrows=int(extras.borrows),
        growth=growth,
        growth_length=growth_length,
    )


def _run_each_sequence(
    op: Callable[[Tensor, Tensor, Tensor], Tensor],
    x: Tensor,
    *,
    positions: Tensor,
    state: Sequence[Tensor],
    sequence_starts: Tensor | None,
    slots: Tensor | None,
) -> Tensor:
    """Call op(rows, positions, one slot's state) for each sequence of a step."""
    [memory] = state
    if sequence_starts is None or slots is None:
        return op(x.contiguous(), positions, memory[0])
    rows = [slice(start, stop) for start, stop in pairwise(sequence_starts.tolist())]
    outputs = [
        op(x[own].contiguous(), positions[own], memory[slot])
        for own, slot in zip(rows, slots.tolist(), strict=True)
    ]
    return torch.cat(outputs)


def _history_floats(taps: Tensor) -> int:
    tap_count, channels = taps.shape
    return max(tap_count - 1, 1) * channels


def new_convolution_state(taps: Tensor, slots: int) -> tuple[Tensor, ...]:
    return (taps.new_zeros(slots, _history_floats(taps)),)


def short_convolution(
    x: Tensor,
    positions: Tensor,
    taps: Tensor,
    bias: Tensor | None,
    state: Sequence[Tensor],
    sequence_starts: Tensor | None,
    slots: Tensor | None,
) -> Tensor:
    op = functools.partial(_short_convolution, taps=taps, bias=bias)
    return _run_each_sequence(
        op, x, positions=positions, state=state, sequence_starts=sequence_starts, slots=slots
    )


def new_delta_net_state(weights: DeltaNetWeights, slots: int) -> tuple[Tensor, ...]:
    matrix_floats = weights.value_heads * weights.key_dim * round_up(weights.value_dim, PANEL)
    return (weights.taps.new_zeros(slots, matrix_floats + _history_floats(weights.taps)),)


def gated_delta_net(
    x: Tensor,
    positions: Tensor,
    weights: DeltaNetWeights,
    state: Sequence[Tensor],
    sequence_starts: Tensor | None,
    slots: Tensor | None,
) -> Tensor:
    op = functools.partial(_delta_net, **weights._asdict())
    return _run_each_sequence(
        op, x, positions=positions, state=state, sequence_starts=sequence_starts, slots=slots
    )
