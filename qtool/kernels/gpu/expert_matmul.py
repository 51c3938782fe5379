# mypy: allow-untyped-defs
"""Triton kernels that multiply tokens by the experts which they chose.

Each expert's matrix is packed as for matmul.py, and their tensors lie one after another. A choice is one
token's choice of one expert: choice c has the expert ids[c], reads row c // CHOICES_PER_INPUT of x, and
writes row c of y. `bias` is [experts, rows], or None. Only the weights of chosen experts are read.
epilogue.py says what a GATE is.
"""

import triton
import triton.language as tl

from qtool.kernels.gpu.dequantize import Matrix
from qtool.kernels.gpu.epilogue import Output, store_output
from qtool.kernels.gpu.ordering import follow_previous
from qtool.kernels.gpu.sequences import locate_tile
from qtool.kernels.gpu.tiles import byte_tile_sums, tile_sums, vector_sums


@triton.jit
def gemv(
    x,
    data,
    scales,
    zeros,
    offsets,
    super_scales,
    super_offsets,
    bias,
    ids,
    y,
    LAYOUT: tl.constexpr,
    GATE: tl.constexpr,
    CHOICES_PER_INPUT: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_SLABS: tl.constexpr,
    DEPENDENT: tl.constexpr = False,
):
    """Multiply each choice by itself. The grid is (tiles of rows, choices)."""
    follow_previous(DEPENDENT)
    first_row = tl.program_id(0) * BLOCK_ROWS
    choice = tl.program_id(1)
    expert = tl.load(ids + choice)
    w = Matrix(data, scales, zeros, offsets, super_scales, super_offsets, expert=expert.to(tl.int64))
    if bias is not None:
        bias += expert * LAYOUT.rows

    x += choice // CHOICES_PER_INPUT * LAYOUT.columns
    sums = vector_sums(x, w, first_row + tl.arange(0, BLOCK_ROWS), LAYOUT, BLOCK_SLABS)[:, None]
    output = Output(y, bias, None, token_count=tl.num_programs(1))
    store_output(sums, output, choice + tl.arange(0, 1), first_row, LAYOUT.rows, GATE)


@triton.jit(do_not_specialize=["choice_count"])
def gemm(
    x,
    x_scales,
    data,
    scales,
    zeros,
    offsets,
    super_scales,
    super_offsets,
    bias,
    order,
    starts,
    y,
    choice_count,
    LAYOUT: tl.constexpr,
    GATE: tl.constexpr,
    EXPERTS: tl.constexpr,
    CHOICES_PER_INPUT: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    HAS_FP8: tl.constexpr,
    DEPENDENT: tl.constexpr = False,
):
    """Multiply a tile of one expert's choices by a tile of its rows. With `x_scales`, both sides are bytes.

    The grid is (tiles of choices, tiles of rows). In the `order` of routing.py, the experts' choices lie end
    to end as the tokens of sequences do, and are cut into tiles in the same way.
    """
    follow_previous(DEPENDENT)
    expert, start, count, first = locate_tile(tl.program_id(0), starts, EXPERTS, choice_count, BLOCK_TOKENS)
    if first >= count:
        return
    w = Matrix(data, scales, zeros, offsets, super_scales, super_offsets, expert=expert.to(tl.int64))
    if bias is not None:
        bias += expert * LAYOUT.rows

    ranks = first + tl.arange(0, BLOCK_TOKENS)
    # Past the end, the expert's last choice is read again. Its results are not stored.
    choices = tl.load(order + start + tl.minimum(ranks, count - 1))
    tokens = choices // CHOICES_PER_INPUT
    first_row = tl.program_id(1) * BLOCK_ROWS
    rows = first_row + tl.arange(0, BLOCK_ROWS)
    if x_scales is None:
        sums = tile_sums(x, w, tokens, rows, 0, LAYOUT.slabs, LAYOUT)
    else:
        sums = byte_tile_sums(x, x_scales, w, tokens, rows, 0, LAYOUT.slabs, LAYOUT, HAS_FP8)
    targets = tl.where(ranks < count, choices, choice_count)
    store_output(sums, Output(y, bias, None, choice_count), targets, first_row, LAYOUT.rows, GATE)
