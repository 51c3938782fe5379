"""The recurrent mixers on a GPU, as launches of the Triton kernels in convolution.py and delta_rule.py.

A sequence that starts at position 0 reads nothing of its slot, so an artifact never has to clear one.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from qtool.kernels.gpu.launch import (
    MAX_REGISTERS,
    MIN_TILE,
    Launch,
    count_sequences,
    count_tiles,
    next_power_of_two,
)
from qtool.kernels.interface import DeltaNetWeights
from qtool.kernels.sizes import ceil_div

_CONVOLVED_TOKENS = 16
_CONVOLVED_CHANNELS = 128
_CHUNK = 32  # The delta rule takes a prompt's tokens this many at a time.
_FACTOR_ROWS = 4  # `prepare_chunks` leaves this many numbers for each token.
_STATE_COLUMNS = 16  # With more of them in a program, `scan_chunks` runs out of registers.
_NORMED_HEADS = 4


class ConvolutionShape(NamedTuple):
    """What the convolution is compiled for. `width` is its input's, of which it may read only a part."""

    width: int
    channels: int
    taps: int
    padded_history: int
    gated: bool


class DeltaNetShape(NamedTuple):
    """What the delta rule is compiled for. `width` is the projection's, and `channels` that of q, k and v."""

    width: int
    channels: int
    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    padded_key_dim: int
    padded_value_dim: int


class _Sequences(NamedTuple):
    """A step's positions, starts and slots, in the order in which the kernels take them."""

    positions: Tensor
    starts: Tensor | None
    slots: Tensor | None

    @property
    def number(self) -> int:
        return count_sequences(self.starts, self.slots)

    @property
    def is_decoding(self) -> bool:
        """Every sequence has a token, so with as many tokens as sequences, each has just one."""
        return len(self.positions) == self.number


def _check_input(x: Tensor, positions: Tensor, width: int) -> None:
    """A kernel gets bare pointers, so it would read a tensor of the wrong shape out of bounds."""
    if x.shape != (len(positions), width):
        raise ValueError(f"expected an input of shape {(len(positions), width)}, not {tuple(x.shape)}")


def new_convolution_state(taps: Tensor, slots: int) -> tuple[Tensor, ...]:
    count, channels = taps.shape
    # A single tap remembers nothing, but a tensor without elements would have no address.
    return (taps.new_zeros(slots, max(count - 1, 1), channels, dtype=torch.float32),)


def _convolve(
    x: Tensor, sequences: _Sequences, *, taps: Tensor, bias: Tensor | None, history: Tensor, gated: bool
) -> Tensor:
    tokens, width = x.shape
    count, channels = taps.shape
    shape = ConvolutionShape(
        width=width,
        channels=channels,
        taps=count,
        padded_history=next_power_of_two(history.shape[1]),
        gated=gated,
    )
    if sequences.is_decoding:
        block_tokens = 1
        tiles = tokens
    else:
        block_tokens = max(_CONVOLVED_TOKENS, shape.padded_history)
        tiles = count_tiles(tokens, block_tokens, sequences.number)
    y = x.new_empty(tokens, channels)
    Launch(
        "convolution.convolve",
        grid=(tiles, ceil_div(channels, _CONVOLVED_CHANNELS)),
        arguments=(x, *sequences, taps, bias, history, y, tokens, sequences.number),
        constants={"SHAPE": shape, "BLOCK_TOKENS": block_tokens, "BLOCK_CHANNELS": _CONVOLVED_CHANNELS},
    ).run()
    return y


def short_convolution(
    x: Tensor,
    positions: Tensor,
    taps: Tensor,
    bias: Tensor | None,
    state: Sequence[Tensor],
    sequence_starts: Tensor | None,
    slots: Tensor | None,
) -> Tensor:
    _check_input(x, positions, width=3 * taps.shape[1])
    (history,) = state
    sequences = _Sequences(positions.contiguous(), sequence_starts, slots)
    return _convolve(x.contiguous(), sequences, taps=taps, bias=bias, history=history, gated=True)


