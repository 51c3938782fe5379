# mypy: allow-untyped-defs
"""Triton helpers that turn a product's float32 sums into its output.

`sums` is [rows, tokens], for the rows from `first_row` on and the vector `tokens`. Rows and tokens past the
end are not stored.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from qtool.kernels.gpu.numbers import gated
from qtool.kernels.gpu.ordering import arrives_last, load_from_others


class Output(NamedTuple):
    """Pointers to a product's result and to what is added to it, which may be None."""

    y: Any
    bias: Any
    residual: Any
    token_count: Any


class Splits(NamedTuple):
    """Pointers to what the programs that share a tile leave for the one that adds them up.

    `partials` is [splits, tokens, rows]. With a norm, `squares` is [tiles of rows, splits, tokens].
    """

    partials: Any
    squares: Any
    split_count: Any


@triton.jit
def store_output(sums, output, tokens, first_row, ROW_COUNT: tl.constexpr, GATE: tl.constexpr = None):
    """y[tokens, rows] = sums + bias + residual, rounded once.

    With a GATE, each gate's row is followed by its up's, and y holds their activation, which is half as wide.
    """
    BLOCK_ROWS: tl.constexpr = sums.shape[0]
    rows = first_row + tl.arange(0, BLOCK_ROWS)[:, None]
    if output.bias is not None:
        sums += tl.load(output.bias + rows, mask=rows < ROW_COUNT, other=0).to(tl.float32)
    if GATE is not None:
        pairs = tl.reshape(sums, (BLOCK_ROWS // 2, 2, tokens.shape[0]))
        gate, up = tl.split(tl.permute(pairs, (0, 2, 1)))
        sums = gated(gate, up, GELU=GATE == "geglu")
        rows = tl.multiple_of(first_row // 2, BLOCK_ROWS // 2) + tl.arange(0, BLOCK_ROWS // 2)[:, None]

    WIDTH: tl.constexpr = ROW_COUNT if GATE is None else ROW_COUNT // 2
    offsets = tokens.to(tl.int64)[None, :] * WIDTH + rows
    in_output = (tokens[None, :] < output.token_count) & (rows < WIDTH)
    if output.residual is not None:
        sums += tl.load(output.residual + offsets, mask=in_output, other=0).to(tl.float32)
    tl.store(output.y + offsets, sums.to(output.y.dtype.element_ty), mask=in_output)


@triton.jit
def normalized(sums, squares, eps, COLUMNS: tl.constexpr):
    """Divide each token's sums by the RMS of its input, whose sum of squares is given."""
    return sums * tl.rsqrt(squares / COLUMNS + eps)[None, :]


@triton.jit
def sum_of_splits(
    splits, tokens, first_row, row_tile, token_count, eps, BLOCK_ROWS: tl.constexpr, LAYOUT: tl.constexpr
):
    """Add the splits' sums in order. Atomic additions would give other bits from run to run."""
    rows = first_row + tl.arange(0, BLOCK_ROWS)[:, None]
    exists = tokens < token_count
    sums = tl.full((BLOCK_ROWS, tokens.shape[0]), 0, tl.float32)
    squares = tl.full(tokens.shape, 0, tl.float32)
    for split in tl.range(splits.split_count, loop_unroll_factor=4):
        offsets = (split * token_count + tokens).to(tl.int64)[None, :] * LAYOUT.rows + rows
        sums += load_from_others(splits.partials + offsets, exists[None, :] & (rows < LAYOUT.rows), 0)
        if splits.squares is not None:
            places = (row_tile * splits.split_count + split) * token_count + tokens
            squares += load_from_others(splits.squares + places, exists, 0)
    if splits.squares is not None:
        sums = normalized(sums, squares, eps, LAYOUT.columns)
    return sums


@triton.jit
def finish_split(
    sums, output, splits, arrivals, tokens, first_row, eps, LAYOUT: tl.constexpr, GATE: tl.constexpr
):
    """Leave this split's sums. With `arrivals`, the tile's last split then makes the tile's output.

    The grid is (tiles, splits).
    """
    BLOCK_ROWS: tl.constexpr = sums.shape[0]
    own_partials = splits.partials + tl.program_id(1).to(tl.int64) * output.token_count * LAYOUT.rows
    store_output(sums, Output(own_partials, None, None, output.token_count), tokens, first_row, LAYOUT.rows)
    if arrivals is not None:  # noqa: SIM102 (This condition is compiled away, and the next is not.)
        if arrives_last(arrivals + tl.program_id(0), splits.split_count):
            row_tile = first_row // BLOCK_ROWS
            totals = sum_of_splits(
                splits, tokens, first_row, row_tile, output.token_count, eps, BLOCK_ROWS, LAYOUT
            )
            store_output(totals, output, tokens, first_row, LAYOUT.rows, GATE)
