"""load."""

import sys
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Unpack

from qtool.api.model_request import ModelRequest
from qtool.api.options import Name, RunOptions, check_keywords
from qtool.errors import InputError
from qtool.formats.manifest import Manifest
from qtool.hub import Source
from qtool.system.progress import warnings_logged

if TYPE_CHECKING:
    from pathlib import Path

    from qtool.runtime.runners.base import Runner
    from qtool.tokenizers import Tokenizer


@dataclass(frozen=True, eq=False)
class Model:
    """A model in memory, with one cache. Calls from several threads take turns."""

    source: Source
    tokenizer: "Tokenizer" = field(repr=False)
    runner: "Runner" = field(repr=False)
    manifest: dict[str, Any] | None = field(repr=False)
    warnings: list[str]
    _manifest: Manifest | None = field(repr=False)
    _inputs: list["Path"] = field(repr=False)
    _lock: "threading.RLock" = field(default_factory=threading.RLock, init=False, repr=False)

    @property
    def max_seq_length(self) -> int:
        return self.runner.max_seq_length

    @property
    def kernels(self) -> list[str]:
        return self.runner.kernels


@contextmanager
def taking_turns(*models: object) -> Iterator[None]:
    """Keep other threads from using these Models meanwhile. Anything that is not a Model is ignored.

    Every thread takes the locks in the same order, so two that compare the same pair cannot deadlock.
    """
    loaded = [model for model in models if isinstance(model, Model)]
    with ExitStack() as locks:
        for model in sorted(loaded, key=id):
            locks.enter_context(model._lock)
        yield


def load(
    model: Name | None = None, *, trial: Sequence[Mapping[str, str]] = (), **options: Unpack[RunOptions]
) -> Model:
    """Read a checkpoint or an artifact once, for many calls of `generate` and `evaluate`.

    A model whose chat template fails on the messages in `trial` is refused before its weights are read.
    """
    check_keywords(options, RunOptions)
    with warnings_logged() as warnings:
        request = ModelRequest(model, **options)
        if trial:
            request.tokenizer.encode_chat(trial)
        length = request.context(request.opened.usual_length)
        runner, manifest = request.load(length)
        return Model(
            source=request.source,
            tokenizer=request.tokenizer,
            runner=runner,
            manifest=manifest.data() if manifest else None,
            _manifest=manifest,
            warnings=warnings,
            _inputs=request.inputs(),
        )


class _Loaded:
    """A Model, in the place of the Request that would have loaded it."""

    def __init__(self, model: Model) -> None:
        self.model, self.source, self.tokenizer = model, model.source, model.tokenizer

    def context(self, default: int = sys.maxsize) -> int:
        return min(default, self.model.max_seq_length)

    def check_dtype(self) -> None:
        """A loaded model has no checkpoint left to measure, and loading has checked any conversion."""

    def inputs(self) -> list["Path"]:
        return self.model._inputs

    def load(self, length: int) -> tuple["Runner", Manifest | None]:
        return self.model.runner, self.model._manifest


def request_for(model: Model | Name | None, options: RunOptions) -> ModelRequest | _Loaded:
    check_keywords(options, RunOptions)
    if not isinstance(model, Model):
        return ModelRequest(model, **options)
    if late := [name for name, value in options.items() if name != "progress" and value is not None]:
        raise InputError(
            f"The model is loaded already, so {late[0]} would change nothing. Give it to load()."
        )
    return _Loaded(model)
