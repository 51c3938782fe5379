"""The page. Jinja escapes every value, since names, texts and samples may hold markup."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path
from typing import Any

import jinja2

import qtool
from qtool.evaluate.report import plots
from qtool.evaluate.report.paths import short_names, without_folders
from qtool.evaluate.report.samples import Sample
from qtool.evaluate.scores import Window
from qtool.formats.manifest import Manifest
from qtool.system.output import staged
from qtool.tokenizers import Tokenizer

_WORST = 5


@dataclass(frozen=True)
class Findings:
    names: Sequence[str]  # the model's, and any reference's
    results: Mapping[str, Any]
    manifest: Manifest | None
    windows: Mapping[str, Sequence[Window]]  # by text
    samples: Sequence[Sample]
    failures: Sequence[str]
    warnings: Sequence[str]
    inputs: Sequence[Path]  # The page must not say where these lie.


def _number(value: object) -> object:
    return "" if value is None else f"{value:.4g}" if isinstance(value, float) else value


def _without_paths(findings: Findings) -> Findings:
    names = short_names(findings.windows)
    texts = {names[text]: scores for text, scores in findings.results.get("texts", {}).items()}
    return replace(
        findings,
        results={**findings.results, "texts": texts},
        windows={names[text]: windows for text, windows in findings.windows.items()},
        warnings=[without_folders(warning, findings.inputs) for warning in findings.warnings],
    )


def render(findings: Findings, tokenizer: Tokenizer) -> str:
    findings = _without_paths(findings)
    compared = len(findings.names) > 1
    places = count()
    scored = [
        (
            name,
            next(places),
            max(window.kl if compared else window.loss, 0) / window.tokens,
            window.start,
        )
        for name, windows in findings.windows.items()
        for window in windows
    ]
    bars = {
        name: [(at, value, f"{name}, window {at}") for text, at, value, _ in scored if text == name]
        for name in findings.windows
    }
    kind, errors = (findings.manifest or Manifest()).layer_errors()
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters["number"] = _number
    return environment.from_string(Path(__file__).with_name("page.html").read_text(encoding="utf-8")).render(
        **vars(findings),
        version=qtool.__version__,
        compared=compared,
        error_kind=kind,
        by_layer=plots.by_layer(errors),
        worst_layers=sorted(errors.items(), key=lambda item: -item[1])[:_WORST],
        by_text=plots.plot(bars),
        worst_windows=[
            (name, at, value, tokenizer.decode(ids))
            for name, at, value, ids in sorted(scored, key=lambda each: -each[2])[:_WORST]
        ],
        width=plots.WIDTH,
        height=plots.HEIGHT,
    )


def write(path: Path, findings: Findings, tokenizer: Tokenizer, force: bool) -> None:
    with staged(path, folder=False, force=force) as draft:
        draft.write_text(render(findings, tokenizer), encoding="utf-8", errors="replace")
