# mypy: allow-untyped-defs
"""Triton kernels for the steps of GPTQ that must take their turns. gptq_ops.py launches them.

Each does what the function of its name does in qtool/quantize/methods/, where the mathematics is. Matrices
are contiguous float32 [batch, columns, rows]. Rows are independent, so a program takes ROWS of them, of one
member of the batch, through all the columns. GRID is a `GridForm`.

Several warps may load one element, so no kernel stores into a tensor that it reads.
"""

import triton
import triton.language as tl

from qtool.kernels.gpu.numbers import round_even, round_to_e2m1, round_to_e4m3
from qtool.numerics.grids import iq4

_IQ4_LEVELS = tl.constexpr(tuple(map(float, iq4.IQ4_LEVELS)))
_IQ4_COUNT = tl.constexpr(len(iq4.IQ4_LEVELS))
_LARGEST_FLOAT32 = tl.constexpr(3.4028234663852886e38)


@triton.jit
def _nearest_integer(x, least, greatest):
    # Unlike `tl.clamp`, these comparisons let a NaN through.
    x = tl.where(x < least, least, x)
    return round_even(tl.where(x > greatest, greatest, x))


@triton.jit
def _nearest_level(positions, zeros, GRID: tl.constexpr):
    """Return the nearest levels, minus the zero points. Only integers have any."""
    if GRID.levels == "integer":
        levels = _nearest_integer(positions, -zeros, GRID.top_level - zeros)
    elif GRID.levels == "e2m1":
        levels = round_to_e2m1(positions)
    elif GRID.levels == "e4m3":
        levels = round_to_e4m3(positions)
    else:
        levels = tl.full(positions.shape, _IQ4_LEVELS[0], tl.float32)
        for code in tl.static_range(1, _IQ4_COUNT):
            is_beyond = positions >= (_IQ4_LEVELS[code - 1] + _IQ4_LEVELS[code]) / 2
            levels = tl.where(is_beyond, _IQ4_LEVELS[code], levels)
    return levels


@triton.jit
def _storable(wanted, supers, GRID: tl.constexpr):
    """Round scales or offsets to their stored form."""
    if GRID.scales == "float16":
        wanted = wanted.to(tl.float16).to(tl.float32)
    elif GRID.scales == "bfloat16":
        wanted = wanted.to(tl.bfloat16).to(tl.float32)
    elif GRID.scales == "e4m3":
        wanted = round_to_e4m3(tl.div_rn(wanted, supers)) * supers
    elif GRID.scales == "integer":
        steps = tl.div_rn(wanted, supers)
        wanted = _nearest_integer(steps, GRID.least_sub_scale, GRID.greatest_sub_scale) * supers
    return wanted


@triton.jit
def _snap(wanted, scales, super_scales, GRID: tl.constexpr):
    """This is `Grid.snap`."""
    if GRID.scales != "fixed":
        stored = _storable(wanted, super_scales, GRID)
        keeps_sign = tl.where(scales > 0, stored > 0, stored < 0)
        scales = tl.where(keeps_sign & (tl.abs(stored) <= _LARGEST_FLOAT32), stored, scales)
    return scales


@triton.jit
def _minimize(scales, super_scales, scale_pull, scale_curvature, GRID: tl.constexpr):
    """This is `Quadratic.minimize`, for a grid without offsets. It returns scales, and the loss's change."""
    new_scales = _snap(scales + scale_pull / scale_curvature, scales, super_scales, GRID)
    a = new_scales - scales
    return new_scales, a * (a * scale_curvature - 2 * scale_pull)


@triton.jit
def _minimize_with_offsets(
    scales,
    offsets,
    super_scales,
    super_offsets,
    scale_pull,
    scale_curvature,
    offset_pull,
    offset_curvature,
    coupling,
    GRID: tl.constexpr,
):
    """This is the same for a grid with offsets, and returns those after the scales."""
    following = coupling / offset_curvature
    step = (scale_pull - following * offset_pull) / (scale_curvature - following * coupling)
    new_scales = _snap(scales + step, scales, super_scales, GRID)
    a = new_scales - scales
    pull = offset_pull - a * coupling
    new_offsets = _storable(offsets + pull / offset_curvature, super_offsets, GRID)
    b = new_offsets - offsets
    change = a * (a * scale_curvature - 2 * scale_pull) + b * (b * offset_curvature - 2 * pull)
    gains = change < 0
    return (
        tl.where(gains, new_scales, scales),
        tl.where(gains, new_offsets, offsets),
        tl.where(gains, change, 0.0),
    )


