"""GPTQ (Frantar et al., 2022), followed by coordinate descent on its scales and codes.

1. A search chooses each group's clipping, and so its first scale.
2. The sweep rounds one column at a time, and passes its error on to the columns that remain.
3. Coordinate descent refits the scales, and then the levels, `PASSES` times. A code stands for a level.

For each row w of the target, and its quantized row q, steps 2 and 3 lower the error of the linear's output,

    loss = (w - q) H (w - q)'

where H is the Hessian of `hessian.py`. U is the upper Cholesky factor of its inverse, so that U'U = H^-1.
The target is not the model's weight. It is that weight times its channel scales, which `quantize/solver.py`
has then moved by `Hessian.corrected_target`.

Each group's columns and scale are fixed before the sweep. So `actorder` changes only the order in which the
sweep visits the columns, and they are stored in their own order.

The loops over columns run many small operations, so they take a batch of matrices at once, each with its own
Hessian. A batch of experts then costs the launches of one. An ordinary linear is a batch of one.

Inside `solve_batch`, matrices are transposed to [batch, columns, rows], so that the step for one column reads
contiguous memory. W is the target, and `params` holds the scales and zero points as [batch, groups, rows].
"""

import math
from collections.abc import Sequence
from functools import partial
from operator import itemgetter

import torch
from torch import Tensor

from qtool.numerics.grids import Grid, GridParams, grid_of
from qtool.numerics.weight import QuantizedWeight
from qtool.quantize.calibration.input_statistics import Inputs
from qtool.quantize.methods import clipping, scaling
from qtool.quantize.methods.hessian import STRIP_WIDTH, Hessian, UnsolvableError
from qtool.quantize.methods.interface import MakeFoldable, Method, Rows

PASSES = 2  # Coordinate descent refits the scales, and then the levels, this many times.

# GPTQ's channel scales are s = rms(x)^0.25 / rms(w)^0.75, for a channel's inputs x and its weights w. They
# are no part of the paper. AWQ uses the same formula, but searches for the two exponents.
INPUT_EXPONENT = 0.25
WEIGHT_EXPONENT = 0.75


def solve(weight: Tensor, hessian: Hessian, grid: Grid, *, blocksize: int) -> QuantizedWeight:
    """Quantize a float32 matrix. `blocksize` counts the columns of a lazy update, and affects only speed."""
    return solve_batch([weight], [hessian], grid, blocksize=blocksize)[0]


def solve_batch(
    weights: Sequence[Tensor],
    hessians: Sequence[Hessian],
    grid: Grid,
    *,
    blocksize: int,
    value_ranges: Sequence[Tensor | None] | None = None,
) -> list[QuantizedWeight]:
    """Quantize float32 matrices of one shape. Each gets the result that it would get alone.

    `value_ranges` has the `Rows.value_range` of each matrix.
    """
    prepared = [
        grid.prepare(weight if value_range is None else value_range)
        for weight, value_range in zip(weights, value_ranges or [None] * len(weights), strict=True)
    ]
    searched = [
        _search_scales(weight, hessian, own_grid).map(lambda field: field.squeeze(-1))
        for weight, hessian, own_grid in zip(weights, hessians, prepared, strict=True)
    ]
    params = GridParams.merge(searched, _stack_transposed)
    del searched
    W = _stack_transposed(weights)
    levels = _sweep(W, params, hessians, grid, blocksize=blocksize)
    error = partial(_error, W, levels, params, dtype=hessians[0].operand_dtype)
    for _ in range(PASSES):
        _refit_scales(error(), levels, params, hessians=hessians, grid=grid)
        _refit_levels(error(), levels, params, hessians=hessians, grid=grid, blocksize=blocksize)
    if not (levels.isfinite().all() and params.scales.isfinite().all()):
        raise UnsolvableError("its solution is not finite")
    by_row = params.map(lambda field: field.mT.contiguous().unsqueeze(-1))
    return [
        QuantizedWeight.from_levels(grid, levels[index].T.contiguous(), by_row.map(itemgetter(index)))
        for index in range(len(weights))
    ]


