"""NVIDIA's driver, played by native/cuda_driver.cpp, with Triton's interpreter and a host build behind it."""

import ctypes
import functools
import struct
import tempfile
import threading
import weakref
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
import triton

from qtool.kernels.cpu import build
from qtool.kernels.gpu import cuda_kernel, driver, nvrtc
from qtool.kernels.gpu.launch import Launch
from tests.helpers import cuda_host

NATIVE = Path(__file__).parent / "native"
_CALLBACK = ctypes.CFUNCTYPE(
    None, ctypes.c_char_p, ctypes.POINTER(ctypes.c_uint), ctypes.POINTER(ctypes.c_int64)
)


def _library(source, *flags):
    with tempfile.TemporaryDirectory() as folder:
        command = ["-std=c++20", "-O1", "-shared", "-fPIC", *flags, NATIVE / source, "-o", "library.so"]
        build.run_compiler(*command, folder=Path(folder))
        return ctypes.CDLL(f"{folder}/library.so")


def _argument(example, value):
    if isinstance(example, torch.Tensor):
        # The interpreter takes only a tensor's address, so one element is enough.
        memory = (ctypes.c_char * example.itemsize).from_address(value)
        return torch.frombuffer(memory, dtype=example.dtype)
    return struct.unpack("<f", struct.pack("<I", value))[0] if isinstance(example, float) else value


class FakeDriver:
    def __init__(self):
        headers = Path(triton.__file__).parent / "backends" / "nvidia" / "include"
        self.library = _library("cuda_driver.cpp", f"-I{headers}", f"-Wl,-soname,{driver.LIBRARY}")
        self.launches, self.backward, self._lock = [], False, threading.Lock()
        self.stream = 0
        self._captured_functions = []
        self.library.capture_function.restype = ctypes.c_bool
        self._callback = _CALLBACK(self._run)
        ctypes.c_void_p.in_dll(self.library, "on_launch").value = ctypes.cast(
            self._callback, ctypes.c_void_p
        ).value

    def variable(self, name):
        return ctypes.c_int.in_dll(self.library, name)

    @contextmanager
    def side_stream(self, device):
        self.stream = 64
        try:
            yield
        finally:
            self.stream = 0

    def capture_function(self, function):
        """Have each replay of the graph that is being captured call a function."""
        callback = ctypes.CFUNCTYPE(None)(function)
        self._captured_functions.append(callback)
        assert self.library.capture_function(callback)

    def compile(self, launch):
        """The image names the launch, whose constants and argument types stand for the compiled code."""
        with self._lock:
            self.launches.append(launch)
            name = launch.kernel.partition(".")[2]
            image = f"{len(launch.binary_arguments())} {len(self.launches) - 1} {name}\0".encode()
        shared_bytes = 20000 * launch.stages if launch.is_triton else 0
        return driver.Binary(image, name, threads=32 * launch.warps, shared_bytes=shared_bytes)

    def _run(self, image, grid, values):
        count, index, _name = image.split()
        launch, values = self.launches[int(index)], values[: int(count)]
        if not launch.is_triton:
            return cuda_host.run(launch, grid, values, backward=self.backward)
        given = iter(values)
        arguments = [None if each is None else _argument(each, next(given)) for each in launch.arguments]
        launch.triton_function()[tuple(grid[:3])](*arguments, **launch.constants)


@functools.cache
def _player_library():
    library = _library("plan_player.cpp", f"-I{nvrtc.SOURCES}", f"-I{build.SOURCES}")
    library.load_plan.restype = ctypes.c_void_p
    library.run_plan.restype = ctypes.c_bool
    return library


class PlanPlayer:
    """Plays a launch plan with the artifact's own C++, without the seconds that Inductor takes."""

    def __init__(self, plan, vocab_size):
        self.library = _player_library()
        self.plan = plan
        self.vocab_size = vocab_size
        self.loaded = ctypes.c_void_p(
            self.library.load_plan(plan.data, ctypes.c_int64(plan.weights.data_ptr()))
        )
        weakref.finalize(self, self.library.free_plan, self.loaded)

    def run(self, ids, start, rows=1):
        """Return the logits after each of `rows` equal runs of the tokens."""
        tokens = torch.tensor(ids)
        logits = torch.full((rows, self.vocab_size), torch.nan)
        arguments = (tokens.data_ptr(), len(ids), start, len(logits), logits.data_ptr())
        assert self.library.run_plan(self.loaded, *map(ctypes.c_int64, arguments))
        return logits


_one = functools.cache(FakeDriver)


def install(patch: pytest.MonkeyPatch) -> FakeDriver:
    """Make the CPU look like an sm_90 to the CUDA kernel."""
    fake = _one()
    fake.backward, fake.variable("load_status").value = False, 0
    fake.variable("dependent_status").value = 0
    patch.setattr(cuda_kernel, "missing", lambda device: None)
    patch.setattr(driver, "capability", lambda device: 90)
    patch.setattr(driver, "current_stream", lambda device: fake.stream)
    patch.setattr(driver, "side_stream", fake.side_stream)
    patch.setattr(Launch, "compile", lambda launch, capability: fake.compile(launch))
    return fake
