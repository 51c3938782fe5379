"""The loops of GPTQ's sweep and of the descent, in plain torch. Tensors are [batch, columns, rows]."""

from dataclasses import replace

import torch
from torch import Tensor

from qtool.numerics.grids import Grid, GridParams
from qtool.quantize.methods.scale_search import Quadratic

_COLUMNS_AT_ONCE = 32  # A column reads this many earlier ones at most, so that they stay in the cache.


def round_in_turn(
    values: Tensor, remainders: Tensor, *, shares: Tensor, scales: Tensor, grid: Grid
) -> Tensor:
    """Return the levels of some columns, each of which is moved by those before it. For each column j,

        values_j += the sum over i < j of shares_ji remainders_i
        level_j = the level nearest to values_j / scales_j
        remainders_j -= level_j scales_j

    `values` and `remainders` are overwritten, and may be one tensor. `shares` is [batch, columns, columns].
    A step's time goes into launching its operations, so it has as few as it can.
    """
    levels = []
    for start in range(0, values.shape[1], _COLUMNS_AT_ONCE):
        own = slice(start, start + _COLUMNS_AT_ONCE)
        if start:
            values[:, own].baddbmm_(shares[:, own, :start], remainders[:, :start])
        own_remainders = remainders[:, own]
        parts = (values[:, own], own_remainders, shares[:, own, own], scales[:, own])
        columns = zip(*(part.unsqueeze(2).unbind(1) for part in parts), strict=True)
        for done, (value, remainder, share, scale) in enumerate(columns):
            value.baddbmm_(share.narrow(2, 0, done), own_remainders.narrow(1, 0, done))
            level = grid.round(value / scale)
            remainder.addcmul_(level, scale, value=-1)
            levels.append(level)
    return torch.cat(levels, 1)


def refit_in_turn(
    by_scale: Tensor, by_offset: Tensor | None, *, H: Tensor, H_error: Tensor, params: GridParams, grid: Grid
) -> Tensor:
    """Give each group in turn the scale and offset with the least loss. Return the change in the weights.

    `by_scale` and `by_offset` say how each weight changes with those. If a group's weights change by a v,
    the loss e H e' changes by a^2 v H_gg v' - 2 a v (H e)_g, where the subscript g takes the group's columns.
    `H` is the square for these columns. `params` is changed, and `by_scale` and `H_error` are overwritten.
    """
    size = by_scale.shape[1] // params.scales.shape[1]
    for index, old in enumerate(_split(params)):
        own = slice(index * size, (index + 1) * size)
        change = by_scale[:, own]
        own_by_offset = None if by_offset is None else by_offset[:, own]
        new, _ = _quadratic(change, own_by_offset, H[:, own, own], H_error[:, own]).minimize(old, grid)

        change *= new.scales - old.scales
        old.scales.copy_(new.scales)
        if own_by_offset is not None:
            assert old.offsets is not None and new.offsets is not None
            change.addcmul_(own_by_offset, new.offsets - old.offsets)
            old.offsets.copy_(new.offsets)
        H_error[:, own.stop :].baddbmm_(H[:, own.stop :, own], change, alpha=-1)
    return by_scale


def _split(params: GridParams) -> list[GridParams]:
    """Turn parameters [batch, count, rows] into `count` views of the shape [batch, 1, rows]."""
    views = {name: field.split(1, dim=1) for name, field in params.tensors().items()}
    return [
        type(params)(**{name: parts[index] for name, parts in views.items()})
        for index in range(params.scales.shape[1])
    ]


def _quadratic(by_scale: Tensor, by_offset: Tensor | None, H_own: Tensor, H_error: Tensor) -> Quadratic:
    def dot(left: Tensor, right: Tensor) -> Tensor:
        return (left * right).sum(1, keepdim=True)

    quadratic = Quadratic(scale_pull=dot(by_scale, H_error), scale_curvature=dot(by_scale, H_own @ by_scale))
    if by_offset is None:
        return quadratic
    H_offset = H_own @ by_offset
    return replace(
        quadratic,
        offset_pull=dot(by_offset, H_error),
        offset_curvature=dot(by_offset, H_offset),
        coupling=dot(by_scale, H_offset),
    )
