"""evaluate."""

import logging
import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Unpack

from qtool.api.model import Model, request_for
from qtool.api.options import Name, Names, RunOptions, check_counts, paths
from qtool.errors import CheckError, InputError
from qtool.output import check_output, user_path
from qtool.progress import counted, silent, warnings_logged

if TYPE_CHECKING:
    from qtool.documents import Document
    from qtool.runtime.evaluation import Scores
    from qtool.runtime.tasks import Metrics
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
    **options: Unpack[RunOptions],
) -> Evaluation:
    """Score a model on text files and on lm-eval's tasks.

    A gate that fails raises a CheckError whose `found` holds the results. The report is written first.
    """
    files, names, asked = list(dict.fromkeys(paths(text))), _task_names(tasks), _listed(prompts)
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
    request, progress = request_for(model, options), options.get("progress") or silent
    shared: RunOptions = {
        "token": options.get("token"),
        "device": getattr(request, "device", None),
        "progress": progress,
    }
    other = (
        None if reference is None else request_for(reference, {} if isinstance(reference, Model) else shared)
    )

    from qtool import report as reports
    from qtool.documents import read_documents
    from qtool.runtime import evaluation
    from qtool.runtime.tasks import Tasks

    with warnings_logged() as warnings:
        documents = {file: list(read_documents(file)) for file in files}
        suite = Tasks(names, next(iter(paths(include_path)), None), num_fewshot) if names else None
        both, tokenizer = [each for each in (request, other) if each], request.tokenizer
        if other:
            evaluation.check_comparable(tokenizer, other.tokenizer)
        if (most := min(each.context() for each in both)) < (seq_length or 0):
            raise InputError(f"--seq-length is {seq_length}, but the model holds {most} tokens. Lower it.")
        text_length = seq_length or max(2, min(_TEXT_LENGTH, most))
        length = (seq_length or min(_TASK_LENGTH, most)) if suite else text_length
        windows = [
            (f, ids) for f in files for ids in _windows(f, documents[f], tokenizer, text_length, limit)
        ]
        starts = []
        if page:
            inputs = [*files, *(path for each in both for path in each.inputs())]
            check_output(page, folder=False, force=force, inputs=inputs, size=1 << 20)
            starts = reports.choose_prompts(asked, [ids for _, ids in windows], tokenizer, length)
        (runner, manifest), baseline = request.load(length), other.load(length)[0] if other else None

        result = Evaluation(runner.kernels, report=page, warnings=warnings)
        scored: dict[str, list[evaluation.Window]] = {}
        if files:
            for file, ids in counted(progress, "Evaluating", windows):
                scored.setdefault(str(file), []).append(evaluation.score(runner, ids, baseline))
            texts = {name: evaluation.summarize(each, bool(other)) for name, each in scored.items()}
            scores = evaluation.summarize([w for each in scored.values() for w in each], bool(other))
            result = replace(result, scores=scores, texts=texts, seq_length=text_length)
        if suite:
            ours, theirs = (
                suite.run(r, tokenizer, length, limit, progress) if r else None for r in (runner, baseline)
            )
            result = replace(result, tasks=ours, reference_tasks=theirs, task_seq_length=length)
        failures = evaluation.failed_gates(result.scores, max_kl, max_ppl_ratio) if result.scores else []
        if page:
            runners = [each for each in (runner, baseline) if each]
            samples = reports.sample(starts, runners, tokenizer, progress)
            facts = [each.source.name for each in both], result.data(), manifest, scored, samples, failures
            reports.write(page, reports.Findings(*facts, warnings), tokenizer, force)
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


def _windows(
    file: Path, documents: Sequence["Document"], tokenizer: "Tokenizer", length: int, limit: int | None
) -> list[list[int]]:
    from qtool.documents import encode, prefix
    from qtool.runtime.evaluation import spread, windows

    each = (windows(encode(d, tokenizer), prefix(d, tokenizer), length) for d in documents)
    if not (chosen := spread([window for found in each for window in found], limit)):
        raise InputError(f"{file} holds too little text to predict any token. Give a longer one.")
    return chosen
