"""The verb `load`, and the model in memory that it returns."""

import sys
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Unpack

from qtool.api.loading import ModelLoader
from qtool.api.model_request import ModelRequest
from qtool.api.options import LoadOptions, Name
from qtool.errors import InputError
from qtool.formats.manifest import Manifest
from qtool.hub import Source
from qtool.system.progress import warnings_logged

if TYPE_CHECKING:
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
    _inputs: list[Path] = field(repr=False)
    _lock: "threading.RLock" = field(default_factory=threading.RLock, init=False, repr=False)

    @property
    def max_seq_length(self) -> int:
        return self.runner.max_seq_length

    @property
    def kernels(self) -> list[str]:
        return self.runner.kernels


def load(
    model: Name | None = None, *, trial: Sequence[Mapping[str, str]] = (), **options: Unpack[LoadOptions]
) -> Model:
    """Read a checkpoint or an artifact once, for many calls of `generate` and `evaluate`.

    A model whose chat template fails on the messages in `trial` is refused before its weights are read.
    """
    with warnings_logged() as warnings:
        loader = ModelLoader(ModelRequest.of(model, options))
        if trial:
            loader.tokenizer.encode_chat(trial)
        runner, manifest = loader.load(loader.cache_length(loader.opened.usual_length))
        return Model(
            source=loader.source,
            tokenizer=loader.tokenizer,
            runner=runner,
            manifest=manifest.data() if manifest else None,
            warnings=warnings,
            _inputs=loader.inputs(),
        )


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


class AlreadyLoaded:
    """A Model that answers as a ModelLoader does, so that a verb can take either a Model or a name."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self.source = model.source
        self.name = model.source.name
        self.tokenizer = model.tokenizer

    @property
    def manifest(self) -> Manifest | None:
        return Manifest.model_validate(self._model.manifest) if self._model.manifest else None

    def cache_length(self, default: int = sys.maxsize) -> int:
        return min(default, self._model.max_seq_length)

    def check_stored_float16(self) -> None:
        """A loaded model has no checkpoint left to measure, and loading has checked any conversion."""

    def inputs(self) -> list[Path]:
        return self._model._inputs

    def load(self, length: int) -> tuple["Runner", Manifest | None]:
        return self._model.runner, self.manifest


Loader = ModelLoader | AlreadyLoaded


def loader_for(model: Model | Name | None, given: LoadOptions) -> Loader:
    """`given` holds only what the caller passed, since a Model refuses every option of loading."""
    if not isinstance(model, Model):
        return ModelLoader(ModelRequest.of(model, given))
    for keyword, value in given.items():
        if keyword != "progress" and value is not None:
            raise InputError(
                f"The model is loaded already, so {keyword} would change nothing. Give it to load()."
            )
    return AlreadyLoaded(model)
