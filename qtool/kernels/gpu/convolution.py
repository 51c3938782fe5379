# mypy: allow-untyped-defs
"""The Triton kernel for a causal depthwise convolution that goes on from one step to the next.

    y[t] = bias + sum(weight[i] * x[t - (TAPS - 1) + i] for i in range(TAPS))

`history` is float32 [slots, TAPS - 1, CHANNELS], and holds each sequence's latest inputs, oldest first.
sequences.py says how a step's sequences lie, and what padding is. Padding leaves no trace. `SHAPE` is the
`ConvolutionShape` of recurrent_ops.py, which launches this kernel.
"""

import triton
import triton.language as tl

from qtool.kernels.gpu.ordering import follow_previous
from qtool.kernels.gpu.sequences import count_real_tokens, locate_tile, tokens_of_sequence


@triton.jit
def _load_inputs(x, history, tokens, wanted, first_position, SHAPE: tl.constexpr):
    """Return the inputs of `tokens`, which count from the sequence's first in this step.

    Earlier ones come from the history, and those before position 0 are zero.
    """
    in_step = wanted & (tokens >= 0)
    offsets = tokens.to(tl.int64) * SHAPE.width
    inputs = tl.load(x + offsets, mask=in_step, other=0).to(tl.float32)
    if SHAPE.gated:
        inputs *= tl.load(x + offsets + 2 * SHAPE.channels, mask=in_step, other=0).to(tl.float32)
    in_history = wanted & (tokens < 0) & (first_position + tokens >= 0)
    return inputs + tl.load(history + (tokens + SHAPE.taps - 1) * SHAPE.channels, mask=in_history, other=0)


@triton.jit(do_not_specialize=["step_tokens", "sequence_count"])
def convolve(
    x,
    positions,
    sequence_starts,
    slots,
    weight,
    bias,
    history,
    y,
    step_tokens,
    sequence_count,
    SHAPE: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
    BLOCK_CHANNELS: tl.constexpr,
    DEPENDENT: tl.constexpr = False,
):
    """Convolve a tile of one sequence's tokens. The grid is (tiles of tokens, tiles of channels).

    If `SHAPE.gated`, a row of x is B, C and x side by side, and the result is C * conv(B * x), as in LFM2.
    Otherwise it is silu(conv(x)), as in Gated DeltaNet.

    If BLOCK_TOKENS is 1, every sequence has one token. Otherwise it is at least TAPS - 1. Either way, only a
    sequence's first tile reads the history. That program also writes the new one, and so races with no other.
    """
    follow_previous(DEPENDENT)
    if BLOCK_TOKENS == 1:
        sequence = tl.program_id(0)
        first_token, token_count = tokens_of_sequence(sequence, sequence_starts, step_tokens)
        first_row = tl.full((), 0, tl.int32)
    else:
        sequence, first_token, token_count, first_row = locate_tile(
            tl.program_id(0), sequence_starts, sequence_count, step_tokens, BLOCK_TOKENS
        )
    if first_row >= token_count:
        return
    channels = tl.program_id(1) * BLOCK_CHANNELS + tl.arange(0, BLOCK_CHANNELS)[None, :]
    in_row = channels < SHAPE.channels
    x += first_token.to(tl.int64) * SHAPE.width + channels
    history += channels
    if slots is not None:
        history += tl.load(slots + sequence) * ((SHAPE.taps - 1) * SHAPE.channels)
    first_position = tl.load(positions + first_token)

    tokens = first_row + tl.arange(0, BLOCK_TOKENS)[:, None]
    in_tile = (tokens < token_count) & in_row
    sums = tl.full((BLOCK_TOKENS, BLOCK_CHANNELS), 0, tl.float32)
    for tap in tl.static_range(tl.constexpr(SHAPE.taps)):
        inputs = _load_inputs(x, history, tokens + (tap + 1 - SHAPE.taps), in_tile, first_position, SHAPE)
        sums += inputs * tl.load(weight + tap * SHAPE.channels + channels, mask=in_row, other=0).to(
            tl.float32
        )
    if bias is not None:
        sums += tl.load(bias + channels, mask=in_row, other=0).to(tl.float32)
    if SHAPE.gated:
        gates = x + tokens.to(tl.int64) * SHAPE.width + SHAPE.channels
        sums *= tl.load(gates, mask=in_tile, other=0).to(tl.float32)
    else:
        sums *= tl.sigmoid(sums)
    targets = y + (first_token + tokens).to(tl.int64) * SHAPE.channels + channels
    tl.store(targets, sums.to(y.dtype.element_ty), mask=in_tile)

    # A sequence of padding alone may name a slot that another sequence is using.
    if first_row == 0 and first_position >= 0:
        places = tl.arange(0, SHAPE.padded_history)[:, None]
        in_history = (places < SHAPE.taps - 1) & in_row
        latest = count_real_tokens(positions + first_token, token_count) - (SHAPE.taps - 1) + places
        new_history = _load_inputs(x, history, latest, in_history, first_position, SHAPE)
        tl.debug_barrier()  # Every thread must have read the old history before any overwrites it.
        tl.store(history + places * SHAPE.channels, new_history, mask=in_history)