def new_delta_net_state(weights: DeltaNetWeights, slots: int) -> tuple[Tensor, ...]:
    (history,) = new_convolution_state(weights.taps, slots)
    return history, history.new_zeros(slots, weights.value_heads, weights.key_dim, weights.value_dim)


def _delta_rule(
    qkv: Tensor,
    x: Tensor,
    sequences: _Sequences,
    *,
    weights: DeltaNetWeights,
    states: Tensor,
    shape: DeltaNetShape,
) -> Tensor:
    """Return each head's output before its norm, in float32."""
    tokens = len(x)
    output = x.new_empty(tokens, shape.value_heads * shape.value_dim, dtype=torch.float32)
    decay = (weights.decay_rates, weights.dt_bias)
    grid = (sequences.number, shape.value_heads, ceil_div(shape.value_dim, _STATE_COLUMNS))
    if sequences.is_decoding:
        Launch(
            "delta_rule.step",
            grid=grid,
            arguments=(qkv, x, sequences.positions, sequences.slots, *decay, states, output),
            constants={"SHAPE": shape, "BLOCK_VALUES": _STATE_COLUMNS},
        ).run()
        return output

    chunks = count_tiles(tokens, _CHUNK, sequences.number)
    solvers = output.new_empty(chunks, shape.value_heads, _CHUNK, _CHUNK)
    scores = output.new_empty(solvers.shape)
    factors = output.new_empty(chunks, shape.value_heads, _FACTOR_ROWS, _CHUNK)
    # By default, tensor cores cut float32 operands to TF32, which keeps as many bits as float16 has.
    constants = {"SHAPE": shape, "CHUNK": _CHUNK, "PRECISION": "ieee" if x.dtype == torch.float32 else None}
    Launch(
        "delta_rule.prepare_chunks",
        grid=(chunks, shape.value_heads),
        arguments=(
            qkv,
            x,
            sequences.positions,
            sequences.starts,
            *decay,
            solvers,
            scores,
            factors,
            tokens,
            sequences.number,
        ),
        constants=constants,
        warps=8,  # With four, sm_120 spills registers.
        max_registers=MAX_REGISTERS,
    ).run()
    Launch(
        "delta_rule.scan_chunks",
        grid=grid,
        arguments=(qkv, *sequences, solvers, scores, factors, states, output, tokens),
        constants={**constants, "BLOCK_VALUES": _STATE_COLUMNS},
        max_registers=MAX_REGISTERS,
    ).run()
    return output


def gated_delta_net(
    x: Tensor,
    positions: Tensor,
    weights: DeltaNetWeights,
    state: Sequence[Tensor],
    sequence_starts: Tensor | None,
    slots: Tensor | None,
) -> Tensor:
    channels = weights.taps.shape[1]
    shape = DeltaNetShape(
        width=channels + weights.value_heads * (weights.value_dim + 2),
        channels=channels,
        key_heads=weights.key_heads,
        value_heads=weights.value_heads,
        key_dim=weights.key_dim,
        value_dim=weights.value_dim,
        padded_key_dim=max(MIN_TILE, next_power_of_two(weights.key_dim)),
        padded_value_dim=max(MIN_TILE, next_power_of_two(weights.value_dim)),
    )
    _check_input(x, positions, shape.width)
    x = x.contiguous()
    history, states = state
    sequences = _Sequences(positions.contiguous(), sequence_starts, slots)
    qkv = _convolve(x, sequences, taps=weights.taps, bias=None, history=history, gated=False)
    output = _delta_rule(qkv, x, sequences, weights=weights, states=states, shape=shape)

    y = x.new_empty(output.shape)
    Launch(
        "delta_rule.gated_norm",
        grid=(len(x), ceil_div(shape.value_heads, _NORMED_HEADS)),
        arguments=(output, x, weights.norm, y, float(weights.eps)),
        constants={"SHAPE": shape, "BLOCK_HEADS": _NORMED_HEADS},
    ).run()
    return y
