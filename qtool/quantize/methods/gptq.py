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

Inside `solve`, matrices are transposed to [columns, rows], so that the step for one column reads contiguous
memory. W is the target, and `params[g]` holds the scales and zero points [rows] of group g.
"""

import math
from dataclasses import replace
from operator import itemgetter

import torch
from torch import Tensor

from qtool.numerics.grids import Grid, GridParams, grid_of
from qtool.numerics.weight import QuantizedWeight
from qtool.quantize.calibration.input_statistics import Inputs
from qtool.quantize.methods import clipping, scaling
from qtool.quantize.methods.hessian import STRIP_WIDTH, Hessian, UnsolvableError
from qtool.quantize.methods.interface import MakeFoldable, Method, Rows
from qtool.spec import Scheme

PASSES = 2  # Coordinate descent refits the scales, and then the levels, this many times.

# GPTQ's channel scales are s = rms(x)^0.25 / rms(w)^0.75, for a channel's inputs x and its weights w. They
# are no part of the paper. AWQ uses the same formula, but searches for the two exponents.
INPUT_EXPONENT = 0.25
WEIGHT_EXPONENT = 0.75


def solve(
    weight: Tensor, hessian: Hessian, scheme: Scheme, scale_dtype: torch.dtype, *, blocksize: int
) -> QuantizedWeight:
    """Quantize a float32 matrix. `blocksize` counts the columns of a lazy update, and affects only speed."""
    grid = grid_of(scheme, scale_dtype)
    params = _split_by_group(_search_scales(weight, hessian, grid))
    W = weight.T.contiguous()
    levels = _sweep(W, params, hessian, grid, blocksize=blocksize)
    for _ in range(PASSES):
        _refit_scales(_error(W, levels, params), levels, params, hessian=hessian, grid=grid)
        _refit_levels(
            _error(W, levels, params), levels, params, hessian=hessian, grid=grid, blocksize=blocksize
        )
    joined = GridParams.merge(params, lambda groups: torch.stack(groups, 1).unsqueeze(-1))
    if not (levels.isfinite().all() and joined.scales.isfinite().all()):
        raise UnsolvableError("its solution is not finite")
    return QuantizedWeight.from_levels(grid, levels.T.contiguous(), joined)


def _search_scales(weight: Tensor, hessian: Hessian, grid: Grid) -> GridParams:
    """Choose each group's clipping. In the sweep, an error e in column i adds (e / U_ii)^2 to the loss."""
    U_ii = hessian.U.diagonal()[hessian.stored_order]
    importance = U_ii**-2
    importance = (importance / importance.max()).reshape(-1, grid.scheme.group(weight.shape[1]))
    return clipping.search(weight, lambda error: error.square_().mul_(importance).sum(-1), grid)


def _split_by_group(params: GridParams) -> list[GridParams]:
    """Turn parameters [rows, groups, 1] into a list of each group's parameters [rows]."""
    transposed = params.map(lambda field: field.flatten(1).T.contiguous())
    return [transposed.map(itemgetter(group)) for group in range(len(transposed.scales))]


