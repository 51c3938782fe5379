"""evaluate."""

import logging
import math
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from itertools import chain, islice
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO, TYPE_CHECKING, Any, Unpack

from qtool.api.model import Model, taking_turns
from qtool.api.options import EvaluateOptions, Name, Names, check_counts, paths
from qtool.api.pairing import Pair, name_of
from qtool.errors import CheckError, InputError
from qtool.system.output import check_output, user_path
from qtool.system.progress import Progress, silent, warnings_logged

if TYPE_CHECKING:
    from qtool.data import Document
    from qtool.evaluate.lm_eval_tasks import Metrics
    from qtool.evaluate.scores import Scores, Window
    from qtool.evaluate.windows import WindowFile
    from qtool.runtime.runners.base import Runner
    from qtool.tokenizers import Tokenizer

log = logging.getLogger(__name__)

_TEXT_LENGTH = 512
_TASK_LENGTH = 4096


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
        """As `qtool eval --json` gives it."""
        found = asdict(self)
        data = {"kernels": found["kernels"]}
        if self.scores:
            data |= found["scores"] | {name: found[name] for name in ("seq_length", "texts")}
        if self.tasks is not None:
            data |= {name: found[name] for name in ("task_seq_length", "tasks", "reference_tasks")}
        return data | ({"report": str(self.report.absolute())} if self.report else {})


def evaluate(
    model: Model | Name | None,
    text: Names = None,
    *,
    reference: Model | Name | None = None,
    seq_length: int | None = None,
    limit: int | None = None,
    max_kl: float | None = None,
    max_ppl_ratio: float | None = None,
    tasks: str | Sequence[str] | None = None,
    include_path: Name | None = None,
    num_fewshot: int | None = None,
    report: Name | None = None,
    prompts: str | Sequence[str] | None = None,
    force: bool = False,
    **options: Unpack[EvaluateOptions],
) -> Evaluation:
    """Score a model on text files and on lm-eval's tasks.

    A gate that fails raises a CheckError whose `found` holds the results. The report is written first.
    """
    files = list(dict.fromkeys(paths(text)))
    names = _task_names(tasks)
    asked = _listed(prompts)
    page = None if report is None else user_path(report)
    check_counts(limit=limit)
    check_counts(2, seq_length=seq_length)
    check_counts(0, num_fewshot=num_fewshot)
    if not files and not names:
        raise InputError("There is nothing to score. Give --text FILE, --tasks A,B or both.")
    if not names and (include_path is not None or num_fewshot is not None):
        raise InputError("--include-path and --num-fewshot are for --tasks. Add it, or leave them out.")
    if asked and not page:
        raise InputError("--prompt is for the samples in a report. Add --report FILE, or leave it out.")
    _check_gate("--max-kl", max_kl, files, reference)
    _check_gate("--max-ppl-ratio", max_ppl_ratio, files, reference)
    pair = Pair(model, reference, options)
    progress = options.get("progress") or silent

    from qtool.data import split_column
    from qtool.evaluate import report as reports
    from qtool.evaluate import scores as evaluation
    from qtool.evaluate.lm_eval_tasks import Tasks

    with taking_turns(model, reference), warnings_logged() as warnings, TemporaryFile() as scratch:
        documents = {file: _opened(file) for file in files}
        suite = Tasks(names, next(iter(paths(include_path)), None), num_fewshot) if names else None
        pair.settle(gated=max_kl is not None or max_ppl_ratio is not None)
        request = pair.model
        other = pair.reference
        both = [request, other] if other else [request]
        tokenizer = request.tokenizer
        if other:
            evaluation.check_comparable(tokenizer, other.tokenizer)
        most = min(each.context() for each in both)
        if most < (seq_length or 0):
            raise InputError(f"--seq-length is {seq_length}, but the model holds {most} tokens. Lower it.")
        text_length = seq_length or max(2, min(_TEXT_LENGTH, most))
        length = (seq_length or min(_TASK_LENGTH, most)) if suite else text_length
        windows = {
            str(file): _windows(
                file, documents[file], tokenizer, length=text_length, limit=limit, scratch=scratch
            )
            for file in files
        }
        starts = []
        if page:
            inputs = [split_column(file)[0] for file in files]
            inputs += [path for each in both for path in each.inputs()]
            check_output(page, folder=False, force=force, inputs=inputs, size=1 << 20)
            starts = reports.choose_prompts(asked, _spread_over(windows.values(), 3), tokenizer, length)
        request.check_dtype()
        runner, manifest = request.load(length)
        baseline = other.load(length)[0] if other else None

        result = Evaluation(runner.kernels, report=page, warnings=warnings)
        scored = _score(windows, runner, baseline, progress)
        if scored:
            texts = {name: evaluation.summarize(each, bool(other)) for name, each in scored.items()}
            scores = evaluation.summarize([w for each in scored.values() for w in each], bool(other))
            result = replace(result, scores=scores, texts=texts, seq_length=text_length)
        if suite:
            ours = suite.run(runner, tokenizer, length, limit, progress)
            theirs = suite.run(baseline, tokenizer, length, limit, progress) if baseline else None
            result = replace(result, tasks=ours, reference_tasks=theirs, task_seq_length=length)
        failures = evaluation.failed_gates(result.scores, max_kl, max_ppl_ratio) if result.scores else []
        if page:
            runners = [runner, baseline] if baseline else [runner]
            findings = reports.Findings(
                names=[name_of(each) for each in both],
                results=result.data(),
                manifest=manifest,
                windows=scored,
                samples=reports.sample(starts, runners, tokenizer, progress),
                failures=failures,
                warnings=warnings,
                inputs=inputs,
            )
            reports.write(page, findings, tokenizer, force)
            log.info("Wrote %s.", page)
    if failures:
        remedy = "Use more bits, smaller groups or a calibrated method."
        raise CheckError(" ".join([*failures, remedy]), result.data())
    return result


def _listed(given: str | Sequence[str] | None) -> list[str]:
    return [given] if isinstance(given, str) else list(given or ())


def _task_names(tasks: str | Sequence[str] | None) -> list[str]:
    names = [name for each in _listed(tasks) for name in each.replace(",", " ").split()]
    if tasks and not names:
        raise InputError("--tasks is empty. Name a task, such as hellaswag, or leave it out.")
    return names


def _check_gate(flag: str, limit: float | None, files: Sequence[Path], reference: object) -> None:
    if limit is None:
        return
    if not 0 <= limit < math.inf:
        raise InputError(f"{flag} is {limit}. Give a number from 0 up.")
    if reference is None:
        raise InputError(f"{flag} compares two models. Name the original with --reference.")
    if not files:
        raise InputError(f"{flag} is measured on a text, not on tasks. Give one with --text.")


def _opened(file: Path) -> Iterator["Document"]:
    """A file's documents. The first is read now, so that a wrong name or form does not wait for the model."""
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

    every = (ids for document in documents for ids in sequences(document, tokenizer, length))
    windows = WindowFile((ids for ids in every if len(ids) > 1), limit, scratch)
    if not windows:
        raise InputError(f"{file} holds too little text to predict any token. Give a longer one.")
    return windows


def _spread_over(texts: Collection["WindowFile"], count: int) -> list[list[int]]:
    """Up to `count` windows, evenly spread over those of all the texts."""
    total = sum(map(len, texts))
    wanted = {index * total // count for index in range(count)}
    return [ids for index, ids in enumerate(chain.from_iterable(texts)) if index in wanted]


def _score(
    texts: Mapping[str, "WindowFile"], runner: "Runner", reference: "Runner | None", progress: Progress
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
