"""The GPU path's optimizations, each of which can be switched off, so that one run shows what it gains.

A model must be loaded with the switches that it is to run with. Some of them decide how its weights are
packed, and a graph or an artifact keeps the launches that it recorded.
"""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from qtool.errors import InputError, suggestion

NAMES = (
    "fused-norm",
    "fused-gate",
    "fused-residual",
    "fused-rope",
    "fused-merge",
    "whole-depth",
    "graph-sampling",
    "dependent-launch",
    "warpgroup-mma",
)
VARIABLE = "QTOOL_GPU_DISABLE"

_disabled: ContextVar[frozenset[str]] = ContextVar("disabled", default=frozenset())
_given_up: dict[str, str] = {}


def _check(names: Iterable[str], source: str) -> None:
    for name in names:
        if name not in NAMES:
            raise InputError(
                f"{source} names '{name}', which is not an optimization.{suggestion(name, NAMES)} "
                f"Choose from: {', '.join(NAMES)}."
            )


def _named_in_environment() -> list[str]:
    names = os.environ.get(VARIABLE, "").replace(",", " ").split()
    _check(names, VARIABLE)
    return names


def switched_off() -> frozenset[str]:
    """Return those that QTOOL_GPU_DISABLE or `disabled` names."""
    return _disabled.get().union(_named_in_environment())


def enabled(name: str) -> bool:
    """Say whether an optimization is on. QTOOL_GPU_DISABLE, `disabled` and `give_up` switch it off."""
    _check([name], "The call")
    return name not in switched_off() and name not in _given_up


@contextmanager
def disabled(*names: str) -> Iterator[None]:
    """Switch these off meanwhile, in this thread."""
    _check(names, "The call")
    token = _disabled.set(_disabled.get() | set(names))
    try:
        yield
    finally:
        _disabled.reset(token)


def give_up(name: str, reason: str) -> None:
    """Switch off, for the rest of the process, an optimization that has failed a self-test."""
    _check([name], "The call")
    _given_up.setdefault(name, reason)


def given_up() -> dict[str, str]:
    """Return why each was given up, by its name."""
    return dict(_given_up)
