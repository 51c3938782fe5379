"""The C++ ops as torch sees them: their schemas, their shapes, and the library that implements them."""

import ctypes
import functools
import os
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from qtool.errors import InputError, UnavailableError
from qtool.kernels.cpu import build
from qtool.system.programs import check_executable

# `custom_op` would do the same, at the cost of importing torch's compiler at every start.
_library = torch.library.Library("qtool", "DEF")
_loading = threading.Lock()


def _define(schema: str) -> Any:
    return getattr(torch.ops.qtool, _library.define(schema + " -> Tensor")).default


_WEIGHT = "Tensor data, Tensor? scales, Tensor? zeros"
linear = _define(
    f"packed_linear(Tensor x, {_WEIGHT}, Tensor? bias, Tensor? residual, Tensor? input_scale, "
    "int rounding, int bits, int rows)"
)
rows = _define(f"packed_rows(Tensor ids, {_WEIGHT}, int bits, int rows, int columns)")
normalize = _define("normalize(Tensor x, Tensor weight, float eps)")
swiglu = _define("swiglu(Tensor x, int gelu=0)")
rescale = _define("rescale(Tensor x, float gain, float cap)")
# The cache is the op's own state, which no other op reads. Declared as mutated, an export could copy it.
attention = _define(
    "cached_attention(Tensor qkv, Tensor input_pos, Tensor rope, Tensor cache, Tensor? q_norm, "
    "Tensor? k_norm, int heads, int kv_heads, int window, float eps, Tensor? kv_scales=None, float cap=0.0)"
)
branches = _define(
    "branches(Tensor x, Tensor input_pos, Tensor rope, Tensor layout, Tensor weights, Tensor cache, "
    "float eps, int last_only)"
)

_SHAPES: dict[Any, Callable[..., tuple[int, ...]]] = {
    linear: lambda x, *rest: (x.shape[0], rest[-1]),
    rows: lambda ids, *rest: (ids.shape[-1], rest[-1]),
    normalize: lambda x, *rest: x.shape,
    rescale: lambda x, *rest: x.shape,
    swiglu: lambda x, *rest: (x.shape[0], x.shape[1] // 2),
    attention: lambda qkv, input_pos, rope, *rest: (qkv.shape[0], rest[3] * rope.shape[1]),
    branches: lambda x, *rest: (1 if rest[-1] else x.shape[0], x.shape[1]),
}
OPS = list(_SHAPES)


@functools.cache
def make_traceable() -> None:
    """Give each op the fake implementation that an export needs."""

    def fake(op: Any, first: Tensor, *rest: object) -> Tensor:
        return first.new_empty(_SHAPES[op](first, *rest), dtype=torch.float32)

    for op in OPS:
        torch.library.register_fake(op, functools.partial(fake, op), lib=_library)


@functools.cache
def _load() -> ctypes.CDLL | str:
    try:
        check_executable(build.built(), "Set QTOOL_CACHE to a folder on another disk.")
        return ctypes.CDLL(str(build.built() / build.LIBRARY))
    except UnavailableError as error:
        return str(error)
    except OSError as error:
        return f"The compiled kernels did not load ({error}). Delete {build.built()} to compile them again."


def _loaded() -> ctypes.CDLL | str:
    """The library, or why there is none. Two threads must not each build one, and register its ops twice."""
    with _loading:
        return _load()


def missing() -> str | None:
    """Why the ops cannot run, or None once they are loaded."""
    library = _loaded()
    return library if isinstance(library, str) else None


def runnable_paths() -> list[str]:
    """The instruction sets that this CPU runs, best first."""
    library = _loaded()
    if isinstance(library, str):
        raise UnavailableError(library)
    library.qtool_runs_here.restype = ctypes.c_bool
    return [name for name in build.PATHS if library.qtool_runs_here(name.encode())]


def path() -> str:
    """The instruction set in use."""
    paths = runnable_paths()
    forced = os.environ.get("QTOOL_CPU_PATH")
    if forced and forced not in paths:
        raise InputError(
            f"QTOOL_CPU_PATH is '{forced}', but this CPU runs only {', '.join(paths)}. Unset it."
        )
    return forced or paths[0]
