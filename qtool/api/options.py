"""The keywords that the verbs share. Each means what the flag of its name does, and `consumer` is --for."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TypedDict

from qtool.errors import InputError
from qtool.system.output import user_path
from qtool.system.progress import Progress

Name = str | os.PathLike[str]
Names = Name | Sequence[Name] | None
Spec = Name | Mapping[str, Any]


class SourceOptions(TypedDict, total=False):
    revision: str | None
    token: str | None
    dtype: str | None
    device: str | None
    threads: int | None
    tokenizer_path: Name | None
    params_path: Name | None
    adapter: Name | None
    calibration: Names
    progress: Progress


class EvaluateOptions(SourceOptions, total=False):
    quant: Spec | None
    tensor_parallel: int | None
    max_seq_length: int | None


class RunOptions(EvaluateOptions, total=False):
    max_kl: float | None  # `evaluate` has a limit of this name too, which is on the user's text.


class QuantizeOptions(SourceOptions, total=False):
    max_kl: float | None
    consumer: str | None
    batch_size: int
    seed: int
    strict: bool
    force: bool
    verify: bool
    max_memory: int | str | None
    devices: int | None


class ExportOptions(QuantizeOptions, total=False):
    format: str | None
    tensor_parallel: int | None
    max_seq_length: int | None


def check_keywords(options: Mapping[str, object], kind: type) -> None:
    if unknown := [name for name in options if name not in kind.__annotations__]:
        raise TypeError(f"got an unexpected keyword argument '{unknown[0]}'")


def check_counts(least: int = 1, **counts: int | None) -> None:
    for name, count in counts.items():
        if count is not None and (type(count) is not int or count < least):
            raise InputError(f"{name} is {count!r}. Give a whole number from {least}.")


def paths(names: Names) -> list[Path]:
    """One file, or several."""
    return [user_path(name) for name in ([names] if isinstance(names, str | os.PathLike) else names or ())]


def as_typed(name: Name) -> str:
    """A Path is always a file or folder, never an alias, a Hub id or a preset."""
    return name if isinstance(name, str) else str(user_path(name).absolute())
