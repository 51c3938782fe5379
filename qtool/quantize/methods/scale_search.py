"""The search for each group's scale and offset, as they will be stored.

A group has weights x, and each has an importance h. The search lowers the loss

    sum of h (s v - o - x)^2

over the scale s, the offset o, and the levels minus the zero point, v. Each of the grid's candidates for s
and o gives levels, by rounding. For those levels the loss is a quadratic in s and o, so least squares moves
the candidate to the bottom of its own valley. That is why a few candidates do as well as a fine search.
llama.cpp fits its scales in this way too, but rounds them to their stored form only afterwards.
"""

from dataclasses import dataclass, replace
from operator import itemgetter

import torch
from torch import Tensor

from qtool.numerics.grids import Grid, GridParams
from qtool.numerics.weight import row_chunks

LONGEST_SHORT_GROUP = 64
"""GPTQ searches for the scale of such a group within its sweep."""

# The search reads the weights several times for each candidate, so a CPU takes no more than its cache holds.
_WEIGHTS_AT_ONCE_ON_CPU = 1 << 17
_WEIGHTS_AT_ONCE_ON_GPU = 1 << 26


@dataclass(frozen=True)
class Quadratic:
    """How a loss changes when a group's scale grows by a, and its offset by b:

        a^2 scale_curvature - 2 a scale_pull  +  b^2 offset_curvature - 2 b offset_pull  +  2 a b coupling

    A grid without offsets has only the first two terms.
    """

    scale_pull: Tensor
    scale_curvature: Tensor
    offset_pull: Tensor | None = None
    offset_curvature: Tensor | None = None
    coupling: Tensor | None = None

    def minimize(self, params: GridParams, grid: Grid) -> tuple[GridParams, Tensor]:
        """Return storable parameters near the minimum, and the change in the loss, which is never a rise."""
        if params.offsets is None:
            # Where every level equals the zero, this is 0 / 0. For that NaN, `snap` keeps the old scale.
            scales = grid.snap(params.scales + self.scale_pull / self.scale_curvature, params)
            a = scales - params.scales
            return replace(params, scales=scales), a * (a * self.scale_curvature - 2 * self.scale_pull)

        assert self.offset_pull is not None and self.offset_curvature is not None
        assert self.coupling is not None
        # The scale is chosen as if the offset could follow it exactly, and the offset then follows.
        following = self.coupling / self.offset_curvature
        step = (self.scale_pull - following * self.offset_pull) / (
            self.scale_curvature - following * self.coupling
        )
        scales = grid.snap(params.scales + step, params)
        a = scales - params.scales
        pull = self.offset_pull - a * self.coupling
        offsets = grid.snap_offsets(params.offsets + pull / self.offset_curvature, params)
        b = offsets - params.offsets
        change = a * (a * self.scale_curvature - 2 * self.scale_pull) + b * (
            b * self.offset_curvature - 2 * pull
        )
        gains = change < 0
        moved = replace(
            params, scales=scales.where(gains, params.scales), offsets=offsets.where(gains, params.offsets)
        )
        return moved, change.where(gains, 0)


def search(weight: Tensor, importance: Tensor, grid: Grid) -> GridParams:
    """Return the parameters [rows, groups, 1] for a float32 matrix.

    `importance` is that of each column, or has the matrix's shape.
    """
    size = grid.scheme.group(weight.shape[1])
    parts = []
    for rows in row_chunks(weight.shape, weights_at_once(weight), grid.scheme.grid_info.row_multiple):
        spanning = grid.span(grid.groups(weight[rows])).map(lambda field: field.permute(1, 2, 0).contiguous())
        groups = weight[rows].T.contiguous().unflatten(0, (-1, size))
        own = importance[:, None] if importance.dim() == 1 else importance[rows].T.contiguous()
        found = search_groups(groups, own.unflatten(0, (-1, size)), spanning, grid)
        parts.append(found.map(lambda field: field.permute(2, 0, 1)))
    return GridParams.merge(parts, torch.cat)


def search_groups(groups: Tensor, importance: Tensor, spanning: GridParams, grid: Grid) -> GridParams:
    """Return the parameters [count, 1, rows] for weights [count, group size, rows].

    `importance` is [count, group size, 1 or rows]. `spanning` is what `Grid.span` gave for these weights, or
    for ones near them. It fixes whatever several groups share.
    """
    extremes = torch.stack([groups.amin(1, keepdim=True), groups.amax(1, keepdim=True)], -1)
    candidates = grid.candidates(extremes, spanning.map(lambda field: field.unsqueeze(-1)))
    candidates = candidates.map(lambda field: field.squeeze(-1))
    at_once = max(1, weights_at_once(groups) // groups.numel())
    sums = [
        _sums(groups, importance, candidates.map(itemgetter(slice(start, start + at_once))), grid)
        for start in range(0, len(candidates.scales), at_once)
    ]
    vv, vx, *first_moment = (torch.cat(parts) for parts in zip(*sums, strict=True))

    # Each of these losses leaves out the sum of h x^2, which all the candidates share.
    s = candidates.scales
    o = candidates.offsets
    if o is None:
        quadratic = Quadratic(scale_pull=vx - s * vv, scale_curvature=vv)
        losses = -s * (vx + quadratic.scale_pull)
    else:
        [v] = first_moment
        x = (groups * importance).sum(1, keepdim=True)
        total = importance.sum(1, keepdim=True)
        offset_pull = s * v - o * total - x
        quadratic = Quadratic(
            scale_pull=vx - s * vv + o * v,
            scale_curvature=vv,
            offset_pull=offset_pull,
            offset_curvature=total,
            coupling=-v,
        )
        losses = o * (x - offset_pull) - s * (vx + quadratic.scale_pull)
    fitted, changes = quadratic.minimize(candidates, grid)
    best = losses.add_(changes).min(0, keepdim=True).indices
    return fitted.map(lambda field: field.gather(0, best)[0])


def _sums(groups: Tensor, importance: Tensor, candidates: GridParams, grid: Grid) -> list[Tensor]:
    """Return each group's sums of h v^2 and h v x under each candidate, and with offsets that of h v."""
    v = grid.nearest_centred(groups, candidates)
    hv = v * importance
    sums = [v.mul_(hv).sum(2, keepdim=True), torch.mul(hv, groups, out=v).sum(2, keepdim=True)]
    if candidates.offsets is not None:
        sums.append(hv.sum(2, keepdim=True))
    return sums


def weights_at_once(weights: Tensor) -> int:
    return _WEIGHTS_AT_ONCE_ON_CPU if weights.is_cpu else _WEIGHTS_AT_ONCE_ON_GPU
