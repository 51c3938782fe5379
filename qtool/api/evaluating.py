"""The verb `evaluate`."""

import logging
import math
from collections.abc import Collection, Mapping
from dataclasses import asdict, dataclass, field, replace
from itertools import chain
from pathlib import Path
from tempfile import TemporaryFile
from typing import TYPE_CHECKING, Any, Unpack

from qtool.api.model import Model, taking_turns
from qtool.api.options import (
    EvaluateOptions,
    LoadOptions,
    Name,
    Names,
    Texts,
    only,
    optional_path,
    paths,
    with_defaults,
)
from qtool.api.pairing import Pair
from qtool.api.texts import TEXT_LENGTH, documents_of, score_texts, windows_of
from qtool.errors import CheckError, InputError, option
from qtool.system.output import check_output
from qtool.system.progress import warnings_logged

if TYPE_CHECKING:
    from qtool.evaluate.lm_eval_tasks import Metrics
    from qtool.evaluate.scores import Scores, Window
    from qtool.evaluate.windows import WindowFile

log = logging.getLogger(__name__)

_TASK_LENGTH = 4096  # By default, a task's example has at most this many tokens.
_REPORT_SAMPLES = 3  # Without prompts from the user, a report continues this many windows.


@dataclass(frozen=True)
class Evaluation:
    """`scores` are over all the texts, and `texts` has each file's."""

    kernels: list[str]
    scores: "Scores | None" = None
    texts: dict[str, "Scores"] = field(default_factory=dict)
    seq_length: int | None = None
    tasks: dict[str, "Metrics"] | None = None
    reference_tasks: dict[str, "Metrics"] | None = None
    task_seq_length: int | None = None
    report: Path | None = None
    warnings: list[str] = field(default_factory=list)

    def data(self) -> dict[str, Any]:
        """Return the results as `qtool eval --json` gives them."""
        found = asdict(self)
        data = {"kernels": found["kernels"]}
        if self.scores:
            data |= found["scores"] | {name: found[name] for name in ("seq_length", "texts")}
        if self.tasks is not None:
            data |= {name: found[name] for name in ("task_seq_length", "tasks", "reference_tasks")}
        if self.report:
            data["report"] = str(self.report.absolute())
        return data


def evaluate(
    model: Model | Name | None,
    text: Names = None,
    *,
    reference: Model | Name | None = None,
    **given: Unpack[EvaluateOptions],
) -> Evaluation:
    """Score a model on text files and on lm-eval's tasks.

    A gate that fails raises a CheckError whose `found` holds the results. The report is written first.
    """
    options = with_defaults(EvaluateOptions, given)
    files = list(dict.fromkeys(paths(text)))
    task_names = _task_names(options["tasks"])
    report = optional_path(options["report"])
    _check_options(
        options, has_text=bool(files), has_tasks=bool(task_names), has_reference=reference is not None
    )
    pair = Pair(model, reference, only(LoadOptions, given))
    limit = options["limit"]
    progress = options["progress"]

    from qtool.data import split_column
    from qtool.evaluate import report as reports
    from qtool.evaluate.lm_eval_tasks import Tasks
    from qtool.evaluate.report.templates import PAGE_BYTES
    from qtool.evaluate.scores import check_comparable, failed_gates

    with taking_turns(model, reference), warnings_logged() as warnings, TemporaryFile() as scratch:
        # All of the input is checked before any weight is read.
        documents = {file: documents_of(file) for file in files}
        suite = None
        if task_names:
            suite = Tasks(task_names, optional_path(options["include_path"]), options["num_fewshot"])
        pair.settle(gated=options["max_kl"] is not None or options["max_ppl_ratio"] is not None)
        tokenizer = pair.model.tokenizer
        if pair.reference:
            check_comparable(tokenizer, pair.reference.tokenizer)
        text_length, task_length = _lengths(pair, options["seq_length"])
        length = task_length if suite else text_length
        windows = {
            str(file): windows_of(
                file, documents[file], tokenizer, length=text_length, limit=limit, scratch=scratch
            )
            for file in files
        }
        if report:
            inputs = [split_column(file)[0] for file in files]
            inputs += [path for loader in pair.loaders for path in loader.inputs()]
            check_output(report, folder=False, force=options["force"], inputs=inputs, size=PAGE_BYTES)
            spread = _spread_over(windows.values(), _REPORT_SAMPLES)
            prompts = reports.choose_prompts(_listed(options["prompts"]), spread, tokenizer, length)

        pair.model.check_stored_float16()
        runner, manifest = pair.model.load(length)
        reference_runner = pair.reference.load(length)[0] if pair.reference else None

        result = Evaluation(runner.kernels, report=report, warnings=warnings)
        scored = score_texts(windows, runner, reference_runner, progress=progress)
        if scored:
            overall, by_text = _summarize(scored, compared=reference_runner is not None)
            result = replace(result, scores=overall, texts=by_text, seq_length=text_length)
        if suite:
            tasks = suite.run(runner, tokenizer, length, limit, progress)
            result = replace(result, tasks=tasks, task_seq_length=length)
        if suite and reference_runner:
            reference_tasks = suite.run(reference_runner, tokenizer, length, limit, progress)
            result = replace(result, reference_tasks=reference_tasks)

        failures = []
        if result.scores:
            failures = failed_gates(result.scores, options["max_kl"], options["max_ppl_ratio"])
        if report:
            runners = [runner, reference_runner] if reference_runner else [runner]
            findings = reports.Findings(
                names=[loader.name for loader in pair.loaders],
                results=result.data(),
                manifest=manifest,
                windows=scored,
                samples=reports.sample(prompts, runners, tokenizer, progress),
                failures=failures,
                warnings=warnings,
                inputs=inputs,
            )
            reports.write(report, findings, tokenizer, options["force"])
            log.info("Wrote %s.", report)
    if failures:
        remedy = "Use more bits, smaller groups or a calibrated method."
        raise CheckError(" ".join([*failures, remedy]), result.data())
    return result


