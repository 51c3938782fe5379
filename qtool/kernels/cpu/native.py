"""The C++ ops as torch sees them: their schemas, their results' shapes, and the library that has them."""

import ctypes
import functools
import os
import threading
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from qtool.errors import InputError, UnavailableError
from qtool.kernels.cpu import build
from qtool.system.programs import check_executable

# `torch.library.custom_op` would do the same, at the cost of importing torch's compiler at every start.
_library = torch.library.Library("qtool", "DEF")
_loading = threading.Lock()

# This gives the shape of an op's float32 result, from an object that has each argument as an attribute.
ResultShape = Callable[[Any], tuple[int, ...]]
_result_shapes: dict[Any, ResultShape] = {}


def _define(name: str, arguments: str, result_shape: ResultShape) -> Any:
    _library.define(f"{name}({arguments}) -> Tensor")
    op = getattr(torch.ops.qtool, name).default
    _result_shapes[op] = result_shape
    return op


# csrc/ops.cpp implements these ops, and csrc/kernels.h describes the kernels that they call.
# An op with a cache or a state writes to it, but does not declare that.
# No other op reads that memory, and an export would copy a tensor that was declared as written.
packed_linear = _define(
    "packed_linear",
    "Tensor x, Tensor data, Tensor? scales, Tensor? zeros, Tensor? bias, Tensor? residual, "
    "Tensor? input_scale, int rounding, int bits, int rows",
    lambda call: (call.x.shape[0], call.rows),
)
packed_rows = _define(
    "packed_rows",
    "Tensor ids, Tensor data, Tensor? scales, Tensor? zeros, int bits, int rows, int columns",
    lambda call: (call.ids.numel(), call.columns),
)
rms_norm = _define("rms_norm", "Tensor x, Tensor weight, float eps", lambda call: call.x.shape)
# This is SwiGLU, or GeGLU if `gelu` is 1.
gated_activation = _define(
    "gated_activation", "Tensor x, int gelu", lambda call: (call.x.shape[0], call.x.shape[1] // 2)
)
rescale = _define("rescale", "Tensor x, float scale, float softcap", lambda call: call.x.shape)
cached_attention = _define(
    "cached_attention",
    "Tensor qkv, Tensor input_pos, Tensor rope, Tensor cache, Tensor? q_norm, Tensor? k_norm, "
    "int heads, int kv_heads, int window, float eps, Tensor? kv_scales=None, float softcap=0.0",
    lambda call: (call.qkv.shape[0], call.heads * call.rope.shape[1]),
)
branches = _define(
    "branches",
    "Tensor x, Tensor positions, Tensor? sequence_starts, Tensor? slots, Tensor? long_rope, "
    "Tensor? output_tokens, Tensor rope, Tensor table, Tensor weights, Tensor cache, float eps",
    lambda call: (
        call.x.shape if call.output_tokens is None else (call.output_tokens.shape[0], call.x.shape[1])
    ),
)

# csrc/artifact_ops.cpp says what these two do.
artifact_branches = _define(
    "artifact_branches",
    "Tensor x, Tensor tokens, Tensor input_pos, Tensor rope, Tensor table, Tensor weights, Tensor state, "
    "float eps, int original_length",
    lambda call: (call.tokens.shape[0], call.x.shape[1]),
)
artifact_advance = _define(
    "artifact_advance", "Tensor x, Tensor input_pos, Tensor state, int capacity", lambda call: call.x.shape
)

OPS = list(_result_shapes)


def _fake_result(op: Any, *arguments: Any) -> Tensor:
    """Return an empty result. torch passes the arguments in order, less those that keep their defaults."""
    names = [argument.name for argument in op._schema.arguments]
    call = SimpleNamespace(**dict(zip(names, arguments, strict=False)))
    return arguments[0].new_empty(_result_shapes[op](call), dtype=torch.float32)


@functools.cache
def make_traceable() -> None:
    """Give each op the fake implementation that an export needs."""
    for op in OPS:
        torch.library.register_fake(op, functools.partial(_fake_result, op), lib=_library)


@functools.cache
def _load() -> ctypes.CDLL | str:
    remedy = "Set QTOOL_CACHE to a folder on another disk."
    try:
        folder = build.built()
    except UnavailableError as error:
        return str(error)
    except OSError as error:
        return f"The CPU kernels could not be compiled ({error}). {remedy}"
    try:
        check_executable(folder, remedy)
        return ctypes.CDLL(str(folder / build.LIBRARY))
    except UnavailableError as error:
        return str(error)
    except OSError as error:
        return f"The compiled kernels did not load ({error}). Delete {folder} to compile them again."


def _library_or_reason() -> ctypes.CDLL | str:
    """Return the loaded library, or why there is none. Loading it registers the ops' implementations."""
    # Without the lock, two threads could each build a library, and register its ops twice.
    with _loading:
        return _load()


def load_or_reason() -> str | None:
    """Compile the ops unless they are cached, and load them. Return why they cannot run, if they cannot."""
    library = _library_or_reason()
    return library if isinstance(library, str) else None


def runnable_paths() -> list[str]:
    """Return the paths (instruction sets) that this CPU runs, fastest first."""
    library = _library_or_reason()
    if isinstance(library, str):
        raise UnavailableError(library)
    library.qtool_cpu_runs_path.restype = ctypes.c_bool
    return [name for name in build.PATHS if library.qtool_cpu_runs_path(name.encode())]


def path() -> str:
    """Return the path that the ops use."""
    runnable = runnable_paths()
    forced = os.environ.get("QTOOL_CPU_PATH")
    if forced and forced not in runnable:
        raise InputError(
            f"QTOOL_CPU_PATH is '{forced}', but this CPU runs only {', '.join(runnable)}. Unset it."
        )
    return forced or runnable[0]
