"""Launches compiled CUDA code on torch's current stream, through NVIDIA's Python bindings of its driver.

The bindings come with torch's CUDA builds alone, so they are imported only when they are called.
"""

import ctypes
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from qtool.errors import UnavailableError

LIBRARY = "libcuda.so.1"

Argument = Tensor | int | float | None


class Binary(NamedTuple):
    """A cubin, with the name of a kernel in it, and the threads and dynamic shared memory of its blocks."""

    image: bytes
    name: str
    threads: int
    shared_bytes: int = 0


def capability(device: torch.device) -> int:
    """Return an NVIDIA GPU's compute capability as one number, such as 90 for 9.0."""
    major, minor = torch.cuda.get_device_capability(device)
    return 10 * major + minor


def _call(name: str, *arguments: object) -> list[Any]:
    """Call one of the driver's functions, each of which returns a status and then its results."""
    from cuda.bindings import driver

    status, *results = getattr(driver, name)(*arguments)
    if status != driver.CUresult.CUDA_SUCCESS:
        _, text = driver.cuGetErrorString(status)
        cause = text.decode() if text else status.name
        raise UnavailableError(f"NVIDIA's driver refused {name} ({cause}). See 'qtool doctor'.")
    return results


@functools.cache
def _load(binary: Binary, device: torch.device) -> Any:
    """Load a kernel on the current device, which `device` names so that each device gets its own copy."""
    (module,) = _call("cuModuleLoadData", binary.image)
    (function,) = _call("cuModuleGetFunction", module, binary.name.encode())
    return function


def current_stream(device: torch.device) -> int:
    """Return the handle of torch's current stream, and make sure that this thread has a CUDA context."""
    stream = torch.cuda.current_stream(device)
    # The runtime binds the context at a thread's first call. A capture forbids this one, and has a context.
    if not torch.cuda.is_current_stream_capturing():
        stream.query()
    return stream.cuda_stream


def _value_and_type(argument: Argument) -> tuple[int | float, type]:
    if argument is None:
        return 0, ctypes.c_void_p
    if isinstance(argument, Tensor):
        return argument.data_ptr(), ctypes.c_void_p
    if isinstance(argument, float):
        return argument, ctypes.c_float
    return argument, ctypes.c_int


def launch(
    binary: Binary, *, grid: Sequence[int], arguments: Sequence[Argument], device: torch.device
) -> None:
    """Queue a kernel on the current device, which must be `device`. The grid has three dimensions."""
    stream = current_stream(device)
    function = _load(binary, device)
    block = (binary.threads, 1, 1)
    values, types = zip(*map(_value_and_type, arguments), strict=True)
    no_extra_options = 0
    _call(
        "cuLaunchKernel",
        function,
        *grid,
        *block,
        binary.shared_bytes,
        stream,
        (values, types),
        no_extra_options,
    )
