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

WORD_BITS = 32


def packed_words(count: int, bits: int) -> int:
    """Return the 32-bit words that `count` codes take when they are packed with no gaps."""
    return math.ceil(count * bits / WORD_BITS)


def packed_bytes(count: int, bits: int) -> int:
    return packed_words(count, bits) * WORD_BITS // 8


def one_scale_a_group(rows: int, groups: int, itemsize: int) -> int:
    return rows * groups * itemsize


@dataclass(frozen=True)
class GridInfo:
    title: str
    """What a message calls weights on this grid. `{bits}` stands for the width of a code."""
    scale_bytes: Callable[[int, int, int], int] = one_scale_a_group
    """The size of a weight's scales, from its rows, the groups in a row, and the bytes of a float."""
    has_zero_points: bool = False
    """Whether its groups can store a zero point, so that a scheme on it may be asymmetric."""
    hardware_type: str | None = None
    """The number type in which a GPU would multiply these weights, if they are made for one."""


GRID_INFO: dict[str, GridInfo] = {
    INTEGER: GridInfo("int{bits}", has_zero_points=True),
    FLOAT8: GridInfo("FP8", hardware_type="FP8"),
}
