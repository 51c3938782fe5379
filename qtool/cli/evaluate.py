"""eval."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from qtool import api
from qtool.cli import options as o
from qtool.cli.console import console, printable, table
from qtool.errors import CheckError


def eval_(
    model: o.Model = None,
    text: Annotated[
        list[Path] | None,
        Option(help="Text, JSON, CSV or Parquet to score, or FILE#COLUMN; repeatable.", metavar="FILE"),
    ] = None,
    reference: Annotated[
        str | None, Option(metavar="MODEL", help="Also give KL from this model.", autocompletion=o.MODELS)
    ] = None,
    seq_length: Annotated[
        int | None, Option(min=2, help="Tokens in a window. Default: 512, and 4096 for tasks.")
    ] = None,
    limit: Annotated[
        int | None, Option(min=1, help="Score this many windows of each text, and examples of each task.")
    ] = None,
    max_kl: Annotated[float | None, Option(help="Exit 4 if KL from the reference is over this.")] = None,
    max_ppl_ratio: Annotated[
        float | None, Option(help="Exit 4 if perplexity is over this many times the reference's.")
    ] = None,
    report: Annotated[Path | None, Option(help="Write an HTML page with plots and samples.")] = None,
    prompts: Annotated[
        list[str] | None, Option("--prompt", help="For a sample in the report; repeatable.", metavar="TEXT")
    ] = None,
    force: Annotated[bool, Option("--force", help="Replace the report if it exists.")] = False,
    tasks: Annotated[list[str] | None, Option(metavar="A,B", help="lm-eval's tasks to run.")] = None,
    include_path: Annotated[Path | None, Option(help="A folder of your own lm-eval tasks.")] = None,
    num_fewshot: Annotated[
        int | None, Option(min=0, help="Solved examples before each question. Default: the task's own.")
    ] = None,
    **options: Any,
) -> None:
    """Measure perplexity, KL divergence from a reference, and lm-eval's tasks."""
    options |= {"seq_length": seq_length, "limit": limit, "max_kl": max_kl, "max_ppl_ratio": max_ppl_ratio}
    options |= {"tasks": tasks, "include_path": include_path, "num_fewshot": num_fewshot}
    try:
        found = api.evaluate(
            model, text, reference=reference, report=report, prompts=prompts, force=force, **options
        ).data()
    except CheckError as error:
        if error.found:
            console.stream(_tables(error.found) + "\n")
        raise
    console.result(found, _tables(found))


def _tables(found: Mapping[str, Any]) -> str:
    tables = []
    if texts := found.get("texts"):
        columns = [found, *texts.values()] if len(texts) > 1 else [found]
        names = [name for name, value in next(iter(texts.values())).items() if value is not None]
        rows = [(name, *(_cell(column[name]) for column in columns)) for name in names]
        tables.append([("", "all", *texts), *rows] if len(texts) > 1 else rows)
    if "tasks" in found:
        tables.append(_task_rows(found["tasks"], found["reference_tasks"]))
    return printable("\n\n".join(map(table, tables)))


def _cell(value: float | None) -> str:
    return "" if value is None else str(value) if isinstance(value, int) else f"{value:.4f}"


def _task_rows(tasks: Mapping[str, Any], reference: Mapping[str, Any] | None) -> list[tuple[str, ...]]:
    columns = {"model": tasks} | ({"reference": reference} if reference else {})
    rows = [
        (task, metric, *(_cell(column[task].get(metric)) for column in columns.values()))
        for task, metrics in tasks.items()
        for metric, value in metrics.items()
        if value is not None or "_stderr" not in metric
    ]
    return [("task", "metric", *columns), *rows]
