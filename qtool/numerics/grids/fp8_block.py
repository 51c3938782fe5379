"""Block FP8, as DeepSeek stores it: E4M3 levels, with one float32 scale for each 128 rows by 128 columns."""

import torch
from torch import Tensor
from torch.nn import functional as F

from qtool.numerics.e2m1 import power_of_two_above
from qtool.numerics.grids.fp8 import Fp8Grid
from qtool.numerics.grids.interface import GridParams, StoredParams
from qtool.spec.grids import FP8_BLOCK_SIZE
from qtool.spec.scheme import Scheme


class Fp8BlockGrid(Fp8Grid):
    """The first of the rows that it is given must be the first of a block."""

    def __init__(self, scheme: Scheme, scale_dtype: torch.dtype) -> None:
        super().__init__(scheme, torch.float32)

    def span(self, groups: Tensor, shrink: float | Tensor = 1.0) -> GridParams:
        rows = len(groups)
        peaks = F.pad(groups.abs().amax(-1), (0, 0, 0, -rows % FP8_BLOCK_SIZE))
        block_peaks = peaks.unflatten(0, (-1, FP8_BLOCK_SIZE)).amax(1)
        return super().span(block_peaks.repeat_interleave(FP8_BLOCK_SIZE, dim=0)[:rows, :, None], shrink)

    def positive_scales(self, wanted: Tensor) -> Tensor:
        """Scales are powers of two, which costs a float grid nothing.

        On Blackwell, DeepGEMM takes no others, and vLLM would round the weights a second time to get them.
        """
        return power_of_two_above(super().positive_scales(wanted))

    def candidates(self, extremes: Tensor, spanning: GridParams) -> GridParams:
        return spanning.map(lambda field: field.unsqueeze(0))

    def snap(self, wanted: Tensor, params: GridParams) -> Tensor:
        """A row cannot change a scale that it shares with other rows."""
        return params.scales

    def divide_rows(self, stored: StoredParams, divisors: Tensor) -> StoredParams:
        raise TypeError(f"The rows of {self.scheme.grid_title} cannot be divided.")
