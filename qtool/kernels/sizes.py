"""Arithmetic on sizes, for kernels that work in whole panels, tiles or cache lines."""


def ceil_div(dividend: int, divisor: int) -> int:
    return (dividend + divisor - 1) // divisor


def round_up(size: int, multiple: int) -> int:
    return ceil_div(size, multiple) * multiple
