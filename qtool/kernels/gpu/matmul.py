# mypy: allow-untyped-defs
"""Triton kernels for y = x W' + bias + residual, where the packed weight W is widened only in registers.

x is [tokens, columns], W is [rows, columns], and y is [tokens, rows]. layout.py packs W, and defines its
`LAYOUT`, slabs and planes. triton_kernel.py launches these kernels. `bias`, `residual` and each of W's
tensors but `data` may be None, and Triton then compiles their code away.
"""

import triton
import triton.language as tl

from qtool.kernels.gpu.dequantize import Matrix, dequantize_plane, load_words
from qtool.kernels.gpu.tiles import byte_tile_sums, store_output, tile_sums, vector_sums


@triton.jit
def _tile_of_program(token_count, BLOCK_TOKENS: tl.constexpr, BLOCK_ROWS: tl.constexpr):
    """Return this program's tokens and rows. Neighbours have the same rows, whose weights then stay in L2."""
    token_tiles = tl.cdiv(token_count, BLOCK_TOKENS)
    tokens = tl.program_id(0) % token_tiles * BLOCK_TOKENS + tl.arange(0, BLOCK_TOKENS)
    rows = tl.program_id(0) // token_tiles * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    return tokens, rows


@triton.jit
def _slabs_of_program(SLABS: tl.constexpr):
    """Return this program's range of slabs. The grid's second axis splits them evenly (split-K)."""
    split = tl.program_id(1)
    split_count = tl.num_programs(1)
    return split * SLABS // split_count, (split + 1) * SLABS // split_count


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
    residual,
    y,
    LAYOUT: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_SLABS: tl.constexpr,
):
    """Multiply one token, by a weight whose groups are whole planes."""
    rows = tl.program_id(0) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    w = Matrix(data, scales, zeros, offsets, super_scales, super_offsets, expert=0)
    sums = vector_sums(x, w, rows, LAYOUT, BLOCK_SLABS)
    tokens = tl.full((BLOCK_ROWS,), 0, tl.int32)
    store_output(sums, bias, residual, y, tokens, rows, token_count=1, ROW_COUNT=LAYOUT.rows)


@triton.jit(do_not_specialize=["token_count"])
def gemm(
    x,
    data,
    scales,
    zeros,
    offsets,
    super_scales,
    super_offsets,
    bias,
    residual,
    y,
    token_count,
    LAYOUT: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
):
    """Multiply a tile of tokens by a tile of rows, on tensor cores.

    With several splits, y is float32 [splits, tokens, rows], for `add_splits`.
    """
    tokens, rows = _tile_of_program(token_count, BLOCK_TOKENS, BLOCK_ROWS)
    first_slab, end_slab = _slabs_of_program(LAYOUT.slabs)
    # Past the end, the last token is read again. Its results are not stored.
    stored_tokens = tl.minimum(tokens, token_count - 1)
    w = Matrix(data, scales, zeros, offsets, super_scales, super_offsets, expert=0)
    sums = tile_sums(x, w, stored_tokens, rows, first_slab, end_slab, LAYOUT)
    y += tl.program_id(1).to(tl.int64) * token_count * LAYOUT.rows
    store_output(sums, bias, residual, y, tokens[None, :], rows[:, None], token_count, LAYOUT.rows)


@triton.jit(do_not_specialize=["token_count"])
def byte_gemm(
    x,
    x_scales,
    data,
    scales,
    bias,
    residual,
    y,
    token_count,
    LAYOUT: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    HAS_FP8: tl.constexpr,
):
    """Multiply int8 by int8, or FP8 by FP8, in the tiles and splits of `gemm`."""
    tokens, rows = _tile_of_program(token_count, BLOCK_TOKENS, BLOCK_ROWS)
    first_slab, end_slab = _slabs_of_program(LAYOUT.slabs)
    stored_tokens = tl.minimum(tokens, token_count - 1)
    w = Matrix(data, scales, zeros=None, offsets=None, super_scales=None, super_offsets=None, expert=0)
    sums = byte_tile_sums(x, x_scales, w, stored_tokens, rows, first_slab, end_slab, LAYOUT, HAS_FP8)
    y += tl.program_id(1).to(tl.int64) * token_count * LAYOUT.rows
    store_output(sums, bias, residual, y, tokens[None, :], rows[:, None], token_count, LAYOUT.rows)


@triton.jit(do_not_specialize=["token_count", "split_count"])
def add_splits(
    partials, bias, residual, y, token_count, split_count, ROW_COUNT: tl.constexpr, BLOCK_ROWS: tl.constexpr
):
    """Add the splits' partial sums in order. Atomic additions would give other bits from run to run."""
    token = tl.program_id(0)
    rows = tl.program_id(1) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    sums = tl.full((BLOCK_ROWS,), 0, tl.float32)
    for split in tl.range(split_count, loop_unroll_factor=4):
        offsets = (split * token_count + token).to(tl.int64) * ROW_COUNT + rows
        sums += tl.load(partials + offsets, mask=rows < ROW_COUNT, other=0)
    # The mask compares vectors, since Triton 3.9's interpreter turns a compared scalar into an integer.
    tokens = tl.broadcast_to(token, rows.shape)
    store_output(sums, bias, residual, y, tokens, rows, token_count, ROW_COUNT)


@triton.jit
def read_rows(ids, data, scales, zeros, offsets, super_scales, super_offsets, y, LAYOUT: tl.constexpr):
    """Dequantize one slab of the row that a token's id names. An id out of range reads the nearest row."""
    token = tl.program_id(0).to(tl.int64)
    slab = tl.program_id(1)
    in_plane = tl.arange(0, LAYOUT.plane_width)
    row = tl.minimum(tl.maximum(tl.load(ids + token), 0), LAYOUT.rows - 1)
    w = Matrix(data, scales, zeros, offsets, super_scales, super_offsets, expert=0)
    words, high_words = load_words(w, slab, row, in_plane, LAYOUT)
    for plane in tl.static_range(tl.constexpr(LAYOUT.planes)):
        columns = slab * LAYOUT.slab_width + plane * LAYOUT.plane_width + in_plane
        weights = dequantize_plane(w, words, high_words, slab, row, in_plane, PLANE=plane, LAYOUT=LAYOUT)
        target = y + token * LAYOUT.columns + columns
        tl.store(target, weights.to(y.dtype.element_ty), mask=columns < LAYOUT.columns)
