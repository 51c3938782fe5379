"""The FP8 grid. Its levels are the E4M3 floats, and a level's code is its bit pattern."""

import torch
from torch import Tensor

from qtool.numerics.grids.interface import Grid, GridParams, range_with_zero

FP8 = torch.float8_e4m3fn
FP8_MAX = 448
_NAN_CODE = 0x7F  # All the bits but the sign are set.


def to_fp8(values: Tensor) -> Tensor:
    """Return the nearest E4M3 values in float32. Values beyond the range become its ends."""
    return values.clamp(-FP8_MAX, FP8_MAX).to(FP8).float()


class Fp8Grid(Grid):
    def span(self, groups: Tensor, shrink: float | Tensor = 1.0) -> GridParams:
        low, high = range_with_zero(groups)
        scales = self.positive_scales(torch.maximum(high, -low) * (shrink / FP8_MAX))
        return GridParams(scales, torch.zeros_like(scales))

    def round(self, positions: Tensor) -> Tensor:
        return to_fp8(positions)

    def codes(self, levels: Tensor) -> Tensor:
        return levels.to(FP8).view(torch.uint8)

    def levels(self, codes: Tensor) -> Tensor:
        return codes.view(FP8).float()

    def has_invalid_codes(self, codes: Tensor) -> bool:
        return int((codes & _NAN_CODE).max()) == _NAN_CODE
