# mypy: allow-untyped-defs
"""Triton kernels for y = x W' + bias + residual, where the packed weight W is widened only in registers.

x is [tokens, columns], W is [rows, columns], and y is [tokens, rows]. layout.py packs W, and defines its
`LAYOUT`, slabs and planes. triton_kernel.py launches these kernels. `bias`, `residual` and each of W's
tensors but `data` may be None, and Triton then compiles their code away.

With `gains`, x stands for its RMS norm with that weight. The division by the RMS is left until the sums are
made. epilogue.py says what a GATE is.
"""

import triton
import triton.language as tl

from qtool.kernels.gpu.dequantize import Matrix, dequantize_plane, load_words
from qtool.kernels.gpu.epilogue import Output, Splits, finish_split, normalized, store_output, sum_of_splits
from qtool.kernels.gpu.ordering import follow_previous
from qtool.kernels.gpu.tiles import byte_tile_sums, sums_of_squares, tile_sums, vector_sums


@triton.jit
def _tile_of_program(token_count, BLOCK_TOKENS: tl.constexpr, BLOCK_ROWS: tl.constexpr):
    """Return this program's tokens and first row. Neighbours have the same rows, which then stay in L2."""
    token_tiles = tl.cdiv(token_count, BLOCK_TOKENS)
    tokens = tl.program_id(0) % token_tiles * BLOCK_TOKENS + tl.arange(0, BLOCK_TOKENS)
    return tokens, tl.program_id(0) // token_tiles * BLOCK_ROWS


@triton.jit
def _slabs_of_program(SLABS: tl.constexpr):
    """Return this program's range of slabs. The grid's second axis splits them evenly (split-K)."""
    split = tl.program_id(1)
    split_count = tl.num_programs(1)
    return split * SLABS // split_count, (split + 1) * SLABS // split_count


@triton.jit
def gemv(
    x,
    gains,
    data,
    scales,
    zeros,
    offsets,
    super_scales,
    super_offsets,
    bias,
    residual,
    y,
    eps,
    LAYOUT: tl.constexpr,
    GATE: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_SLABS: tl.constexpr,
    DEPENDENT: tl.constexpr = False,
):
    """Multiply one token, by a weight whose groups are whole planes."""
    follow_previous(DEPENDENT)
    first_row = tl.program_id(0) * BLOCK_ROWS
    tokens = tl.arange(0, 1)
    w = Matrix(data, scales, zeros, offsets, super_scales, super_offsets, expert=0)
    sums = vector_sums(x, w, first_row + tl.arange(0, BLOCK_ROWS), LAYOUT, BLOCK_SLABS, gains)[:, None]
    if gains is not None:
        sums = normalized(sums, sums_of_squares(x, tokens, 1, 0, LAYOUT.slabs, LAYOUT), eps, LAYOUT.columns)
    store_output(sums, Output(y, bias, residual, token_count=1), tokens, first_row, LAYOUT.rows, GATE)


@triton.jit(do_not_specialize=["token_count"])
def gemm(
    x,
    gains,
    data,
    scales,
    zeros,
    offsets,
    super_scales,
    super_offsets,
    split_squares,
    bias,
    residual,
    y,
    partials,
    arrivals,
    token_count,
    eps,
    LAYOUT: tl.constexpr,
    GATE: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    DEPENDENT: tl.constexpr = False,
):
    """Multiply a tile of tokens by a tile of rows, on tensor cores.

    With several splits, `partials` and `split_squares` are those of a `Splits`. Unless `arrivals` has a
    counter for each tile, `add_splits` must then make y.
    """
    follow_previous(DEPENDENT)
    tokens, first_row = _tile_of_program(token_count, BLOCK_TOKENS, BLOCK_ROWS)
    rows = first_row + tl.arange(0, BLOCK_ROWS)
    first_slab, end_slab = _slabs_of_program(LAYOUT.slabs)
    # Past the end, the last token is read again. Its results are not stored.
    stored_tokens = tl.minimum(tokens, token_count - 1)
    w = Matrix(data, scales, zeros, offsets, super_scales, super_offsets, expert=0)
    sums = tile_sums(x, w, stored_tokens, rows, first_slab, end_slab, LAYOUT, gains)
    if gains is not None:
        squares = sums_of_squares(x, tokens, token_count, first_slab, end_slab, LAYOUT)
        if partials is None:
            sums = normalized(sums, squares, eps, LAYOUT.columns)
        else:
            place = first_row // BLOCK_ROWS * tl.num_programs(1) + tl.program_id(1)
            tl.store(split_squares + place * token_count + tokens, squares, mask=tokens < token_count)

    output = Output(y, bias, residual, token_count)
    if partials is None:
        store_output(sums, output, tokens, first_row, LAYOUT.rows, GATE)
    else:
        splits = Splits(partials, split_squares, tl.num_programs(1))
        finish_split(sums, output, splits, arrivals, tokens, first_row, eps, LAYOUT, GATE)


@triton.jit(do_not_specialize=["token_count"])
def byte_gemm(
    x,
    x_scales,
    data,
    scales,
    bias,
    residual,
    y,
    partials,
    arrivals,
    token_count,
    LAYOUT: tl.constexpr,
    GATE: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    HAS_FP8: tl.constexpr,
    DEPENDENT: tl.constexpr = False,
):
    """Multiply int8 by int8, or FP8 by FP8, in the tiles and splits of `gemm`."""
    follow_previous(DEPENDENT)
    tokens, first_row = _tile_of_program(token_count, BLOCK_TOKENS, BLOCK_ROWS)
    rows = first_row + tl.arange(0, BLOCK_ROWS)
    first_slab, end_slab = _slabs_of_program(LAYOUT.slabs)
    stored_tokens = tl.minimum(tokens, token_count - 1)
    w = Matrix(data, scales, zeros=None, offsets=None, super_scales=None, super_offsets=None, expert=0)
    sums = byte_tile_sums(x, x_scales, w, stored_tokens, rows, first_slab, end_slab, LAYOUT, HAS_FP8)
    output = Output(y, bias, residual, token_count)
    if partials is None:
        store_output(sums, output, tokens, first_row, LAYOUT.rows, GATE)
    else:
        splits = Splits(partials, None, tl.num_programs(1))
        finish_split(sums, output, splits, arrivals, tokens, first_row, 0.0, LAYOUT, GATE)


@triton.jit(do_not_specialize=["token_count", "split_count"])
def add_splits(
    partials,
    split_squares,
    bias,
    residual,
    y,
    token_count,
    split_count,
    eps,
    LAYOUT: tl.constexpr,
    GATE: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    DEPENDENT: tl.constexpr = False,
):
    """Make y from what the splits of a product have left. The grid is (tokens, blocks of rows)."""
    follow_previous(DEPENDENT)
    tokens = tl.program_id(0) + tl.arange(0, 1)
    first_row = tl.program_id(1) * BLOCK_ROWS
    splits = Splits(partials, split_squares, split_count)
    # Every tile of rows has left the same squares, so the first one's serve.
    sums = sum_of_splits(splits, tokens, first_row, 0, token_count, eps, BLOCK_ROWS, LAYOUT)
    store_output(sums, Output(y, bias, residual, token_count), tokens, first_row, LAYOUT.rows, GATE)


@triton.jit
def read_rows(
    ids,
    data,
    scales,
    zeros,
    offsets,
    super_scales,
    super_offsets,
    y,
    LAYOUT: tl.constexpr,
    DEPENDENT: tl.constexpr = False,
):
    """Dequantize one slab of the row that a token's id names. An id out of range reads the nearest row."""
    follow_previous(DEPENDENT)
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
