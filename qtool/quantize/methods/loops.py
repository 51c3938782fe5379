"""Chooses the code for GPTQ's three inner loops: plain torch, or on a GPU one kernel for each.

A kernel serves a grid only after it has agreed with plain torch on a small case.
"""

import logging
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from qtool.kernels import selftest
from qtool.kernels.gpu import gptq_ops, triton_kernel
from qtool.numerics.grids import Grid, GridParams
from qtool.numerics.precision import full_precision
from qtool.quantize.methods import columns, scale_search
from qtool.spec import Scheme

log = logging.getLogger(__name__)

_GPU_TYPES = ("cuda", "xpu")
_TEST_ROWS = 100  # The last program has only some of its rows.
_TEST_BATCH = 2
_LONGEST_TESTED_GROUP = 128
_SAME_LOSS = 0.05
_SAME_SCALE = 0.01  # A scale that lies on a tie may be stored as either neighbour, in bfloat16.


class Loops(NamedTuple):
    round_in_turn: Callable[..., Tensor]
    search_groups: Callable[[Tensor, Tensor, GridParams, Grid], GridParams]
    refit_in_turn: Callable[..., Tensor]


def _refit_on_gpu(by_scale: Tensor, by_offset: Tensor | None, **others: object) -> Tensor:
    """Groups that are too long for the kernel are few, and so take few launches."""
    fits = by_scale.shape[1] <= gptq_ops.REFITTED_COLUMNS
    refit: Callable[..., Tensor] = gptq_ops.refit_in_turn if fits else columns.refit_in_turn
    return refit(by_scale, by_offset, **others)


PLAIN = Loops(columns.round_in_turn, scale_search.search_groups, columns.refit_in_turn)
KERNELS = Loops(gptq_ops.round_in_turn, gptq_ops.search_groups, _refit_on_gpu)


def loops_for(grid: Grid, device: torch.device) -> Loops:
    if device.type not in _GPU_TYPES:
        return PLAIN
    if not gptq_ops.knows(grid):
        _announce(f"The {gptq_ops.NAME} kernel cannot round to {grid.scheme.grid_title}.")
        return PLAIN
    reason = _obstacle(type(grid), grid.scheme, grid.scale_dtype, device)
    if reason:
        _announce(reason)
    return PLAIN if reason else KERNELS


@cache
def _announce(reason: str) -> None:
    log.warning("GPTQ's loops run on plain torch, which is slower. %s", reason)


@cache
def _obstacle(kind: type[Grid], scheme: Scheme, scale_dtype: torch.dtype, device: torch.device) -> str | None:
    """Return why the kernels cannot serve such a grid, if they cannot."""
    grid = kind(scheme, scale_dtype)
    return triton_kernel.missing(device) or selftest.verdict(
        gptq_ops.NAME, device, lambda: _agreeing_rows(grid, device)
    )


def _agreeing_rows(grid: Grid, device: torch.device) -> selftest.Pairs:
    """For each result, yield how many rows agree with plain torch on the CPU, beside how many there are.

    Sums in another order can break a tie the other way, and the rest of that row then differs. So a few may.
    """
    expected = _test_results(PLAIN, grid, torch.device("cpu"))
    with full_precision():
        found = _test_results(KERNELS, grid, device)
    for (right, tolerance), (result, _) in zip(expected, found, strict=True):
        agrees = torch.isclose(result.cpu(), right, rtol=tolerance, atol=0).all(1)
        yield agrees.sum().view(1, 1), torch.full((1, 1), float(agrees.numel()))


def _test_results(loops: Loops, grid: Grid, device: torch.device) -> list[tuple[Tensor, float]]:
    """Run each loop on seeded matrices. Return results [batch, any, rows], each with its tolerance."""
    noise = selftest.seeded_noise()
    size = grid.scheme.groupsize or _LONGEST_TESTED_GROUP
    width = size * max(1, gptq_ops.REFITTED_COLUMNS // size)
    weights = noise(_TEST_BATCH, _TEST_ROWS, width).to(device) / 16
    shares = noise(_TEST_BATCH, width, width).to(device) / width**0.5
    importance = noise(_TEST_BATCH, size, 1).exp().to(device)
    grid = grid.prepare(weights)
    spans = [grid.span(weight.unflatten(1, (-1, size))) for weight in weights]
    params = GridParams.merge(spans, lambda fields: torch.stack([field[..., 0].T for field in fields]))
    by_column = params.map(lambda field: field.repeat_interleave(size, dim=1))
    W = weights.mT.contiguous()
    nearest = grid.nearest(W, by_column)
    results = []

    # The sweep's values are their own remainders, and the descent's are not.
    shifted = nearest * by_column.scales + grid.rounding_error(W, by_column)
    for remainders in (None, shifted.clone()):
        values = shifted[:, : gptq_ops.ROUNDED_COLUMNS].clone()
        run = slice(values.shape[1])
        levels = loops.round_in_turn(
            values,
            values if remainders is None else remainders[:, run],
            shares=shares[:, run, run],
            scales=by_column.scales[:, run],
            grid=grid,
        )
        results.append((levels, 0.0))

    if size <= scale_search.LONGEST_SHORT_GROUP:
        group = W[:, :size]
        best = loops.search_groups(group, importance, params.map(lambda field: field[:, :1]), grid)
        losses = (grid.rounding_error(group, best).square() * importance).sum(1, keepdim=True)
        results.append((losses, _SAME_LOSS))

    # This target is far from the weights as they stand, so that every scale and offset has to move.
    H = shares @ shares.mT + torch.eye(width, device=device)
    error = W.abs().amax(1, keepdim=True) / 16 - W / 4
    by_offset = None if params.offsets is None else -torch.ones_like(W[:, :, :1])
    changes = loops.refit_in_turn(
        nearest - by_column.zeros, by_offset, H=H, H_error=H @ error, params=params, grid=grid
    )
    left = error - changes
    results.append((params.scales, _SAME_SCALE))
    results.append(((left * (H @ left)).sum(1, keepdim=True), _SAME_LOSS))
    return results
