"""Where a plot's marks lie. The template draws them."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import cycle
from typing import NamedTuple

# These give the size of the area inside the axes.
WIDTH = 800
HEIGHT = 220
_MOST_X_TICKS = 12
_MOST_Y_TICKS = 5
# This is Okabe and Ito's palette, which colour-blind readers can tell apart, with a grey.
COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#8a8a8a")
_IN_BLOCK = re.compile(r"model\.layers\.(?P<block>\d{1,4})\..*\.(?P<linear>\w+)")


class Point(NamedTuple):
    position: int  # This is the number of a window or a block, along the x axis.
    value: float
    label: str


class Mark(NamedTuple):
    """A point in SVG's coordinates, in which y grows downward."""

    x: float
    y: float
    tooltip: str


@dataclass(frozen=True)
class Series:
    name: str
    colour: str
    marks: list[Mark]


@dataclass(frozen=True)
class Plot:
    """Each tick is a coordinate and its label. `step` is the distance between two positions."""

    series: list[Series]
    step: float
    x_ticks: list[tuple[float, int]]
    y_ticks: list[tuple[float, str]]


def round_interval(span: float, most_ticks: int) -> float:
    """Return the least round number (1, 2, 5, 10 and so on) that cuts `span` into at most so many parts."""
    unit = 10.0 ** math.floor(math.log10(span / most_ticks))
    nearly_span = span * 0.999  # An exact fit must not be lost to rounding.
    return next(unit * factor for factor in (1, 2, 5, 10) if unit * factor * most_ticks >= nearly_span)


def plot(points_by_series: Mapping[str, Sequence[Point]]) -> Plot | None:
    """Lay out some series on shared axes. Return None if they have no points."""
    all_points = [point for points in points_by_series.values() for point in points]
    if not all_points:
        return None
    positions = 1 + max(point.position for point in all_points)
    step = WIDTH / positions
    x_interval = max(1, int(round_interval(positions, _MOST_X_TICKS)))

    highest = max(1e-9, *(point.value for point in all_points))  # An axis cannot have a span of zero.
    y_interval = round_interval(highest, _MOST_Y_TICKS)
    intervals = math.ceil(highest / y_interval)
    top = y_interval * intervals

    def x_of(position: int) -> float:
        return round((position + 0.5) * step, 2)

    def y_of(share_of_top: float) -> float:
        return round(HEIGHT * (1 - share_of_top), 2)

    def mark(point: Point) -> Mark:
        return Mark(x_of(point.position), y_of(point.value / top), f"{point.label}: {point.value:.4g}")

    series = [
        Series(name, colour, [mark(point) for point in points])
        for (name, points), colour in zip(points_by_series.items(), cycle(COLOURS))
    ]
    return Plot(
        series=series,
        step=step,
        x_ticks=[(x_of(position), position) for position in range(0, positions, x_interval)],
        y_ticks=[(y_of(index / intervals), f"{index * y_interval:.3g}") for index in range(intervals + 1)],
    )


def by_layer(errors: Mapping[str, float]) -> Plot | None:
    """Lay out a line for each kind of linear, over the blocks."""
    points: dict[str, list[Point]] = {}
    for module, error in errors.items():
        if match := _IN_BLOCK.fullmatch(module):
            points.setdefault(match["linear"], []).append(Point(int(match["block"]), error, module))
    return plot(points)
