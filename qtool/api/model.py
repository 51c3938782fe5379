"""load."""

import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Unpack

from qtool.api.options import Name, RunOptions, check_keywords
from qtool.api.request import Request
from qtool.errors import InputError
from qtool.hub import Source
from qtool.progress import warnings_logged

if TYPE_CHECKING:
    from pathlib import Path

    from qtool.runtime.runner import Runner
    from qtool.tokenizers import Tokenizer


@dataclass(frozen=True, eq=False)
class Model:
    """A model in memory, with one cache. Use it from one thread at a time."""

    source: Source
    tokenizer: "Tokenizer" = field(repr=False)
    runner: "Runner" = field(repr=False)
    manifest: dict[str, Any] | None = field(repr=False)
    warnings: list[str]
    _inputs: list["Path"] = field(repr=False)

    @property
    def max_seq_length(self) -> int:
        return self.runner.max_seq_length

    @property
    def kernels(self) -> list[str]:
        return self.runner.kernels


def load(
    model: Name | None = None, *, trial: Sequence[Mapping[str, str]] = (), **options: Unpack[RunOptions]
) -> Model:
    """Read a checkpoint or an artifact once, for many calls of `generate` and `evaluate`.

    A model whose chat template fails on the messages in `trial` is refused before its weights are read.
    """
    check_keywords(options, RunOptions)
    with warnings_logged() as warnings:
        request = Request(model, **options)
        if trial:
            request.tokenizer.encode_chat(trial)
        length = request.context(request.opened.usual_length)
        return Model(request.source, request.tokenizer, *request.load(length), warnings, request.inputs())


class _Loaded:
    """A Model, in the place of the Request that would have loaded it."""

    def __init__(self, model: Model) -> None:
        self.model, self.source, self.tokenizer = model, model.source, model.tokenizer

    def context(self, default: int = sys.maxsize) -> int:
        return min(default, self.model.max_seq_length)

    def inputs(self) -> list["Path"]:
        return self.model._inputs

    def load(self, length: int) -> tuple["Runner", dict[str, Any] | None]:
        return self.model.runner, self.model.manifest


def request_for(model: Model | Name | None, options: RunOptions) -> Request | _Loaded:
    check_keywords(options, RunOptions)
    if not isinstance(model, Model):
        return Request(model, **options)
    if late := [name for name, value in options.items() if name != "progress" and value is not None]:
        raise InputError(
            f"The model is loaded already, so {late[0]} would change nothing. Give it to load()."
        )
    return _Loaded(model)
