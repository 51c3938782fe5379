"""What planning knows about each grid: its names and its size. This module needs no torch.

A grid is the set of values that a quantized weight may take. Its arithmetic is in `qtool.numerics.grids`,
under the same name.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

# These are values of `Scheme.type`.
INTEGER = "int"
FLOAT8 = "fp"
AFFINE = "affine"
IQ4_NL = "iq4_nl"
IQ4_XS = "iq4_xs"
Q2_K = "q2_k"
Q3_K = "q3_k"
Q4_K = "q4_k"
Q5_K = "q5_k"
Q6_K = "q6_k"
NVFP4 = "nvfp4"
MXFP4 = "mxfp4"
FP8_BLOCK = "fp8_block"

K_QUANTS = (Q2_K, Q3_K, Q4_K, Q5_K, Q6_K)

SUPER_BLOCK = 256
"""On a grid with two levels of scales, this many weights of a row share the scale of their scales."""
FP8_BLOCK_SIZE = 128
WORD_BITS = 32

_FLOAT16_BYTES = 2
_FLOAT32_BYTES = 4


def packed_words(count: int, bits: int) -> int:
    """Return the 32-bit words that `count` codes take when they are packed with no gaps."""
    return math.ceil(count * bits / WORD_BITS)


def packed_bytes(count: int, bits: int) -> int:
    return packed_words(count, bits) * WORD_BITS // 8


def one_scale_a_group(rows: int, groups: int, itemsize: int) -> int:
    return rows * groups * itemsize


def _scale_and_offset_a_group(rows: int, groups: int, itemsize: int) -> int:
    return 2 * rows * groups * itemsize


def _one_byte_a_group(rows: int, groups: int, itemsize: int) -> int:
    return rows * groups


def _one_byte_a_group_and_a_global_scale(rows: int, groups: int, itemsize: int) -> int:
    return rows * groups + _FLOAT32_BYTES


def _one_scale_a_block(rows: int, groups: int, itemsize: int) -> int:
    return math.ceil(rows / FP8_BLOCK_SIZE) * groups * _FLOAT32_BYTES


@dataclass(frozen=True)
class GridInfo:
    title: str
    """What a message calls weights on this grid. `{bits}` stands for the width of a code."""
    scale_bytes: Callable[[int, int, int], int] = one_scale_a_group
    """The size of a weight's scales and offsets, from its rows, a row's groups, and the bytes of a float."""
    has_zero_points: bool = False
    """Whether its groups can store a zero point, so that a scheme on it may be asymmetric."""
    hardware_type: str | None = None
    """The number type in which a GPU would multiply these weights, if they are made for one."""
    bits: int | None = None
    """The width of a code, if the grid fixes it."""
    groupsize: int | None = None
    """The size of a group, if the grid fixes it."""
    takes_larger_groups: bool = False
    """Whether a group may also be a multiple of `groupsize`."""
    width_multiple: int = 1
    """A weight's width must be a multiple of this, as well as of its group size."""
    row_multiple: int = 1
    """This many neighbouring rows share their scales. A weight's last run of them may be shorter."""
    has_offsets: bool = False
    """Whether each group has an offset beside its scale."""
    has_float_scales: bool = True
    """Whether its scales are floats of a dtype that the format chooses. Otherwise the grid fixes the type."""
    sub_scale_bits: int | None = None
    """With two levels of scales, the width of the integer that is a group's scale, and of its offset."""
    divides_rows: bool = True
    """Whether a row that is already rounded can be divided by a number, with next to no further error."""


def _two_level(
    title: str,
    *,
    bits: int,
    groupsize: int,
    sub_scale_bits: int,
    has_offsets: bool = False,
    divides_rows: bool = True,
) -> GridInfo:
    def scale_bytes(rows: int, groups: int, itemsize: int) -> int:
        one_kind = groups * sub_scale_bits // 8 + groups * groupsize // SUPER_BLOCK * _FLOAT16_BYTES
        return rows * one_kind * (2 if has_offsets else 1)

    return GridInfo(
        title,
        scale_bytes,
        bits=bits,
        groupsize=groupsize,
        width_multiple=SUPER_BLOCK,
        has_offsets=has_offsets,
        has_float_scales=False,
        sub_scale_bits=sub_scale_bits,
        divides_rows=divides_rows,
    )


GRID_INFO: dict[str, GridInfo] = {
    INTEGER: GridInfo("int{bits}", has_zero_points=True),
    FLOAT8: GridInfo("FP8", hardware_type="FP8"),
    AFFINE: GridInfo("affine int{bits}", _scale_and_offset_a_group, has_offsets=True),
    IQ4_NL: GridInfo("IQ4_NL", bits=4, groupsize=32, takes_larger_groups=True, width_multiple=32),
    # The super-scales of IQ4_XS and Q6_K are often subnormal in float16, so they would be divided coarsely.
    IQ4_XS: _two_level("IQ4_XS", bits=4, groupsize=32, sub_scale_bits=6, divides_rows=False),
    Q2_K: _two_level("Q2_K", bits=2, groupsize=16, sub_scale_bits=4, has_offsets=True),
    Q3_K: _two_level("Q3_K", bits=3, groupsize=16, sub_scale_bits=6),
    Q4_K: _two_level("Q4_K", bits=4, groupsize=32, sub_scale_bits=6, has_offsets=True),
    Q5_K: _two_level("Q5_K", bits=5, groupsize=32, sub_scale_bits=6, has_offsets=True),
    Q6_K: _two_level("Q6_K", bits=6, groupsize=16, sub_scale_bits=8, divides_rows=False),
    NVFP4: GridInfo(
        "NVFP4",
        _one_byte_a_group_and_a_global_scale,
        hardware_type="FP4",
        bits=4,
        groupsize=16,
        width_multiple=16,
        has_float_scales=False,
        divides_rows=False,
    ),
    MXFP4: GridInfo(
        "MXFP4",
        _one_byte_a_group,
        hardware_type="FP4",
        bits=4,
        groupsize=32,
        width_multiple=32,
        has_float_scales=False,
        divides_rows=False,
    ),
    FP8_BLOCK: GridInfo(
        "block FP8",
        _one_scale_a_block,
        hardware_type="FP8",
        bits=8,
        groupsize=FP8_BLOCK_SIZE,
        width_multiple=FP8_BLOCK_SIZE,
        row_multiple=FP8_BLOCK_SIZE,
        has_float_scales=False,
        divides_rows=False,
    ),
}