@triton.jit
def _load_or(pointer, index, mask, other):
    """Load a field of the parameters, or return `other` if the grid lacks that field."""
    if pointer is None:
        values = tl.full(index.shape, other, tl.float32)
    else:
        values = tl.load(pointer + index, mask=mask, other=other)
    return values


@triton.jit(do_not_specialize=["columns", "rows"])
def round_in_turn(
    values_ptr,
    remainders_ptr,
    shares_ptr,
    scales_ptr,
    levels_ptr,
    new_remainders_ptr,
    columns,
    rows,
    GRID: tl.constexpr,
    COLUMNS: tl.constexpr,
    ROWS: tl.constexpr,
):
    """`remainders_ptr` is None where the values are their own remainders. `columns` is at most COLUMNS."""
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    is_row = row < rows
    first_column = tl.program_id(1) * columns
    places = tl.arange(0, COLUMNS)
    finished = tl.zeros((COLUMNS, ROWS), tl.float32)  # This holds the remainders of the columns so far.
    for column in range(columns):
        index = (first_column + column) * rows + row
        share_index = (first_column + column) * columns + places
        shares = tl.load(shares_ptr + share_index, mask=places < column, other=0.0)
        scale = tl.load(scales_ptr + index, mask=is_row, other=1.0)
        value = tl.load(values_ptr + index, mask=is_row, other=0.0)
        value += tl.sum(shares[:, None] * finished, axis=0)
        level = _nearest_level(tl.div_rn(value, scale), 0.0, GRID)
        if remainders_ptr is not None:
            value = tl.load(remainders_ptr + index, mask=is_row, other=0.0)
        remainder = value - level * scale
        finished = tl.where(places[:, None] == column, remainder[None, :], finished)
        tl.store(levels_ptr + index, level, mask=is_row)
        tl.store(new_remainders_ptr + index, remainder, mask=is_row)


@triton.jit(do_not_specialize=["candidates", "size", "rows"])
def search_groups(
    weights_ptr,
    importance_ptr,
    scales_ptr,
    zeros_ptr,
    offsets_ptr,
    super_scales_ptr,
    super_offsets_ptr,
    best_scales_ptr,
    best_zeros_ptr,
    best_offsets_ptr,
    candidates,
    size,
    rows,
    GRID: tl.constexpr,
    COLUMNS: tl.constexpr,
    ROWS: tl.constexpr,
):
    """Each member of the batch is one group of `size` columns, with importances [batch, size].

    The candidates' scales, zeros and offsets are [candidates, batch, rows]. Their super-scales, and the
    results, are [batch, rows].
    """
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    is_row = row < rows
    member = tl.program_id(1)
    places = tl.arange(0, COLUMNS)
    is_column = places < size
    weight_index = (member * size + places[:, None]) * rows + row[None, :]
    x = tl.load(weights_ptr + weight_index, mask=is_column[:, None] & is_row[None, :], other=0.0)
    h = tl.load(importance_ptr + member * size + places, mask=is_column, other=0.0)
    total = tl.sum(h, axis=0) + tl.zeros((ROWS,), tl.float32)
    hx = tl.sum(h[:, None] * x, axis=0)
    own = member * rows + row
    super_scales = _load_or(super_scales_ptr, own, is_row, 1.0)
    super_offsets = _load_or(super_offsets_ptr, own, is_row, 1.0)

    best_loss = tl.zeros((ROWS,), tl.float32)
    best_scales = best_loss
    best_zeros = best_loss
    best_offsets = best_loss
    for candidate in range(candidates):
        index = candidate * tl.num_programs(1) * rows + own
        s = tl.load(scales_ptr + index, mask=is_row, other=1.0)
        zeros = _load_or(zeros_ptr, index, is_row, GRID.zero)
        o = _load_or(offsets_ptr, index, is_row, 0.0)
        positions = tl.div_rn(x + o[None, :], tl.broadcast_to(s[None, :], (COLUMNS, ROWS)))
        v = _nearest_level(positions, zeros[None, :], GRID)
        hv = h[:, None] * v
        vv = tl.sum(hv * v, axis=0)
        vx = tl.sum(hv * x, axis=0)
        if offsets_ptr is None:
            scale_pull = vx - s * vv
            loss = -s * (vx + scale_pull)
            s, change = _minimize(s, super_scales, scale_pull, vv, GRID)
        else:
            first_moment = tl.sum(hv, axis=0)
            scale_pull = vx - s * vv + o * first_moment
            offset_pull = s * first_moment - o * total - hx
            loss = o * (hx - offset_pull) - s * (vx + scale_pull)
            s, o, change = _minimize_with_offsets(
                s,
                o,
                super_scales=super_scales,
                super_offsets=super_offsets,
                scale_pull=scale_pull,
                scale_curvature=vv,
                offset_pull=offset_pull,
                offset_curvature=total,
                coupling=-first_moment,
                GRID=GRID,
            )
        loss += change
        is_best = (loss < best_loss) | (candidate == 0)
        best_loss = tl.where(is_best, loss, best_loss)
        best_scales = tl.where(is_best, s, best_scales)
        best_zeros = tl.where(is_best, zeros, best_zeros)
        best_offsets = tl.where(is_best, o, best_offsets)

    tl.store(best_scales_ptr + own, best_scales, mask=is_row)
    if zeros_ptr is not None:
        tl.store(best_zeros_ptr + own, best_zeros, mask=is_row)
    if offsets_ptr is not None:
        tl.store(best_offsets_ptr + own, best_offsets, mask=is_row)


