"""Filling in the page of a comparison."""

from collections.abc import Sequence
from pathlib import Path

from qtool.evaluate.comparison import COLUMNS, Comparison
from qtool.evaluate.report import scatter, templates
from qtool.evaluate.report.paths import short_names, without_folders
from qtool.evaluate.report.plots import WIDTH


def render(comparison: Comparison, inputs: Sequence[Path]) -> str:
    """The page must not say where the `inputs` lie."""
    # The plot marks each dot with its row's number, since a name may be a long spec.
    numbers = []
    measurements = []
    for number, row in enumerate(comparison.rows, 1):
        if row.kl is not None and row.size_bytes is not None:
            numbers.append(number)
            measurements.append(scatter.Measurement(row.size_bytes / 1e6, row.kl, row.kl_standard_error or 0))
    return templates.render(
        "comparison.html",
        comparison=comparison,
        columns=COLUMNS,
        texts=list(short_names(comparison.texts).values()),
        private=lambda text: without_folders(text, inputs),
        plot=scatter.scatter(measurements) if measurements else None,
        numbers=numbers,
        width=WIDTH,
        height=scatter.HEIGHT,
    )
