"""The figures that the GPU path is designed to reach, for Llama-3-8B on an H100, beside those of a run.

It reads only rows, so it works where qtool cannot be imported.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

Rows = Mapping[str, Sequence[dict]]

_LARGE_SHAPES = ("28672x4096", "4096x14336")
_ALL_SHAPES = (*_LARGE_SHAPES, "6144x4096", "4096x4096")
_DECODE_BATCHES = (1, 2, 4, 8, 16)
_PREFILL_BATCH = 512


def _figure(rows: Rows, step: str, column: str, labels: dict | None = None) -> float:
    """Raise LookupError if the first row with these labels is absent, or has no such figure."""
    matches = [row for row in rows[step] if (labels or {}).items() <= row.items()]
    return matches[0][column]


def launches_per_token(rows: Rows) -> int | None:
    try:
        return int(_figure(rows, "launches", "launches", {"kernel": "all"}))
    except LookupError:
        return None


def _product_time(rows: Rows, kernel: str, shape: str, batch: int) -> float:
    return _figure(rows, "timings", "us", {"kernel": kernel, "shape": shape, "batch": batch})


def _least_speedup(rows: Rows) -> float:
    return min(
        _product_time(rows, "cuBLAS", shape, batch) / _product_time(rows, "cuda", shape, batch)
        for shape in _LARGE_SHAPES
        for batch in _DECODE_BATCHES
    )


def _prefill_slowdown(rows: Rows) -> float:
    ours, theirs = (
        sum(_product_time(rows, kernel, shape, _PREFILL_BATCH) for shape in _ALL_SHAPES)
        for kernel in ("cuda", "cuBLAS")
    )
    return ours / theirs


class _Aim(NamedTuple):
    figure: str
    bound: str
    target: float
    measure: Callable[[Rows], float | None]


_COUNTED = _Aim("launches a token", "at most", 170, launches_per_token)
_TIMED = (
    _Aim(
        "decode tokens/s",
        "at least",
        450,
        lambda rows: _figure(rows, "decode", "decode tokens/s", {"switched off": "nothing"}),
    ),
    _Aim(
        "times cuBLAS's speed: the worst of the MLP's products, batch 1 to 16",
        "at least",
        3.5,
        _least_speedup,
    ),
    _Aim("times cuBLAS's time: a block's four products, batch 512", "at most", 1.3, _prefill_slowdown),
    _Aim(
        "minutes of GPTQ, projected", "at most", 5, lambda rows: _figure(rows, "gptq", "minutes, projected")
    ),
    _Aim("GiB of GPTQ on the GPU", "at most", 8, lambda rows: _figure(rows, "gptq", "peak GiB on the GPU")),
)


def judged(rows: Rows, *, tiny: bool) -> list[dict]:
    """Return a row for each aim. What was not measured at the true size is neither met nor missed."""
    table = []
    for aim in (_COUNTED, *_TIMED):
        try:
            found = None if tiny and aim is not _COUNTED else aim.measure(rows)
        except LookupError:
            found = None
        met = None
        if found is not None:
            met = found <= aim.target if aim.bound == "at most" else found >= aim.target
        table.append({"figure": aim.figure, "aim": f"{aim.bound} {aim.target}", "found": found, "met": met})
    return table
