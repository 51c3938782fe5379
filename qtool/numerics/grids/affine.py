"""The affine grid, of MLX and of GGUF's Q4_1 and Q5_1. Each group has a float offset for a zero point."""

import torch
from torch import Tensor

from qtool.numerics.grids.interface import Grid, GridParams, constant_like
from qtool.spec.scheme import Scheme


class AffineGrid(Grid):
    def __init__(self, scheme: Scheme, scale_dtype: torch.dtype) -> None:
        super().__init__(scheme, scale_dtype)
        self.top_level = (1 << scheme.bits) - 1

    def span(self, groups: Tensor, shrink: float = 1.0) -> GridParams:
        low = groups.amin(-1, keepdim=True)
        high = groups.amax(-1, keepdim=True)
        scales = self.positive_scales((high - low) * (shrink / self.top_level))
        offsets = (high - low) * (shrink / 2) - (high + low) / 2
        return GridParams(scales, constant_like(scales, 0), offsets.to(self.scale_dtype).float())

    def round(self, positions: Tensor) -> Tensor:
        return positions.round_().clamp_(0, self.top_level)

    def codes(self, levels: Tensor) -> Tensor:
        return levels.to(torch.uint8)

    def levels(self, codes: Tensor) -> Tensor:
        return codes.float()
