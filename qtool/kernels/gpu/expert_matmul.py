# mypy: allow-untyped-defs
"""Triton kernels that multiply tokens by the experts which they chose.

Each expert's matrix is packed as for matmul.py, and their tensors lie one after another. A choice is one
token's choice of one expert: choice c has the expert ids[c], reads row c // CHOICES_PER_INPUT of x, and
writes row c of y. `bias` is [experts, rows], or None. Only the weights of chosen experts are read.
"""

import triton
import triton.language as tl

from qtool.kernels.gpu.sequences import locate_tile
from qtool.kernels.gpu.tiles import byte_tile_sums, store_output, tile_sums, vector_sums


@triton.jit
def _expert_offsets(expert, LAYOUT: tl.constexpr, SLAB_ELEMENTS: tl.constexpr):
    """Return where an expert's data and its scales begin. A row of a slab is SLAB_ELEMENTS of the data."""
    GROUPS: tl.constexpr = (LAYOUT.slabs * LAYOUT.slab_width + LAYOUT.group_size - 1) // LAYOUT.group_size
    rows_before = expert.to(tl.int64) * LAYOUT.padded_rows
    return rows_before * (LAYOUT.slabs * SLAB_ELEMENTS), rows_before * GROUPS


@triton.jit
def gemv(
    x,
    data,
    scales,
    zeros,
    bias,
    ids,
    y,
    LAYOUT: tl.constexpr,
    CHOICES_PER_INPUT: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_SLABS: tl.constexpr,
):
    """Multiply each choice by itself. The grid is (tiles of rows, choices)."""
    rows = tl.program_id(0) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    choice = tl.program_id(1)
    expert = tl.load(ids + choice)
    data_offset, scales_offset = _expert_offsets(expert, LAYOUT, LAYOUT.plane_width)
    data += data_offset
    if scales is not None:
        scales += scales_offset
    if zeros is not None:
        zeros += scales_offset
    if bias is not None:
        bias += expert * LAYOUT.rows

    x += choice // CHOICES_PER_INPUT * LAYOUT.columns
    y += choice * LAYOUT.rows
    sums = vector_sums(x, data, scales, zeros, rows, LAYOUT, BLOCK_SLABS)
    tokens = tl.full((BLOCK_ROWS,), 0, tl.int32)
    store_output(sums, bias, None, y, tokens, rows, token_count=1, ROW_COUNT=LAYOUT.rows)


@triton.jit(do_not_specialize=["choice_count"])
def gemm(
    x,
    x_scales,
    data,
    scales,
    zeros,
    bias,
    order,
    starts,
    y,
    choice_count,
    LAYOUT: tl.constexpr,
    EXPERTS: tl.constexpr,
    CHOICES_PER_INPUT: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    HAS_FP8: tl.constexpr,
):
    """Multiply a tile of one expert's choices by a tile of its rows. With `x_scales`, both sides are bytes.

    The grid is (tiles of choices, tiles of rows). In the `order` of routing.py, the experts' choices lie end
    to end as the tokens of sequences do, and are cut into tiles in the same way.
    """
    expert, start, count, first = locate_tile(tl.program_id(0), starts, EXPERTS, choice_count, BLOCK_TOKENS)
    if first >= count:
        return
    SLAB_ELEMENTS: tl.constexpr = LAYOUT.plane_width if x_scales is None else LAYOUT.slab_width
    data_offset, scales_offset = _expert_offsets(expert, LAYOUT, SLAB_ELEMENTS)
    data += data_offset
    if scales is not None:
        scales += scales_offset
    if zeros is not None:
        zeros += scales_offset
    if bias is not None:
        bias += expert * LAYOUT.rows

    ranks = first + tl.arange(0, BLOCK_TOKENS)
    # Past the end, the expert's last choice is read again. Its results are not stored.
    choices = tl.load(order + start + tl.minimum(ranks, count - 1))
    tokens = choices // CHOICES_PER_INPUT
    rows = tl.program_id(1) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    if x_scales is None:
        sums = tile_sums(x, data, scales, zeros, tokens, rows, 0, LAYOUT.slabs, LAYOUT)
    else:
        sums = byte_tile_sums(x, x_scales, data, scales, tokens, rows, 0, LAYOUT.slabs, LAYOUT, HAS_FP8)
    targets = tl.where(ranks < count, choices, choice_count)
    store_output(sums, bias, None, y, targets[None, :], rows[:, None], choice_count, LAYOUT.rows)
