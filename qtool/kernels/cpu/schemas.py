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

# This gives the shape of an op's float32 result, from an object that has each argument as an attribute.
ResultShape = Callable[[Any], tuple[int, ...]]
_result_shapes: dict[Any, ResultShape] = {}


def define(name: str, arguments: str, result_shape: ResultShape) -> Any:
    _library.define(f"{name}({arguments}) -> Tensor")
    op = getattr(torch.ops.qtool, name).default
    _result_shapes[op] = result_shape
    return op


def defined_ops() -> list[Any]:
    return list(_result_shapes)


def _fake_result(op: Any, *arguments: Any) -> Tensor:
    """Return an empty result. torch passes the arguments in order, less those that keep their defaults."""
    names = [argument.name for argument in op._schema.arguments]
    call = SimpleNamespace(**dict(zip(names, arguments, strict=False)))
    return arguments[0].new_empty(_result_shapes[op](call), dtype=torch.float32)


@functools.cache
def make_traceable() -> None:
    """Give each op the fake implementation that an export needs."""
    for op in defined_ops():
        torch.library.register_fake(op, functools.partial(_fake_result, op), lib=_library)
