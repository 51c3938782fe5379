"""Filling in the page of one model's evaluation."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from qtool.errors import option
from qtool.evaluate.report import plots, templates
from qtool.evaluate.report.paths import short_names, without_folders
from qtool.evaluate.report.samples import Sample
from qtool.evaluate.scores import Window
from qtool.formats.manifest import Manifest
from qtool.tokenizers import Tokenizer

_WORST_SHOWN = 5


@dataclass(frozen=True)
class Findings:
    """All that an evaluation found."""

    names: Sequence[str]  # The model's name comes first, and then the reference's if there is one.
    results: Mapping[str, Any]
    manifest: Manifest | None
    windows: Mapping[str, Sequence[Window]]  # These are the scored windows of each text.
    samples: Sequence[Sample]
    failures: Sequence[str]
    warnings: Sequence[str]
    inputs: Sequence[Path]  # The page must not say where these lie.


@dataclass(frozen=True)
class _WindowRow:
    text: str
    number: int  # The windows of all texts are numbered together.
    value: float  # This is the mean KL if there is a reference, and otherwise the mean loss.
    start: Sequence[int]


def _without_paths(findings: Findings) -> Findings:
    names = short_names(findings.windows)
    texts = {names[text]: scores for text, scores in findings.results.get("texts", {}).items()}
    return replace(
        findings,
        results={**findings.results, "texts": texts},
        windows={names[text]: windows for text, windows in findings.windows.items()},
        warnings=[without_folders(warning, findings.inputs) for warning in findings.warnings],
    )


def _window_rows(findings: Findings, *, compared: bool) -> list[_WindowRow]:
    rows: list[_WindowRow] = []
    for text, windows in findings.windows.items():
        for window in windows:
            total = window.kl if compared else window.loss
            mean = max(total, 0) / window.tokens
            rows.append(_WindowRow(text=text, number=len(rows), value=mean, start=window.start))
    return rows


def render(findings: Findings, tokenizer: Tokenizer) -> str:
    findings = _without_paths(findings)
    compared = len(findings.names) > 1

    rows = _window_rows(findings, compared=compared)
    bars: dict[str, list[plots.Point]] = {text: [] for text in findings.windows}
    for row in rows:
        bars[row.text].append(plots.Point(row.number, row.value, f"{row.text}, window {row.number}"))
    worst_rows = sorted(rows, key=lambda row: row.value, reverse=True)[:_WORST_SHOWN]

    error_kind, errors = (findings.manifest or Manifest()).layer_errors()
    worst_modules = sorted(errors, key=lambda module: errors[module], reverse=True)[:_WORST_SHOWN]
    return templates.render(
        "page.html",
        **vars(findings),
        compared=compared,
        reference_option=option("reference"),
        error_kind=error_kind,
        by_layer=plots.by_layer(errors),
        worst_layers=[(module, errors[module]) for module in worst_modules],
        by_text=plots.plot(bars),
        worst_windows=[(row.text, row.number, row.value, tokenizer.decode(row.start)) for row in worst_rows],
        width=plots.WIDTH,
        height=plots.HEIGHT,
    )


def write(path: Path, findings: Findings, tokenizer: Tokenizer, force: bool) -> None:
    templates.write(path, render(findings, tokenizer), force=force)
