"""A scheme on each grid, for the benchmarks that compare the grids."""

from qtool.spec import Scheme
from qtool.spec.grids import AFFINE, GRID_INFO

EACH_GRID = [
    Scheme(bits=4, groupsize=32),  # This is first, as the others' baseline.
    *(Scheme(bits=bits, groupsize=32) for bits in (2, 3, 5, 6)),
    Scheme(bits=4, groupsize=64, type=AFFINE),
    *(Scheme.on(grid) for grid, info in GRID_INFO.items() if info.bits),
]
