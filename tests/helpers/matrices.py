"""Matrices that are hard to quantize, and their dtypes."""

import torch
from torch import Tensor

from qtool.numerics.grids.two_level import sub_scale_range
from qtool.numerics.weight import QuantizedWeight, rounded
from qtool.spec import Scheme
from qtool.spec.grids import FLOAT8, FP8_BLOCK, GRID_INFO, MXFP4, NVFP4, SUPER_BLOCK

DTYPES = [torch.float32, torch.float16, torch.bfloat16]

FIXED_SCHEMES = [Scheme.on(name) for name, info in GRID_INFO.items() if info.bits]
"""The scheme of each grid that fixes its own bits and groups: IQ4, the K-quants, FP4 and block FP8."""
EVERY_GRID = [
    *(Scheme(bits=bits, groupsize=32) for bits in (2, 3, 4, 5, 6, 8)),
    Scheme(bits=4, groupsize=32, symmetric=False),
    Scheme(bits=8, groupsize=None, type=FLOAT8),
    *(Scheme(bits=bits, groupsize=32, type="affine") for bits in (2, 3, 4, 5, 6, 8)),
    *FIXED_SCHEMES,
]


def awkward_matrix(rows: int, columns: int) -> Tensor:
    """Random, but for rows that are zero, tiny, constant, all positive and all negative, and a tiny group."""
    w = torch.randn(rows, columns, generator=torch.Generator().manual_seed(rows + columns))
    w[0], w[1], w[2], w[3], w[4] = 0, w[1] * 1e-8, 0.5, w[3].abs() + 1, -w[4].abs() - 1
    w[5, :64] *= 1e-8
    return w


def quantize(w: Tensor, scheme: Scheme, dtype: torch.dtype = torch.float16) -> QuantizedWeight:
    return rounded(w, scheme, dtype)


def random_weight(scheme, rows, columns, dtype=torch.float16, *, seed=0, hostile=True):
    """A weight whose stored numbers are all random, and whose values are mostly under 1.

    If `hostile`, its scales and offsets are zero or negative in places, wherever their type allows that.
    `dtype` is that of the scales, on a grid that does not fix it.
    """
    generator = torch.Generator().manual_seed(seed)
    info = scheme.grid_info
    groups = columns // scheme.group(columns)

    def integers(least, greatest, width, dtype=torch.uint8):
        return torch.randint(least, greatest + 1, (rows, width), generator=generator).to(dtype)

    def floats(size, width, dtype, signed=True):
        values = (torch.rand(rows, width, generator=generator) * 0.9 + 0.1) * size
        if hostile:
            chance = torch.rand(rows, width, generator=generator)
            values = values.where(chance > 0.1, 0)
            values = values.where(chance < 0.6, -values) if signed else values
        return values.to(dtype)

    codes = integers(0, 2**scheme.bits - 1, columns)
    top_level = 127 if scheme.type.startswith("iq4") else 2**scheme.bits
    if scheme.type in (FLOAT8, FP8_BLOCK):
        codes = codes.where(codes & 0x7F != 0x7F, 0)  # Those two codes are NaN.
        top_level = 448
    fields = {"scales": floats(1 / top_level, groups, dtype), "zeros": None}
    if not scheme.symmetric:
        fields["zeros"] = integers(0, 2**scheme.bits - 1, groups)
    if info.sub_scale_bits:
        least, greatest = sub_scale_range(scheme)
        blocks = columns // SUPER_BLOCK
        fields["scales"] = integers(
            least if hostile else 1, greatest, groups, torch.int8 if least else torch.uint8
        )
        fields["super_scales"] = floats(1 / (top_level * greatest), blocks, torch.float16)
        if info.has_offsets:
            fields["offsets"] = integers(0, greatest, groups)
            fields["super_offsets"] = floats(0.5 / greatest, blocks, torch.float16)
    elif info.has_offsets:
        fields["offsets"] = floats(0.5, groups, dtype)
    elif scheme.type == NVFP4:
        fields["scales"] = floats(448, groups, torch.float8_e4m3fn, signed=False)
        fields["super_scales"] = torch.full((rows, 1), 2.0**-12)
    elif scheme.type == MXFP4:
        fields["scales"] = integers(118, 124, groups)
    elif scheme.type == FP8_BLOCK:
        first_rows = torch.arange(rows) // info.row_multiple * info.row_multiple
        fields["scales"] = floats(1 / top_level, groups, torch.float32)[first_rows]
    input_scale = torch.tensor([2.0**-8]) if scheme.static else None
    return QuantizedWeight(codes=codes, scheme=scheme, input_scale=input_scale, **fields)
