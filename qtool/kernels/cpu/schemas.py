"""Tells torch of a C++ op: its schema, and the shape of its result.

An op with a cache or a state writes to it, but does not declare that. No other op reads that memory, and an
export would copy a tensor that was declared as written.
"""

import functools
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

# `torch.library.custom_op` would do the same, at the cost of importing torch's compiler at every start.
_library = torch.library.Library("qtool", "DEF")

# Each of these takes an object that has each of an op's arguments as an attribute. The first gives the shape
# of a float32 result, and the second an empty result of any kind.
ResultShape = Callable[[Any], tuple[int, ...]]
Fake = Callable[[Any], Tensor]

_fakes: dict[Any, Fake] = {}


def define(
    name: str, arguments: str, result_shape: ResultShape | None = None, *, fake: Fake | None = None
) -> Any:
    """An op has either a `result_shape` or a `fake`."""
    _library.define(f"{name}({arguments}) -> Tensor")
    op = getattr(torch.ops.qtool, name).default
    _fakes[op] = fake or functools.partial(_empty_floats, result_shape)
    return op


def defined_ops() -> list[Any]:
    return list(_fakes)


def _empty_floats(result_shape: Any, call: Any) -> Tensor:
    first_argument = next(iter(vars(call).values()))
    return first_argument.new_empty(result_shape(call), dtype=torch.float32)


def _fake_result(op: Any, *arguments: Any) -> Tensor:
    """Return an empty result. torch passes the arguments in order, less those that keep their defaults."""
    names = [argument.name for argument in op._schema.arguments]
    return _fakes[op](SimpleNamespace(**dict(zip(names, arguments, strict=False))))


@functools.cache
def make_traceable() -> None:
    """Give each op the fake implementation that an export needs."""
    for op in defined_ops():
        torch.library.register_fake(op, functools.partial(_fake_result, op), lib=_library)
