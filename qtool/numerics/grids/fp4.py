"""NVFP4 and MXFP4. Their levels are the E2M1 floats, and a level's code is its bit pattern."""

from copy import copy
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from qtool.numerics.e2m1 import E2M1_MAX, mxfp4_scales, power_of_two_above, to_e2m1
from qtool.numerics.grids.fp8 import FP8, FP8_MAX, to_fp8
from qtool.numerics.grids.interface import Grid, GridParams, StoredParams, constant_like, leading

E2M1_LEVELS = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0, -0.0, -0.5, -1.0, -1.5, -2.0, -3.0, -4.0, -6.0)
UNIT_RANGE = (-1024.0, 1024.0)
"""The least and the greatest weight for which NVFP4's global scale is 1."""

_SIGN_BIT = 8
_E8M0_BIAS = 127
_SMALLEST_FP8 = 2.0**-9
_SMALLEST_PEAK = 2.0**-60
# The largest weight gets a scale of at most 224 of E4M3's 448. So its group can try scales twice as large.
_GLOBAL_HEADROOM = 2
_FP8_PER_OCTAVE = 8
_LARGEST_FP8_CODE = 0x7E
_HIGHEST_PEAK = 7  # The search puts a group's peak at most here, which clips it by a seventh.


class Fp4Grid(Grid):
    searches_to_round = True

    def round(self, positions: Tensor) -> Tensor:
        return to_e2m1(positions)

    def codes(self, levels: Tensor) -> Tensor:
        sizes = levels.abs()
        magnitudes = torch.minimum(torch.minimum(2 * sizes, sizes + 2), sizes / 2 + 4)
        return magnitudes.add_(levels < 0, alpha=_SIGN_BIT).to(torch.uint8)

    def levels(self, codes: Tensor) -> Tensor:
        table = torch.tensor(E2M1_LEVELS, device=codes.device)
        return table.index_select(0, codes.flatten().int()).view(codes.shape)

    def divide_rows(self, stored: StoredParams, divisors: Tensor) -> StoredParams:
        raise TypeError(f"The rows of {self.scheme.grid_title} cannot be divided.")


@dataclass(frozen=True, kw_only=True)
class Nvfp4Params(GridParams):
    super_scales: Tensor
    """The global scale, repeated for each group."""


class Nvfp4Grid(Fp4Grid):
    """A group's scale is an E4M3 float times the weight's global scale."""

    global_scale: Tensor | None = None

    def prepare(self, weight: Tensor) -> Grid:
        low, high = weight.aminmax()
        peak = torch.maximum(high, -low).float().clamp(min=_SMALLEST_PEAK)
        prepared = copy(self)
        prepared.global_scale = power_of_two_above(peak * (_GLOBAL_HEADROOM / (E2M1_MAX * FP8_MAX)))
        return prepared

    def span(self, groups: Tensor, shrink: float | Tensor = 1.0) -> GridParams:
        assert self.global_scale is not None, "The grid must be prepared."
        wanted = groups.abs().amax(-1, keepdim=True) * (shrink / E2M1_MAX)
        scales = to_fp8(wanted / self.global_scale).clamp_(min=_SMALLEST_FP8) * self.global_scale
        return Nvfp4Params(scales, constant_like(scales, 0), super_scales=self.global_scale.expand_as(scales))

    def candidates(self, extremes: Tensor, spanning: GridParams) -> GridParams:
        """These are all the storable scales of one octave, which put a group's peak from about 7 to 3.5.

        They include both choices of Four Over Six (Cook et al., 2025). A scale of the next octave would only
        give a subset of the same levels.
        """
        assert isinstance(spanning, Nvfp4Params)
        lowest = extremes.abs().amax(-1, keepdim=True) / (_HIGHEST_PEAK * spanning.super_scales)
        lowest_codes = lowest.clamp_(_SMALLEST_FP8, FP8_MAX).to(FP8).view(torch.uint8)
        steps = leading(range(_FP8_PER_OCTAVE + 1), extremes).to(torch.uint8)
        scales = (lowest_codes + steps).clamp_(max=_LARGEST_FP8_CODE).view(FP8).float()
        return replace(spanning, scales=scales * spanning.super_scales).broadcast()

    def snap(self, wanted: Tensor, params: GridParams) -> Tensor:
        assert isinstance(params, Nvfp4Params)
        scales = to_fp8(wanted / params.super_scales) * params.super_scales
        return scales.where(scales > 0, params.scales)

    def store(self, params: GridParams) -> StoredParams:
        assert isinstance(params, Nvfp4Params)
        scales = (params.scales / params.super_scales).squeeze(-1).to(FP8)
        return StoredParams(scales, super_scales=params.super_scales[:, 0].contiguous())

    def expand(self, stored: StoredParams) -> GridParams:
        assert stored.super_scales is not None
        super_scales = stored.super_scales.expand(stored.scales.shape).unsqueeze(-1)
        scales = stored.scales.float().unsqueeze(-1) * super_scales
        return Nvfp4Params(scales, constant_like(scales, 0), super_scales=super_scales)


class Mxfp4Grid(Fp4Grid):
    """A group's scale is a power of two."""

    def span(self, groups: Tensor, shrink: float | Tensor = 1.0) -> GridParams:
        scales = mxfp4_scales(groups.abs().amax(-1, keepdim=True).clamp(min=_SMALLEST_PEAK) * shrink)
        return GridParams(scales, constant_like(scales, 0))

    def shrinks(self) -> list[float]:
        """Half of the usual scale clips the peak, and rounds the rest better. Twice the scale never gains."""
        return [1.0, 0.5]

    def snap(self, wanted: Tensor, params: GridParams) -> Tensor:
        """A scale that was halved or doubled would never fit the same levels better."""
        return params.scales

    def store(self, params: GridParams) -> StoredParams:
        return StoredParams((params.scales.squeeze(-1).log2().round() + _E8M0_BIAS).to(torch.uint8))

    def expand(self, stored: StoredParams) -> GridParams:
        scales = (stored.scales.float() - _E8M0_BIAS).exp2().unsqueeze(-1)
        return GridParams(scales, constant_like(scales, 0))
