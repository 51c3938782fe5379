"""Launches the kernels of gptq.py.

Each public function with a kernel's name takes and gives what its namesake in qtool/quantize/methods/ does.
Matrices are float32 [batch, columns, rows].
"""

from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from qtool.kernels.gpu.driver import Argument
from qtool.kernels.gpu.launch import MAX_REGISTERS, Launch, next_power_of_two
from qtool.kernels.sizes import ceil_div
from qtool.numerics.grids import Grid, GridParams
from qtool.numerics.grids.affine import AffineGrid
from qtool.numerics.grids.fp4 import Mxfp4Grid, Nvfp4Grid
from qtool.numerics.grids.fp8 import Fp8Grid
from qtool.numerics.grids.fp8_block import Fp8BlockGrid
from qtool.numerics.grids.integer import IntegerGrid, SignedIntegerGrid, symmetric_zero
from qtool.numerics.grids.iq4 import Iq4Grid
from qtool.numerics.grids.two_level import TwoLevelGrid

NAME = "gptq"

# A program keeps this many columns of its rows in registers.
ROUNDED_COLUMNS = 128
REFITTED_COLUMNS = 256
# A column's step waits on the one before it, so many small programs finish sooner than a few large ones.
ROWS = 16

# These are the `levels` and `scales` of each grid's form. None stands for the grid's own dtype of scales.
_FORMS: dict[type[Grid], tuple[str, str | None]] = {
    IntegerGrid: ("integer", None),
    SignedIntegerGrid: ("integer", None),
    AffineGrid: ("integer", None),
    Iq4Grid: ("iq4", None),
    Fp8Grid: ("e4m3", None),
    Fp8BlockGrid: ("e4m3", "fixed"),
    Nvfp4Grid: ("e2m1", "e4m3"),
    Mxfp4Grid: ("e2m1", "fixed"),
}


class GridForm(NamedTuple):
    """What the kernels are compiled for: how a grid rounds its weights, and its scales."""

    levels: str
    """This is "integer", "iq4", "e2m1" or "e4m3"."""
    scales: str
    """This is a float dtype, "fixed", or what multiplies a super-scale: "integer" or "e4m3"."""
    top_level: float
    zero: float
    """This is the zero point of a grid that stores none."""
    least_sub_scale: float = 0.0
    greatest_sub_scale: float = 0.0


def knows(grid: Grid) -> bool:
    """A subclass may round in any way, so it does not count as its base."""
    return type(grid) in _FORMS or type(grid) is TwoLevelGrid


def _form(grid: Grid) -> GridForm:
    if isinstance(grid, TwoLevelGrid):
        return _form(grid.plain)._replace(
            scales="integer",
            zero=float(grid.zero),
            least_sub_scale=float(grid.least),
            greatest_sub_scale=float(grid.greatest),
        )
    levels, scales = _FORMS[type(grid)]
    bits = grid.scheme.bits
    return GridForm(
        levels=levels,
        scales=scales or str(grid.scale_dtype).removeprefix("torch."),
        top_level=float((1 << bits) - 1),
        zero=float(symmetric_zero(bits) if isinstance(grid, IntegerGrid) else 0),
    )


def round_in_turn(
    values: Tensor, remainders: Tensor, *, shares: Tensor, scales: Tensor, grid: Grid
) -> Tensor:
    levels = []
    for start in range(0, values.shape[1], ROUNDED_COLUMNS):
        own = slice(start, start + ROUNDED_COLUMNS)
        run = values[:, own]
        if start:
            run.baddbmm_(shares[:, own, :start], remainders[:, :start])
        inputs = (run, None if remainders is values else remainders[:, own], shares[:, own, own])
        new_levels = run.new_empty(run.shape)
        new_remainders = run.new_empty(run.shape)
        arguments = (*inputs, scales[:, own], new_levels, new_remainders, run.shape[1])
        _launch("round_in_turn", arguments, grid=grid, columns=ROUNDED_COLUMNS)
        remainders[:, own] = new_remainders
        levels.append(new_levels)
    return levels[0] if len(levels) == 1 else torch.cat(levels, 1)


def search_groups(groups: Tensor, importance: Tensor, spanning: GridParams, grid: Grid) -> GridParams:
    """All the rows must share their `importance`. The grid's own code makes the candidates."""
    extremes = torch.stack(groups.aminmax(dim=1, keepdim=True), -1)
    candidates = grid.candidates(extremes, spanning.map(lambda field: field.unsqueeze(-1)))
    has_zeros = isinstance(grid, IntegerGrid) and not grid.scheme.symmetric
    fields = {
        "scales": candidates.scales,
        "zeros": candidates.zeros if has_zeros else None,
        "offsets": candidates.offsets,
    }
    shape = spanning.scales.shape
    best = {name: groups.new_empty(shape) for name, field in fields.items() if field is not None}
    size = groups.shape[1]
    arguments = (
        *(groups, importance, *fields.values(), *_super_fields(spanning)),
        *map(best.get, fields),
        *(len(candidates.scales), size),
    )
    _launch("search_groups", arguments, grid=grid, columns=next_power_of_two(size))
    return replace(spanning, **best)


def refit_in_turn(
    by_scale: Tensor, by_offset: Tensor | None, *, H: Tensor, H_error: Tensor, params: GridParams, grid: Grid
) -> Tensor:
    """There must be at most `REFITTED_COLUMNS` columns."""
    shape = params.scales.shape
    new_scales = by_scale.new_empty(shape)
    new_offsets = None if params.offsets is None else by_scale.new_empty(shape)
    changes = by_scale.new_empty(by_scale.shape)
    arguments = (
        *(by_scale, None if by_offset is None else by_offset.expand_as(by_scale), H, H_error),
        *(params.scales, params.offsets, *_super_fields(params)),
        *(new_scales, new_offsets, changes),
        *(shape[1], by_scale.shape[1] // shape[1]),
    )
    _launch("refit_in_turn", arguments, grid=grid, columns=REFITTED_COLUMNS)
    params.scales.copy_(new_scales)
    if params.offsets is not None and new_offsets is not None:
        params.offsets.copy_(new_offsets)
    return changes


def _super_fields(params: GridParams) -> tuple[Tensor | None, Tensor | None]:
    fields = params.tensors()
    return fields.get("super_scales"), fields.get("super_offsets")


def _launch(kernel: str, arguments: tuple[Argument, ...], *, grid: Grid, columns: int) -> None:
    """The first argument is a matrix, and its count of rows is added as the last."""
    matrix = arguments[0]
    assert isinstance(matrix, Tensor)
    batch, _, rows = matrix.shape
    contiguous = (each.contiguous() if isinstance(each, Tensor) else each for each in arguments)
    Launch(
        f"gptq.{kernel}",
        grid=(ceil_div(rows, ROWS), batch),
        arguments=(*contiguous, rows),
        constants={"GRID": _form(grid), "COLUMNS": columns, "ROWS": ROWS},
        max_registers=MAX_REGISTERS,
    ).run()