def _stack_transposed(matrices: Sequence[Tensor]) -> Tensor:
    """This copies one matrix at a time, since only then does torch use its fast transpose."""
    stacked = matrices[0].new_empty(len(matrices), *matrices[0].T.shape)
    for destination, matrix in zip(stacked, matrices, strict=True):
        destination.copy_(matrix.T)
    return stacked


def _search_scales(weight: Tensor, hessian: Hessian, grid: Grid) -> GridParams:
    """Choose each group's clipping. In the sweep, an error e in column i adds (e / U_ii)^2 to the loss."""
    U_ii = hessian.U.diagonal()[hessian.stored_order]
    importance = U_ii**-2
    importance = (importance / importance.max()).reshape(-1, grid.scheme.group(weight.shape[1]))
    return clipping.search(weight, lambda error: error.square_().mul_(importance).sum(-1), grid)


def _split(params: GridParams) -> list[GridParams]:
    """Turn parameters [batch, count, rows] into `count` views of the shape [batch, 1, rows]."""
    views = {name: field.split(1, dim=1) for name, field in params.tensors().items()}
    return [
        type(params)(**{name: parts[index] for name, parts in views.items()})
        for index in range(params.scales.shape[1])
    ]


def _sweep(
    W: Tensor, params: GridParams, hessians: Sequence[Hessian], grid: Grid, *, blocksize: int
) -> Tensor:
    """Round each column in turn, and move its error onto the columns that are left. Return the levels.

    This is the paper's Algorithm 1. Once column i is rounded, every later column j becomes

        w_j - (w_i - q_i) U_ij / U_ii

    Updates are lazy, in runs of `blocksize` columns. A column gets those from its own run just before it is
    rounded, and the columns beyond a run get all of that run's in one product.
    """
    columns = W.shape[1]
    members = torch.arange(len(W), device=W.device).unsqueeze(1)
    sweep_order = torch.stack([hessian.sweep_order for hessian in hessians])
    group_of_column = sweep_order // grid.scheme.group(columns)
    W = W[members, sweep_order]
    for start in range(0, columns, blocksize):
        end = min(start + blocksize, columns)
        # shares[:, j, i] = U_ij / U_ii, where both i and j count from the run's start.
        shares = torch.stack([hessian.U.T[start:, start:end] for hessian in hessians])
        shares = shares / shares.diagonal(dim1=1, dim2=2).unsqueeze(1)
        run_params = _split(params.map(itemgetter((members, group_of_column[:, start:end]))))
        run_shares = shares[:, : end - start].split(1, dim=1)
        errors = torch.empty_like(W[:, start:end])
        column_errors = errors.split(1, dim=1)
        for done, column in enumerate(W[:, start:end].split(1, dim=1)):
            updated = torch.baddbmm(column, run_shares[done][..., :done], errors[:, :done], alpha=-1)
            group_params = run_params[done]
            nearest = grid.nearest(updated, group_params)
            column.copy_(nearest)  # Nothing reads the column's weights again, so its levels take their place.
            torch.sub(updated, group_params.values(nearest), out=column_errors[done])
        W[:, end:].baddbmm_(shares[:, end - start :], errors, alpha=-1)
    return W[members, sweep_order.argsort()]


def _error(W: Tensor, levels: Tensor, params: GridParams, *, dtype: torch.dtype) -> Tensor:
    """Return the target minus the quantized weights."""
    groups = levels.unflatten(1, (params.scales.shape[1], -1))
    quantized = params.map(lambda field: field.unsqueeze(2)).values(groups.clone()).flatten(1, 2)
    return torch.sub(W, quantized, out=quantized).to(dtype)


