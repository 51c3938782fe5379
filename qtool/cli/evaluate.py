"""eval."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from qtool.cli import options as o
from qtool.cli.console import console, printable, table
from qtool.cli.request import Request, one_model
from qtool.errors import CheckError, InputError

if TYPE_CHECKING:
    from qtool.documents import Document
    from qtool.tokenizers import Tokenizer

_TEXT_LENGTH = 512
_TASK_LENGTH = 4096


def eval_(
    model: o.Model = None,
    text: Annotated[Path | None, Option(help="A text, JSONL or Parquet file to score.")] = None,
    reference: Annotated[str | None, Option(metavar="MODEL", help="Also give KL from this model.")] = None,
    seq_length: Annotated[
        int | None, Option(min=2, help="Tokens in a window. Default: 512, and 4096 for tasks.")
    ] = None,
    limit: Annotated[
        int | None, Option(min=1, help="Score this many windows of the text, and examples of each task.")
    ] = None,
    max_kl: Annotated[float | None, Option(help="Exit 4 if KL from the reference is over this.")] = None,
    max_ppl_ratio: Annotated[
        float | None, Option(help="Exit 4 if perplexity is over this many times the reference's.")
    ] = None,
    tasks: Annotated[list[str] | None, Option(metavar="A,B", help="lm-eval's tasks to run.")] = None,
    include_path: Annotated[Path | None, Option(help="A folder of your own lm-eval tasks.")] = None,
    num_fewshot: Annotated[
        int | None, Option(min=0, help="Solved examples before each question. Default: the task's own.")
    ] = None,
    quant: o.Quant = None,
    calibration: o.Calibration = None,
    dtype: o.Dtype = None,
    device: o.Device = None,
    threads: o.Threads = None,
    revision: o.Revision = None,
    token: o.Token = None,
    tokenizer_path: o.TokenizerPath = None,
    checkpoint_path: o.CheckpointPath = None,
    artifact_path: o.ArtifactPath = None,
    params_path: o.ParamsPath = None,
    adapter: o.Adapter = None,
    tensor_parallel: o.TensorParallel = None,
) -> None:
    """Measure perplexity, KL divergence from a reference, and lm-eval's tasks."""
    names = [name for each in tasks or () for name in each.replace(",", " ").split()]
    if tasks and not names:
        raise InputError("--tasks is empty. Name a task, such as hellaswag, or leave it out.")
    if text is None and not names:
        raise InputError("There is nothing to score. Give --text FILE, --tasks A,B or both.")
    if not names and (include_path is not None or num_fewshot is not None):
        raise InputError("--include-path and --num-fewshot are for --tasks. Add it, or leave them out.")
    _check_gate("--max-kl", max_kl, text, reference)
    _check_gate("--max-ppl-ratio", max_ppl_ratio, text, reference)

    from qtool.documents import read_documents
    from qtool.runtime import evaluation
    from qtool.runtime.tasks import Tasks

    model = one_model(model, checkpoint_path, artifact_path)
    request = Request(
        model,
        revision,
        token,
        tokenizer_path,
        quant,
        dtype,
        device,
        threads,
        params_path,
        adapter,
        tensor_parallel,
    )
    documents = list(read_documents(text)) if text else []
    suite = Tasks(names, include_path, num_fewshot) if names else None
    opened = request.open()
    other = None if reference is None else Request(reference, token=token, device=request.device).open()
    tokenizer = opened.tokenizer
    if other:
        evaluation.check_comparable(tokenizer, other.tokenizer)
    most = min(each.max_seq_length for each in (opened, other) if each)
    if seq_length and seq_length > most:
        raise InputError(f"--seq-length is {seq_length}, but the model holds {most} tokens. Lower it.")
    text_length = seq_length or max(2, min(_TEXT_LENGTH, most))
    length = (seq_length or min(_TASK_LENGTH, most)) if suite else text_length
    sequences = _windows(documents, tokenizer, text_length, limit)
    if text and not sequences:
        raise InputError(f"{text} holds too little text to predict any token. Give a longer one.")
    with request.quantized(opened, calibration or ()) as final:
        runner = final.load(length)
    baseline = other.load(length) if other else None

    found: dict[str, Any] = {"kernels": runner.kernels}
    tables: list[Sequence[tuple[str, ...]]] = []
    failures = []
    if text:
        scores = evaluation.evaluate(runner, sequences, baseline, console.progress)
        found |= {**asdict(scores), "seq_length": text_length}
        tables.append([(name, _cell(value)) for name, value in asdict(scores).items() if value is not None])
        failures = evaluation.failed_gates(scores, max_kl, max_ppl_ratio)
    if suite:
        found |= {"task_seq_length": length}
        found["tasks"] = suite.run(runner, tokenizer, length, limit, console.progress)
        found["reference_tasks"] = baseline and suite.run(
            baseline, tokenizer, length, limit, console.progress
        )
        tables.append(_task_rows(found["tasks"], found["reference_tasks"]))
    shown = printable("\n\n".join(map(table, tables)))
    if failures:
        console.stream(shown + "\n")
        remedy = "Use more bits, smaller groups or a calibrated method."
        raise CheckError(" ".join([*failures, remedy]), found)
    console.result(found, shown)


def _check_gate(flag: str, limit: float | None, text: Path | None, reference: str | None) -> None:
    if limit is None:
        return
    if not 0 <= limit < math.inf:
        raise InputError(f"{flag} is {limit}. Give a number from 0 up.")
    if reference is None:
        raise InputError(f"{flag} compares two models. Name the original with --reference.")
    if text is None:
        raise InputError(f"{flag} is measured on a text, not on tasks. Give one with --text.")


def _windows(
    documents: Sequence["Document"], tokenizer: "Tokenizer", length: int, limit: int | None
) -> list[list[int]]:
    from qtool.documents import encode, prefix
    from qtool.runtime.evaluation import spread, windows

    each = (windows([encode(d, tokenizer)], prefix(d, tokenizer), length, None) for d in documents)
    return spread([window for found in each for window in found], limit)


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