def _listed(given: Texts) -> list[str]:
    return [given] if isinstance(given, str) else list(given or ())


def _task_names(tasks: Texts) -> list[str]:
    names = [name for each in _listed(tasks) for name in each.replace(",", " ").split()]
    if tasks and not names:
        raise InputError(f"{option('tasks')} is empty. Name a task, such as hellaswag, or leave it out.")
    return names


def _check_options(options: EvaluateOptions, *, has_text: bool, has_tasks: bool, has_reference: bool) -> None:
    """Refuse options that would have no effect, and a gate that could not be applied."""
    if not has_text and not has_tasks:
        raise InputError(
            f"There is nothing to score. Give {option('text', 'FILE')}, {option('tasks', 'A,B')} or both."
        )
    if not has_tasks and (options["include_path"] is not None or options["num_fewshot"] is not None):
        raise InputError(
            f"{option('include_path')} and {option('num_fewshot')} are for {option('tasks')}. "
            "Add it, or leave them out."
        )
    if _listed(options["prompts"]) and options["report"] is None:
        raise InputError(
            f"{option('prompts')} is for the samples in a report. "
            f"Add {option('report', 'FILE')}, or leave it out."
        )
    gates = {"max_kl": options["max_kl"], "max_ppl_ratio": options["max_ppl_ratio"]}
    for keyword, limit in gates.items():
        if limit is None:
            continue
        if not 0 <= limit < math.inf:
            raise InputError(f"{option(keyword)} is {limit}. Give a number from 0 up.")
        if not has_reference:
            raise InputError(
                f"{option(keyword)} compares two models. Name the original with {option('reference')}."
            )
        if not has_text:
            raise InputError(
                f"{option(keyword)} is measured on a text, not on tasks. Give one with {option('text')}."
            )


def _lengths(pair: Pair, asked: int | None) -> tuple[int, int]:
    """Return the most tokens in a window of a text, and in an example of a task."""
    most = min(loader.cache_length() for loader in pair.loaders)
    if asked is None:
        return max(2, min(TEXT_LENGTH, most)), min(_TASK_LENGTH, most)
    if asked > most:
        raise InputError(f"{option('seq_length')} is {asked}, but the model holds {most} tokens. Lower it.")
    return asked, asked


def _spread_over(texts: Collection["WindowFile"], count: int) -> list[list[int]]:
    """Return up to `count` windows, evenly spread over those of all the texts."""
    total = sum(map(len, texts))
    wanted = {index * total // count for index in range(count)}
    return [ids for index, ids in enumerate(chain.from_iterable(texts)) if index in wanted]


def _summarize(
    scored: Mapping[str, list["Window"]], *, compared: bool
) -> tuple["Scores", dict[str, "Scores"]]:
    """Return the scores over all the texts, and those of each one."""
    from qtool.evaluate.scores import summarize

    by_text = {name: summarize(windows, compared) for name, windows in scored.items()}
    every_window = list(chain.from_iterable(scored.values()))
    return summarize(every_window, compared), by_text
