"""The verb `evaluate`."""

import logging
import math
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import asdict, dataclass, field, replace
from itertools import chain, islice
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO, TYPE_CHECKING, Any, Unpack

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
from qtool.errors import CheckError, InputError, option
from qtool.system.output import check_output
from qtool.system.progress import Progress, warnings_logged

if TYPE_CHECKING:
    from qtool.data import Document
    from qtool.evaluate.lm_eval_tasks import Metrics
    from qtool.evaluate.scores import Scores, Window
    from qtool.evaluate.windows import WindowFile
    from qtool.runtime.runners.base import Runner
    from qtool.tokenizers import Tokenizer

log = logging.getLogger(__name__)

# These are the default tokens in a window of a text, and in a task's example.
_TEXT_LENGTH = 512
_TASK_LENGTH = 4096
_REPORT_BYTES = 1 << 20  # A report needs about this much disk.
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
    from qtool.evaluate.scores import check_comparable, failed_gates

    with taking_turns(model, reference), warnings_logged() as warnings, TemporaryFile() as scratch:
        # All of the input is checked before any weight is read.
        documents = {file: _documents_of(file) for file in files}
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
            str(file): _windows(
                file, documents[file], tokenizer, length=text_length, limit=limit, scratch=scratch
            )
            for file in files
        }
        if report:
            inputs = [split_column(file)[0] for file in files]
            inputs += [path for loader in pair.loaders for path in loader.inputs()]
            check_output(report, folder=False, force=options["force"], inputs=inputs, size=_REPORT_BYTES)
            spread = _spread_over(windows.values(), _REPORT_SAMPLES)
            prompts = reports.choose_prompts(_listed(options["prompts"]), spread, tokenizer, length)

        pair.model.check_stored_float16()
        runner, manifest = pair.model.load(length)
        reference_runner = pair.reference.load(length)[0] if pair.reference else None

        result = Evaluation(runner.kernels, report=report, warnings=warnings)
        scored = _score(windows, runner, reference_runner, progress=progress)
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
        return max(2, min(_TEXT_LENGTH, most)), min(_TASK_LENGTH, most)
    if asked > most:
        raise InputError(f"{option('seq_length')} is {asked}, but the model holds {most} tokens. Lower it.")
    return asked, asked


def _documents_of(file: Path) -> Iterator["Document"]:
    """Return a file's documents. The first is read at once, so a bad file need not wait for a model."""
    from qtool.data import read_documents

    documents = read_documents(file)
    return chain(list(islice(documents, 1)), documents)


def _windows(
    file: Path,
    documents: Iterable["Document"],
    tokenizer: "Tokenizer",
    *,
    length: int,
    limit: int | None,
    scratch: IO[bytes],
) -> "WindowFile":
    from qtool.data import sequences
    from qtool.evaluate.windows import WindowFile

    pieces = (ids for document in documents for ids in sequences(document, tokenizer, length))
    # A piece of one token has nothing to predict.
    windows = WindowFile((ids for ids in pieces if len(ids) > 1), limit, scratch)
    if not windows:
        raise InputError(f"{file} holds too little text to predict any token. Give a longer one.")
    return windows


def _spread_over(texts: Collection["WindowFile"], count: int) -> list[list[int]]:
    """Return up to `count` windows, evenly spread over those of all the texts."""
    total = sum(map(len, texts))
    wanted = {index * total // count for index in range(count)}
    return [ids for index, ids in enumerate(chain.from_iterable(texts)) if index in wanted]


def _score(
    texts: Mapping[str, "WindowFile"], runner: "Runner", reference: "Runner | None", *, progress: Progress
) -> dict[str, list["Window"]]:
    from qtool.evaluate.scores import score

    scored: dict[str, list[Window]] = {name: [] for name in texts}
    total = sum(map(len, texts.values()))
    done = 0
    for name, windows in texts.items():
        for ids in windows:
            progress("Evaluating", done, total)
            scored[name].append(score(runner, ids, reference))
            done += 1
    if total:
        progress("Evaluating", total, total)
    return scored


def _summarize(
    scored: Mapping[str, list["Window"]], *, compared: bool
) -> tuple["Scores", dict[str, "Scores"]]:
    """Return the scores over all the texts, and those of each one."""
    from qtool.evaluate.scores import summarize

    by_text = {name: summarize(windows, compared) for name, windows in scored.items()}
    every_window = list(chain.from_iterable(scored.values()))
    return summarize(every_window, compared), by_text
