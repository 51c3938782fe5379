"""GPTQ (Frantar et al., 2022), followed by coordinate descent on its scales and codes.

1. The sweep rounds one column at a time, and passes its error on to the columns that remain.
2. Just before a group is rounded, a search chooses its scale and offset (`scale_search.py`).
3. Coordinate descent refits the scales, and then the levels, `PASSES` times (`descent.py`).

For each row w of the target, and its quantized row q, every step lowers the error of the linear's output,

    loss = (w - q) H (w - q)'

where H is the Hessian of `hessian.py`. U is the upper Cholesky factor of its inverse, so that U'U = H^-1.
The target is not the model's weight. It is that weight times its channel scales, which `quantize/solver.py`
has then moved by `Hessian.corrected_target`.

A short group gains much from a scale that happens to suit its very weights, so its search must see them as
the sweep has left them. `actorder` then orders the groups, and the columns within each. A long group gains
little, so its search runs before the sweep, and `actorder` orders all the columns freely. Either way, the
columns are stored in their own order.

The loops over columns run many small operations, or on a GPU a kernel (`loops.py`). They take a batch of
matrices at once, each with its own Hessian. A batch of experts then costs the launches of one. An ordinary
linear is a batch of one.

Inside `solve_batch`, matrices are transposed to [batch, columns, rows], so that the step for one column reads
contiguous memory. W is the target, and `params` holds each group's parameters as [batch, groups, rows].
"""

import math
from collections.abc import Sequence
from operator import itemgetter

import torch
from torch import Tensor

from qtool.numerics.grids import Grid, GridParams, grid_of
from qtool.numerics.weight import QuantizedWeight
from qtool.quantize.calibration.input_statistics import Inputs
from qtool.quantize.methods import scale_search, scaling
from qtool.quantize.methods.descent import Descent
from qtool.quantize.methods.hessian import Hessian, UnsolvableError
from qtool.quantize.methods.interface import MakeFoldable, Method, Rows
from qtool.quantize.methods.loops import Loops, loops_for
from qtool.spec import Scheme

PASSES = 2  # Coordinate descent refits the scales, and then the levels, this many times.

# GPTQ's channel scales are s = rms(x)^0.15 / rms(w)^0.75, for a channel's inputs x and its weights w. They
# are no part of the paper. AWQ uses the same formula, but searches for the two exponents.
INPUT_EXPONENT = 0.15
WEIGHT_EXPONENT = 0.75


def swept_together(scheme: Scheme) -> int:
    """Return the `Hessian.groupsize` that suits a scheme. With any other, the search precedes the sweep."""
    if scheme.groupsize is None or scheme.groupsize > scale_search.LONGEST_SHORT_GROUP:
        return 1
    return scheme.groupsize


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
    searches_in_sweep = all(hessian.groupsize == grid.scheme.groupsize for hessian in hessians)
    first = [
        own_grid.span(grid.groups(weight))
        if searches_in_sweep
        else scale_search.search(weight, _importance(hessian)[hessian.stored_order], own_grid)
        for weight, hessian, own_grid in zip(weights, hessians, prepared, strict=True)
    ]
    params = GridParams.merge(first, lambda fields: _stack_transposed([field[..., 0] for field in fields]))
    del first
    W = _stack_transposed(weights)
    loops = loops_for(grid, W.device)
    levels = _sweep(
        W, params, hessians, grid=grid, loops=loops, blocksize=blocksize, searches=searches_in_sweep
    )
    descent = Descent(target=W, levels=levels, params=params, hessians=hessians, grid=grid, loops=loops)
    for index in range(PASSES):
        descent.refit_scales()
        if index == 0:
            descent.refit_super_scales()
        descent.refit_levels(blocksize)
    if not (levels.sum().isfinite() and params.scales.isfinite().all()):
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


def _importance(hessian: Hessian) -> Tensor:
    """In the sweep, an error e in its column i adds (e / U_ii)^2 to the loss. Return each U_ii^-2."""
    importance = hessian.U.diagonal() ** -2
    return importance / importance.max()  # Only their ratios matter, and this keeps sums finite.


def _sweep(
    W: Tensor,
    params: GridParams,
    hessians: Sequence[Hessian],
    *,
    grid: Grid,
    loops: Loops,
    blocksize: int,
    searches: bool,
) -> Tensor:
    """Round each column in turn, and move its error onto the columns that are left. Return the levels.

    This is the paper's Algorithm 1. Once column i is rounded, every later column j becomes

        w_j - (w_i - q_i) U_ij / U_ii

    Updates are lazy, in runs of about `blocksize` columns. The columns beyond a run get all of that run's
    updates in one product. If it `searches`, each group is a run within the run, and `params` is changed.
    """
    columns = W.shape[1]
    size = grid.scheme.group(columns)
    members = torch.arange(len(W), device=W.device).unsqueeze(1)
    sweep_order = torch.stack([hessian.sweep_order for hessian in hessians])
    group_of_column = sweep_order // size
    importance = torch.stack([_importance(hessian) for hessian in hessians]).unsqueeze(-1)
    W = W[members, sweep_order]
    run_length = size * math.ceil(blocksize / size) if searches else blocksize
    for start in range(0, columns, run_length):
        end = min(start + run_length, columns)
        # shares[:, j, i] = -U_ij / U_ii, where both i and j count from the run's start.
        shares = torch.stack([hessian.U.T[start:, start:end] for hessian in hessians])
        shares = shares / -shares.diagonal(dim1=1, dim2=2).unsqueeze(1)
        run = W[:, start:end]  # It holds each column's weights, then their errors, and at last their levels.
        if searches:
            places = (members, group_of_column[:, start:end:size])
            run_params = params.map(itemgetter(places))
            found = []
            levels = []
            for index, done in enumerate(range(0, end - start, size)):
                own = slice(done, done + size)
                group = run[:, own].baddbmm_(shares[:, own, :done], run[:, :done])
                spanning = run_params.map(itemgetter((slice(None), slice(index, index + 1))))
                found.append(loops.search_groups(group, importance[:, start:end][:, own], spanning, grid))
                levels.append(_round_columns(group, found[-1], shares[:, own, own], grid=grid, loops=loops))
            joined = GridParams.merge(found, lambda fields: torch.cat(fields, 1))
            for name, field in params.tensors().items():
                field[places] = getattr(joined, name)
        else:
            run_params = params.map(itemgetter((members, group_of_column[:, start:end])))
            levels = [_round_columns(run, run_params, shares[:, : end - start], grid=grid, loops=loops)]
        W[:, end:].baddbmm_(shares[:, end - start :], run)
        run.copy_(torch.cat(levels, 1))
    return W[members, sweep_order.argsort()]


def _round_columns(run: Tensor, params: GridParams, shares: Tensor, *, grid: Grid, loops: Loops) -> Tensor:
    """Return the levels of a run that has had all earlier updates. Its weights become their errors."""
    # After this shift, a weight is just its level times its scale.
    run.addcmul_(params.zeros, params.scales)
    if params.offsets is not None:
        run += params.offsets
    return loops.round_in_turn(run, run, shares=shares, scales=params.scales.expand_as(run), grid=grid)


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
