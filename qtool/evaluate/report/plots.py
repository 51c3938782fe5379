"""Where a plot's marks lie. The template draws them."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

WIDTH, HEIGHT = 800, 220  # of the area inside the axes
_COLOURS = (
    "#0072b2",
    "#e69f00",
    "#009e73",
    "#cc79a7",
    "#56b4e9",
    "#d55e00",
    "#8a8a8a",
)  # after Okabe and Ito

Point = tuple[int, float, str]  # its place along the axis, its value, and what it is


@dataclass(frozen=True)
class Series:
    name: str
    colour: str
    marks: list[tuple[float, float, str]]  # x, y and a tooltip


@dataclass(frozen=True)
class Plot:
    series: list[Series]
    step: float  # between two places
    x_ticks: list[tuple[float, int]]
    y_ticks: list[tuple[float, str]]


def _round_step(span: float, most: int) -> float:
    """The least of 1, 2, 5, 10 and so on that cuts `span` into at most so many."""
    unit = 10.0 ** math.floor(math.log10(span / most))
    return next(unit * factor for factor in (1, 2, 5, 10) if unit * factor * most >= span * 0.999)


def plot(points: Mapping[str, Sequence[Point]]) -> Plot | None:
    if not (every := [point for each in points.values() for point in each]):
        return None
    places, highest = 1 + max(at for at, _, _ in every), max(1e-9, *(value for _, value, _ in every))
    rise, step = _round_step(highest, 5), WIDTH / places
    top = rise * (ticks := math.ceil(highest / rise))

    def mark(at: int, value: float, what: str) -> tuple[float, float, str]:
        return round((at + 0.5) * step, 2), round(HEIGHT * (1 - value / top), 2), f"{what}: {value:.4g}"

    return Plot(
        [
            Series(name, _COLOURS[index % len(_COLOURS)], [mark(*point) for point in each])
            for index, (name, each) in enumerate(points.items())
        ],
        step,
        [(round((at + 0.5) * step, 2), at) for at in range(0, places, max(1, int(_round_step(places, 12))))],
        [(round(HEIGHT * (1 - index / ticks), 2), f"{index * rise:.3g}") for index in range(ticks + 1)],
    )


def by_layer(errors: Mapping[str, float]) -> Plot | None:
    """A line for each kind of linear, over the blocks."""
    points: dict[str, list[Point]] = {}
    for module, error in errors.items():
        if found := re.fullmatch(r"model\.layers\.(\d{1,4})\..*\.(\w+)", module):
            points.setdefault(found[2], []).append((int(found[1]), error, module))
    return plot(points)
