"""Where the marks lie in a plot of KL against size. The axis of KL is logarithmic."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from qtool.evaluate.report.plots import WIDTH, round_interval

HEIGHT = 360
_MOST_X_TICKS = 8
_MARGIN = 0.05  # Each end of the size axis leaves this share of the largest size free.
_LEAST_KL = 1e-5  # A logarithmic axis has no zero, so a smaller KL is drawn here.


class Measurement(NamedTuple):
    megabytes: float
    kl: float
    standard_error: float = 0.0


class Dot(NamedTuple):
    """A point in SVG's coordinates, in which y grows downward, with the two ends of its error bar."""

    x: float
    y: float
    top: float
    bottom: float


@dataclass(frozen=True)
class Scatter:
    """Each tick is a coordinate and its label."""

    dots: list[Dot]
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]


def _size_ticks(sizes: Sequence[float]) -> list[float]:
    margin = _MARGIN * max(sizes)
    least = max(min(sizes) - margin, 0)
    most = max(sizes) + margin
    interval = round_interval(most - least, _MOST_X_TICKS)
    return [index * interval for index in range(math.floor(least / interval), math.ceil(most / interval) + 1)]


def _kl_ticks(least: float, most: float) -> list[float]:
    """Return the round numbers (1, 2, 5, 10 and so on) from just below `least` to just above `most`."""
    powers = range(math.floor(math.log10(least)) - 1, math.ceil(math.log10(most)) + 1)
    rounds = [factor * 10.0**power for power in powers for factor in (1, 2, 5)]
    first = max(each for each in rounds if each < least)
    last = min(each for each in rounds if each > most)
    return [each for each in rounds if first <= each <= last]


def scatter(measurements: Sequence[Measurement]) -> Scatter:
    """Lay out at least one measurement. The dots keep the measurements' order."""
    sizes = _size_ticks([each.megabytes for each in measurements])
    least = max(min(each.kl for each in measurements), _LEAST_KL)
    most = max(*(each.kl + each.standard_error for each in measurements), _LEAST_KL)
    kls = _kl_ticks(least, most)

    def x_of(megabytes: float) -> float:
        return round(WIDTH * (megabytes - sizes[0]) / (sizes[-1] - sizes[0]), 1)

    def y_of(kl: float) -> float:
        share = math.log(max(kl, kls[0]) / kls[0]) / math.log(kls[-1] / kls[0])
        return round(HEIGHT * (1 - share), 1)

    dots = [
        Dot(x=x_of(megabytes), y=y_of(kl), top=y_of(kl + error), bottom=y_of(kl - error))
        for megabytes, kl, error in measurements
    ]
    return Scatter(
        dots=dots,
        x_ticks=[(x_of(size), f"{size:g}") for size in sizes],
        y_ticks=[(y_of(kl), f"{kl:g}") for kl in kls],
    )
