"""The command `eval`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Unpack

from typer import Option

from qtool import api
from qtool.api.options import EvaluateOptions
from qtool.cli.console import console, printable, table
from qtool.cli.options import MODELS_OR_FILES, ModelArgument
from qtool.errors import CheckError


def eval_(
    model: ModelArgument = None,
    text: Annotated[
        list[Path] | None,
        Option(help="Text, JSON, CSV or Parquet to score, or FILE#COLUMN; repeatable.", metavar="FILE"),
    ] = None,
    reference: Annotated[
        str | None,
        Option(metavar="MODEL", help="Also give KL from this model.", autocompletion=MODELS_OR_FILES),
    ] = None,
    **options: Unpack[EvaluateOptions],
) -> None:
    """Measure perplexity, KL divergence from a reference, and lm-eval's tasks.

    Examples:
      qtool eval smollm2-135m --text held-out.txt
      qtool eval model.so --text held-out.txt --reference smollm2-135m --max-kl 0.2
      qtool eval smollm2-135m --quant int4 --tasks hellaswag --limit 100
    """
    try:
        results = api.evaluate(model, text, reference=reference, **options).data()
    except CheckError as error:
        if error.found:  # A gate failed, and the user still wants to see the scores.
            console.stream(_tables(error.found) + "\n")
        raise
    console.result(results, _tables(results))


def _tables(results: Mapping[str, Any]) -> str:
    tables = []
    if results.get("texts"):
        tables.append(table(_text_rows(results)))
    if "tasks" in results:
        tables.append(table(_task_rows(results["tasks"], results["reference_tasks"])))
    return printable("\n\n".join(tables))


def _text_rows(results: Mapping[str, Any]) -> list[tuple[str, ...]]:
    """Return a row for each score. With several texts, each has a column after that of all together."""
    texts = results["texts"]
    first_text = next(iter(texts.values()))
    scores = [score for score, value in first_text.items() if value is not None]
    if len(texts) == 1:
        return [(score, _cell(results[score])) for score in scores]
    columns = [results, *texts.values()]
    rows = [(score, *(_cell(column[score]) for column in columns)) for score in scores]
    return [("", "all", *texts), *rows]


def _task_rows(tasks: Mapping[str, Any], reference: Mapping[str, Any] | None) -> list[tuple[str, ...]]:
    columns = {"model": tasks}
    if reference:
        columns["reference"] = reference
    rows = [("task", "metric", *columns)]
    for task, metrics in tasks.items():
        for metric, value in metrics.items():
            if value is None and "_stderr" in metric:
                continue
            rows.append((task, metric, *(_cell(column[task].get(metric)) for column in columns.values())))
    return rows


def _cell(value: float | None) -> str:
    if value is None:
        return ""
    return str(value) if isinstance(value, int) else f"{value:.4f}"