def _sweep(W: Tensor, params: list[GridParams], hessian: Hessian, grid: Grid, *, blocksize: int) -> Tensor:
    """Round each column in turn, and move its error onto the columns that are left. Return the levels.

    This is the paper's Algorithm 1. Once column i is rounded, every later column j becomes

        w_j - (w_i - q_i) U_ij / U_ii

    Updates are lazy, in runs of `blocksize` columns. A column gets those from its own run just before it is
    rounded, and the columns beyond a run get all of that run's in one product.
    """
    columns = len(W)
    W = W[hessian.sweep_order]
    group_of_column = (hessian.sweep_order // grid.scheme.group(columns)).tolist()
    levels = torch.empty_like(W)
    for start in range(0, columns, blocksize):
        end = min(start + blocksize, columns)
        errors = torch.empty_like(W[start:end])
        shares = hessian.U[start:end, start:] / hessian.U.diagonal()[start:end, None]
        for done, column in enumerate(range(start, end)):
            updated = torch.addmv(W[column], errors[:done].T, shares[:done, done], alpha=-1)
            group_params = params[group_of_column[column]]
            nearest = grid.nearest(updated, group_params)
            levels[column] = nearest
            # errors[done] = updated - (nearest - zeros) * scales
            torch.addcmul(
                updated, nearest.sub_(group_params.zeros), group_params.scales, value=-1, out=errors[done]
            )
        W[end:].addmm_(shares[:, end - start :].T, errors, alpha=-1)
    return levels[hessian.stored_order]


def _error(W: Tensor, levels: Tensor, params: list[GridParams]) -> Tensor:
    """Return the target minus the quantized weights."""
    stacked = GridParams.merge(params, lambda groups: torch.stack(groups).unsqueeze(1))
    groups = levels.unflatten(0, (len(params), -1))
    return W - (groups - stacked.zeros).mul_(stacked.scales).flatten(0, 1)


def _refit_scales(
    error: Tensor, levels: Tensor, params: list[GridParams], *, hessian: Hessian, grid: Grid
) -> None:
    """Give each group in turn the scale with the least loss. This changes `params` and `error`.

    Let v be a group's levels minus its zero point, and e the row's error. The loss is least when the scale
    grows by

        v (H e)_g / (v H_gg v')

    where the subscript g takes that group's columns.
    """
    columns = len(levels)
    size = columns // len(params)
    strip_width = size * math.ceil(STRIP_WIDTH / size)
    for start in range(0, columns, strip_width):
        end = min(start + strip_width, columns)
        # Both of these lose their first rows as each group is done, so that the next group comes first.
        H_rows = hessian.rows(slice(start, end))
        H_error = H_rows @ error
        for index in range(start // size, end // size):
            group_params = params[index]
            own = slice(index * size, (index + 1) * size)
            centred = levels[own] - group_params.zeros
            curvature = (centred * (H_rows[:size, own] @ centred)).sum(0)
            # Where every level equals the zero, this is 0 / 0. For that NaN, `snap` keeps the old scale.
            step = (centred * H_error[:size]).sum(0) / curvature
            scales = grid.snap(group_params.scales + step, group_params)
            params[index] = replace(group_params, scales=scales)

            change = centred.mul_(scales - group_params.scales)
            error[own] -= change
            H_rows = H_rows[size:]
            H_error = H_error[size:].addmm_(H_rows[:, own], change, alpha=-1)


def _refit_levels(
    error: Tensor, levels: Tensor, params: list[GridParams], *, hessian: Hessian, grid: Grid, blocksize: int
) -> None:
    """Give each column in turn the levels with the least loss. This changes `levels` and `error`.

    With all the other columns fixed, the loss is least when the weight in column i grows by (H e)_i / H_ii,
    where e is the row's error. The loss is a parabola around that value, so the nearest level is the best.
    """
    columns = len(levels)
    size = columns // len(params)
    for start in range(0, columns, blocksize):
        end = min(start + blocksize, columns)
        H_rows = hessian.rows(slice(start, end)).div_(hessian.diagonal[start:end, None])
        steps = H_rows @ error
        changes = torch.empty_like(levels[start:end])
        for done, column in enumerate(range(start, end)):
            scales = params[column // size].scales
            old = levels[column]
            step = torch.addmv(steps[done], changes[:done].T, H_rows[done, start:column], alpha=-1)
            new = grid.round(torch.addcdiv(old, step, scales))
            torch.mul(new - old, scales, out=changes[done])
            old.copy_(new)
        error[start:end] -= changes


def _solve_rows(rows: Rows, hessian: Hessian) -> QuantizedWeight:
    return solve(rows.weight, hessian, rows.recipe.scheme, rows.scale_dtype, blocksize=rows.recipe.blocksize)


def _channel_scales(rows: Rows, inputs: Inputs, make_foldable: MakeFoldable) -> Tensor:
    magnitudes = scaling.Magnitudes(rows.weight, inputs.gram)
    return make_foldable(magnitudes.scales(INPUT_EXPONENT, WEIGHT_EXPONENT))


METHOD = Method(solve=_solve_rows, choose_channel_scales=_channel_scales, needs_channel_scales=False)
