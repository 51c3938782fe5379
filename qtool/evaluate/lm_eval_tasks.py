"""Loading and running tasks of EleutherAI's lm-eval."""

import math
import random
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from importlib.util import find_spec
from numbers import Real
from pathlib import Path
from traceback import walk_tb
from typing import Any

import numpy
import torch

from qtool.errors import InputError, QtoolError, UnavailableError, missing_extra, option, suggestion
from qtool.runtime.runners.base import Runner
from qtool.system.progress import Progress, silent
from qtool.tokenizers import Tokenizer

Metrics = dict[str, float | None]

_SEED = 1234  # This is lm-eval's own default.


class Tasks:
    """Some loaded tasks. Loading fetches their data, and refuses all that can be refused without a model."""

    def __init__(self, names: Sequence[str], folder: Path | None = None, fewshot: int | None = None) -> None:
        if find_spec("lm_eval") is None:
            raise missing_extra(option("tasks"), "lm-eval", "lm-eval")
        if folder and not folder.is_dir():
            raise InputError(
                f"{option('include_path', str(folder))} is not a folder. "
                "Name one that holds tasks' YAML files."
            )
        with _as_lm_eval():
            self._loaded = _load(list(dict.fromkeys(names)), folder)
        for name, task in self._loaded["tasks"].items():
            if getattr(task, "UNSAFE_CODE", False):
                raise InputError(f"The task {name} runs code that the model writes. Choose another task.")
            if getattr(task, "MULTIMODAL", False):
                raise InputError(f"The task {name} needs images or sound. Choose a task of text alone.")
            own_fewshot = task.get_config("num_fewshot")
            if fewshot is None or own_fewshot == 0:  # A task that asks for no examples is never given any.
                task.set_config("num_fewshot", own_fewshot or 0)
            else:
                task.set_config("num_fewshot", fewshot)

    def run(
        self,
        runner: Runner,
        tokenizer: Tokenizer,
        length: int,
        limit: int | None,
        progress: Progress = silent,
    ) -> dict[str, Metrics]:
        """Return each task's and group's metrics. One that is not a finite number is None."""
        with _as_lm_eval():
            from lm_eval.evaluator import evaluate

            from qtool.evaluate.lm_eval_model import RunnerLM

            for task in self._loaded["tasks"].values():
                task.set_fewshot_seed(_SEED)
            model = RunnerLM(runner, tokenizer, length, progress)
            try:
                output = evaluate(model, self._loaded, limit=limit, log_samples=False)
            except Exception as error:
                if _raised_within(model, error):  # The fault is then qtool's or the model's, and no task's.
                    raise
                remedy = f"Check their YAML files and {option('num_fewshot')}."
                raise _explain(error, "run the tasks", remedy) from error
        return {name: _metrics(name, output) for name in output["results"]}


def _raised_within(owner: object, error: Exception) -> bool:
    """Return whether the error came from inside one of this object's methods."""
    return any(frame.f_locals.get("self") is owner for frame, _ in walk_tb(error.__traceback__))


@contextmanager
def _as_lm_eval() -> Iterator[None]:
    """Seed as lm-eval's own command does, and keep what it prints off stdout."""
    random.seed(0)
    numpy.random.seed(_SEED)
    torch.manual_seed(_SEED)
    with redirect_stdout(sys.stderr):
        yield


def _load(names: list[str], folder: Path | None) -> dict[str, Any]:
    from lm_eval.tasks import TaskManager

    manager = TaskManager(include_path=folder, include_defaults=False)
    if not set(names) <= set(manager.all_subtasks):  # Indexing lm-eval's own tasks takes seconds.
        manager = TaskManager(include_path=folder)
    for name in names:
        if name not in manager.all_tasks:
            raise InputError(
                f"lm-eval has no task '{name}'.{suggestion(name, manager.all_tasks)} "
                f"'lm-eval ls tasks' lists them, and {option('include_path')} adds your own."
            )
    try:
        return manager.load(names)
    except Exception as error:
        remedy = "Check its YAML file and data; a gated data set needs $HF_TOKEN."
        raise _explain(error, f"load {', '.join(names)}", remedy) from error


def _explain(error: Exception, action: str, remedy: str) -> QtoolError:
    """Return the error to show. A task is other people's code and data, and can fail in any way."""
    line = str(error).strip().partition("\n")[0].rstrip(".")
    cause = f"lm-eval cannot {action} ({type(error).__name__}: {line})."
    if isinstance(error, ImportError):
        return UnavailableError(f"{cause} Install the package that the task needs.")
    if isinstance(error, ConnectionError | TimeoutError) or "Connect" in type(error).__name__:
        return UnavailableError(f"{cause} Check the network, your proxy and HF_HUB_OFFLINE.")
    return InputError(f"{cause} {remedy}")


def _metrics(name: str, output: dict[str, Any]) -> Metrics:
    metrics: Metrics = {}
    for key, value in output["results"][name].items():
        if "," in key:  # A metric's key is NAME,FILTER. The other keys describe the task.
            is_finite = isinstance(value, Real) and math.isfinite(value)
            metrics[key.removesuffix(",none")] = float(value) if is_finite else None
    if samples := output["n-samples"].get(name):
        metrics |= {"samples": samples["effective"], "num_fewshot": output["n-shot"].get(name)}
    return metrics
