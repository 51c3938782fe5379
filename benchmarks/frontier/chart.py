"""The plot of KL against size, as an SVG with a panel for each model and judge."""

from pathlib import Path
from statistics import mean

import jinja2

from qtool.evaluate.report import plots, scatter

_MAKERS = ("qtool", "llama.cpp", "llm-compressor", "auto-round")


def _panel(title: str, results: list[dict]) -> dict:
    """Of a peer's recipes for one format, only the closest is drawn."""
    best: dict[tuple[str, str], dict] = {}
    for result in sorted(results, key=lambda result: mean(result["kl"].values())):
        best.setdefault((result["maker"], result["label"].partition("-")[0]), result)
    measurements = [
        scatter.Measurement(result["bytes"] / 1e6, mean(result["kl"].values())) for result in best.values()
    ]
    plot = scatter.scatter(measurements)
    marks = [(dot, maker, name) for dot, (maker, name) in zip(plot.dots, best, strict=True)]
    makers = [maker for maker in _MAKERS if any(maker == each for each, _ in best)]
    return {"title": title, "plot": plot, "marks": marks, "makers": makers}


def write(results_by_model: dict[str, list[dict]], path: Path) -> None:
    panels = []
    for model, results in results_by_model.items():
        for is_gguf, kind in (
            (True, "GGUF files, scored by llama.cpp"),
            (False, "folders, scored by transformers"),
        ):
            if alike := [result for result in results if result["is_gguf"] == is_gguf]:
                panels.append(_panel(f"{model.rpartition('/')[2]}: {kind}", alike))
    source = Path(__file__).with_name("chart.svg.jinja").read_text()
    template = jinja2.Template(source, autoescape=True, trim_blocks=True, lstrip_blocks=True)
    colours = dict(zip(_MAKERS, plots.COLOURS, strict=False))
    path.write_text(
        template.render(panels=panels, colours=colours, width=plots.WIDTH, height=scatter.HEIGHT) + "\n"
    )