def _refit_scales(
    error: Tensor, levels: Tensor, params: GridParams, *, hessians: Sequence[Hessian], grid: Grid
) -> None:
    """Give each group in turn the scale with the least loss. This changes `params` and `error`.

    Let v be a group's levels minus its zero point, and e the row's error. The loss is least when the scale
    grows by

        v (H e)_g / (v H_gg v')

    where the subscript g takes that group's columns.
    """
    columns = levels.shape[1]
    params_by_group = _split(params)
    size = columns // len(params_by_group)
    strip_width = size * math.ceil(STRIP_WIDTH / size)
    for start in range(0, columns, strip_width):
        end = min(start + strip_width, columns)
        # Both of these lose their first rows as each group is done, so that the next group comes first.
        H_rows = _hessian_rows(hessians, slice(start, end))
        H_error = (H_rows.to(error.dtype) @ error).float()
        for index in range(start // size, end // size):
            group_params = params_by_group[index]
            own = slice(index * size, (index + 1) * size)
            centred = levels[:, own] - group_params.zeros
            curvature = (centred * (H_rows[:, :size, own] @ centred)).sum(1, keepdim=True)
            # Where every level equals the zero, this is 0 / 0. For that NaN, `snap` keeps the old scale.
            step = (centred * H_error[:, :size]).sum(1, keepdim=True) / curvature
            scales = grid.snap(group_params.scales + step, group_params)

            change = centred.mul_(scales - group_params.scales)
            group_params.scales.copy_(scales)
            error[:, own] -= change
            H_rows = H_rows[:, size:]
            H_error = H_error[:, size:].baddbmm_(H_rows[:, :, own], change, alpha=-1)


def _refit_levels(
    error: Tensor,
    levels: Tensor,
    params: GridParams,
    *,
    hessians: Sequence[Hessian],
    grid: Grid,
    blocksize: int,
) -> None:
    """Give each column in turn the levels with the least loss. This changes `levels` and `error`.

    With all the other columns fixed, the loss is least when the weight in column i grows by (H e)_i / H_ii,
    where e is the row's error. The loss is a parabola around that value, so the nearest level is the best.
    """
    columns = levels.shape[1]
    scales_by_group = params.scales.split(1, dim=1)
    size = columns // len(scales_by_group)
    diagonals = torch.stack([hessian.diagonal for hessian in hessians])
    for start in range(0, columns, blocksize):
        end = min(start + blocksize, columns)
        H_rows = _hessian_rows(hessians, slice(start, end)).div_(diagonals[:, start:end, None])
        steps = (H_rows.to(error.dtype) @ error).float().split(1, dim=1)
        within_run = H_rows[:, :, start:end].split(1, dim=1)
        changes = torch.empty_like(levels[:, start:end])
        column_changes = changes.split(1, dim=1)
        for done, old in enumerate(levels[:, start:end].split(1, dim=1)):
            scales = scales_by_group[(start + done) // size]
            step = torch.baddbmm(steps[done], within_run[done][..., :done], changes[:, :done], alpha=-1)
            new = grid.round(torch.addcdiv(old, step, scales))
            torch.mul(new - old, scales, out=column_changes[done])
            old.copy_(new)
        error[:, start:end] -= changes


def _hessian_rows(hessians: Sequence[Hessian], span: slice) -> Tensor:
    """Return these rows of each H, in a new tensor [batch, rows, columns]."""
    rows = [hessian.rows(span) for hessian in hessians]
    # With one scale for each row of a weight, the span is all of H, which is too large to copy for nothing.
    return rows[0].unsqueeze(0) if len(rows) == 1 else torch.stack(rows)


def _grid(rows: Rows) -> Grid:
    return grid_of(rows.recipe.scheme, rows.scale_dtype, signed_scales=rows.recipe.signed_scales)


def _solve_rows(rows: Rows, hessian: Hessian) -> QuantizedWeight:
    return _solve_rows_batch([rows], [hessian])[0]


def _solve_rows_batch(batch: Sequence[Rows], hessians: Sequence[Hessian]) -> list[QuantizedWeight]:
    return solve_batch(
        [rows.weight for rows in batch],
        hessians,
        _grid(batch[0]),
        blocksize=batch[0].recipe.blocksize,
        value_ranges=[rows.value_range for rows in batch],
    )


def _channel_scales(rows: Rows, inputs: Inputs, make_foldable: MakeFoldable) -> Tensor:
    magnitudes = scaling.Magnitudes(rows.weight, inputs.gram)
    return make_foldable(magnitudes.scales(INPUT_EXPONENT, WEIGHT_EXPONENT))


METHOD = Method(
    solve=_solve_rows,
    solve_batch=_solve_rows_batch,
    choose_channel_scales=_channel_scales,
    needs_channel_scales=False,
)
