"""Builds the CUDA kernel's programs for the host, and runs their launches there."""

import ctypes
import functools
import os
import struct
import subprocess
import tempfile
from pathlib import Path

import torch

from qtool.kernels.cpu import build
from qtool.kernels.gpu import nvrtc

NATIVE = Path(__file__).parent / "native"
# The kernel reads its memory through pointers of several types, as CUDA allows.
_FLAGS = ("-std=c++20", "-O1", "-fPIC", "-ffp-contract=off", "-fno-strict-aliasing")
ON_WAIT = ctypes.CFUNCTYPE(None)


@functools.cache
def _folder():
    return tempfile.TemporaryDirectory()


def _compile(*arguments):
    handle, output = tempfile.mkstemp(dir=_folder().name)
    os.close(handle)
    build.run_compiler(*_FLAGS, *arguments, "-o", output, folder=Path(_folder().name))
    return output


@functools.cache
def _threads(source, *flags):
    return _compile("-c", NATIVE / source, *flags)


def _program(kernel, constants, programs=nvrtc.PROGRAMS):
    name = kernel.removeprefix("cuda.")
    defines = [f"-D{macro}={int(value)}" for macro, value in constants]
    return [NATIVE / "cuda_host.cpp", f'-DPROGRAM="{programs / name}.cu"', f"-DFUNCTION={name}", *defines]


@functools.cache
def _library(kernel, constants):
    # Each library must keep its own symbols, which have the same names in every variant.
    private = ("-fno-gnu-unique", "-fno-semantic-interposition", "-Wl,-Bsymbolic")
    threads = _threads("cuda_fibers.cpp", *private[:2])
    return ctypes.CDLL(_compile("-shared", *private, *_program(kernel, constants), threads))


def run(launch, grid, values, *, backward=False, on_wait=None):
    """Run a launch whose arguments have these 64-bit values. `backward` reverses the blocks and the warps.

    `on_wait` is called whenever a block of a dependent launch waits for the earlier launch.
    """
    held = list(map(ctypes.c_int64, values))
    places = (ctypes.c_void_p * len(held))(*map(ctypes.addressof, held))
    shared_bytes = launch.constants.get("SHARED_BYTES", 0)
    library = _library(launch.kernel, tuple(launch.constants.items()))
    library.launch(*grid[:2], shared_bytes, places, backward, on_wait and ON_WAIT(on_wait))


def value_of(argument):
    if isinstance(argument, torch.Tensor):
        return argument.data_ptr()
    if isinstance(argument, float):
        return int.from_bytes(struct.pack("<f", argument), "little")
    return argument or 0


def run_sanitized(launch, sanitizer, programs=nvrtc.PROGRAMS):
    """Run a launch on real threads in a process of its own, and return what the sanitizer reports."""
    flags = (f"-fsanitize={sanitizer}", "-pthread", "-fno-builtin-memset", "-g1")
    sources = _program(launch.kernel, launch.constants.items(), programs)
    program = _compile(*flags, *sources, _threads("cuda_races.cpp", *flags))
    shared_bytes = launch.constants.get("SHARED_BYTES", 0)
    given = struct.pack("<4q", *launch.grid_3d[:2], shared_bytes, len(launch.arguments))
    for argument in launch.arguments:
        if isinstance(argument, torch.Tensor):
            given += struct.pack("<q", argument.nbytes) + ctypes.string_at(
                argument.data_ptr(), argument.nbytes
            )
        else:
            given += struct.pack("<2q", -1, value_of(argument))
    options = {"TSAN_OPTIONS": "halt_on_error=1", "ASAN_OPTIONS": "detect_leaks=0"}
    done = subprocess.run([program], input=given, capture_output=True, env=os.environ | options)
    if done.returncode or done.stderr:
        return done.stderr.decode() or f"exit code {done.returncode}"
    offset = 0
    for argument in launch.arguments:
        if isinstance(argument, torch.Tensor):
            ctypes.memmove(
                argument.data_ptr(), done.stdout[offset : offset + argument.nbytes], argument.nbytes
            )
            offset += argument.nbytes
    return None
