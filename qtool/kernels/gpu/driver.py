"""Launches a cubin on torch's current stream, through NVIDIA's driver."""

import ctypes
import functools
import struct
from collections.abc import Sequence

import torch
from torch import Tensor

from qtool.errors import UnavailableError
from qtool.kernels.gpu.nvrtc import Binary

LIBRARY = "libcuda.so.1"


@functools.cache
def _library(name: str) -> ctypes.CDLL:
    return ctypes.CDLL(name)


def _call(name: str, *arguments: object) -> None:
    library = _library(LIBRARY)
    if code := getattr(library, name)(*arguments):
        library.cuGetErrorString(code, ctypes.byref(text := ctypes.c_char_p()))
        cause = text.value.decode() if text.value else f"error {code}"
        raise UnavailableError(f"NVIDIA's driver refused {name} ({cause}). See 'qtool doctor'.")


@functools.cache
def _function(binary: Binary, device: torch.device) -> ctypes.c_void_p:
    module, function = ctypes.c_void_p(), ctypes.c_void_p()
    _call("cuModuleLoadData", ctypes.byref(module), binary.image)
    _call("cuModuleGetFunction", ctypes.byref(function), module, binary.name.encode())
    return function


def stream(device: torch.device) -> int:
    """torch's current one. Asking it a question also gives this thread the device's context."""
    current = torch.cuda.current_stream(device)
    if not torch.cuda.is_current_stream_capturing():
        current.query()
    return current.cuda_stream


def literal(argument: int | float | None) -> int:
    """An argument in 64 bits, of which the driver takes as many low ones as the kernel wants."""
    return (
        int.from_bytes(struct.pack("<f", argument), "little")
        if isinstance(argument, float)
        else argument or 0
    )


def launch(
    binary: Binary,
    grid: Sequence[int],
    arguments: Sequence[Tensor | int | float | None],
    device: torch.device,
) -> None:
    values = [
        ctypes.c_int64(each.data_ptr() if isinstance(each, Tensor) else literal(each)) for each in arguments
    ]
    places = (ctypes.c_void_p * len(values))(*map(ctypes.addressof, values))
    queue, sizes = ctypes.c_void_p(stream(device)), (*(*grid, 1, 1)[:3], binary.threads, 1, 1, binary.shared)
    _call("cuLaunchKernel", _function(binary, device), *sizes, queue, places, None)
