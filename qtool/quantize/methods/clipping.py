"""Each group's grid, searched: a narrower one clips the largest weights and rounds the rest better."""

from collections.abc import Callable

import torch
from torch import Tensor

from qtool.numerics.weight import fit_grid, nearest, row_chunks
from qtool.spec import Scheme

_NARROWEST = {2: 0.35, 3: 0.55, 4: 0.75, 8: 0.97}
_WIDEST = 1.08
_TRIES = 15

Cost = Callable[[Tensor], Tensor]
"""Rounding errors [rows, G, size], which it may overwrite, to each group's cost [rows, G]."""


def search(W: Tensor, cost: Cost, scheme: Scheme, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """The cheapest scales and zeros, [N, G, 1]."""
    size = scheme.group(W.shape[1])
    narrowest = _NARROWEST[scheme.bits] ** (1 if size <= 64 else 2)  # long groups have rarer extremes
    shrinks = torch.linspace(narrowest, _WIDEST, _TRIES).tolist()
    found = []
    for rows in row_chunks(W.shape, 1 << 17 if W.is_cpu else 1 << 26):
        groups = W[rows].unflatten(1, (-1, size))
        ends = torch.cat([groups.amin(-1, keepdim=True), groups.amax(-1, keepdim=True)], -1)
        grids = [fit_grid(ends, scheme, dtype, shrink) for shrink in shrinks]
        if not scheme.symmetric:  # the zero is a whole number, so try it on both sides of the centre
            top, centre = (1 << scheme.bits) - 1, ends.mean(-1, keepdim=True)
            sides = (torch.floor, torch.ceil)
            grids = [(s, side(top / 2 - centre / s).clamp(0, top)) for s, _ in grids for side in sides]
        costs = [cost(nearest(groups, s, z, scheme).sub_(z).mul_(s).sub_(groups)) for s, z in grids]
        best = torch.stack(costs, -1).argmin(-1, keepdim=True)
        found.append([torch.cat(choices, -1).gather(-1, best) for choices in zip(*grids, strict=True)])
    return torch.cat([scales for scales, _ in found]), torch.cat([zeros for _, zeros in found])