@triton.jit(do_not_specialize=["groups", "size", "rows"])
def refit_in_turn(
    by_scale_ptr,
    by_offset_ptr,
    hessian_ptr,
    hessian_error_ptr,
    scales_ptr,
    offsets_ptr,
    super_scales_ptr,
    super_offsets_ptr,
    new_scales_ptr,
    new_offsets_ptr,
    changes_ptr,
    groups,
    size,
    rows,
    GRID: tl.constexpr,
    COLUMNS: tl.constexpr,
    ROWS: tl.constexpr,
):
    """The parameters are [batch, groups, rows]. The groups have at most COLUMNS columns together."""
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    is_row = row < rows
    columns = groups * size
    first_column = tl.program_id(1) * columns
    places = tl.arange(0, COLUMNS)
    is_column = places < columns
    tile_index = (first_column + places[:, None]) * rows + row[None, :]
    in_tile = is_column[:, None] & is_row[None, :]
    # A group's columns hold its `by_scale` until it is refitted, and then the change in its weights.
    tile = tl.load(by_scale_ptr + tile_index, mask=in_tile, other=0.0)
    by_offset = _load_or(by_offset_ptr, tile_index, in_tile, 0.0)

    for group in range(groups):
        is_earlier = places < group * size
        is_own = (places >= group * size) & (places < (group + 1) * size)
        scale_pull = tl.zeros((ROWS,), tl.float32)
        scale_curvature = scale_pull
        offset_pull = scale_pull
        offset_curvature = scale_pull
        coupling = scale_pull
        for within in range(size):
            column = first_column + group * size + within
            index = column * rows + row
            H_row = tl.load(hessian_ptr + column * columns + places, mask=is_column, other=0.0)
            H_earlier = tl.where(is_earlier, H_row, 0.0)[:, None]
            H_own = tl.where(is_own, H_row, 0.0)[:, None]
            H_error = tl.load(hessian_error_ptr + index, mask=is_row, other=0.0)
            H_error -= tl.sum(H_earlier * tile, axis=0)
            v = tl.load(by_scale_ptr + index, mask=is_row, other=0.0)
            scale_pull += v * H_error
            scale_curvature += v * tl.sum(H_own * tile, axis=0)
            if offsets_ptr is not None:
                u = tl.load(by_offset_ptr + index, mask=is_row, other=0.0)
                H_offset = tl.sum(H_own * by_offset, axis=0)
                offset_pull += u * H_error
                offset_curvature += u * H_offset
                coupling += v * H_offset

        own = (tl.program_id(1) * groups + group) * rows + row
        scales = tl.load(scales_ptr + own, mask=is_row, other=1.0)
        super_scales = _load_or(super_scales_ptr, own, is_row, 1.0)
        if offsets_ptr is None:
            new_scales, _ = _minimize(scales, super_scales, scale_pull, scale_curvature, GRID)
            change = tile * (new_scales - scales)[None, :]
        else:
            offsets = tl.load(offsets_ptr + own, mask=is_row, other=0.0)
            new_scales, new_offsets, _ = _minimize_with_offsets(
                scales,
                offsets,
                super_scales=super_scales,
                super_offsets=_load_or(super_offsets_ptr, own, is_row, 1.0),
                scale_pull=scale_pull,
                scale_curvature=scale_curvature,
                offset_pull=offset_pull,
                offset_curvature=offset_curvature,
                coupling=coupling,
                GRID=GRID,
            )
            change = tile * (new_scales - scales)[None, :] + by_offset * (new_offsets - offsets)[None, :]
            tl.store(new_offsets_ptr + own, new_offsets, mask=is_row)
        tl.store(new_scales_ptr + own, new_scales, mask=is_row)
        tile = tl.where(is_own[:, None], change, tile)
    tl.store(changes_ptr + tile_index, tile, mask=in_tile)
