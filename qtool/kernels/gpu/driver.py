"""Launches compiled CUDA code and graphs on torch's current stream, through NVIDIA's bindings of its driver.

The bindings come with torch's CUDA builds alone, so they are imported only when they are called.
"""

import ctypes
import functools
import threading
import weakref
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor

from qtool.errors import UnavailableError

LIBRARY = "libcuda.so.1"
_DEFAULT_SHARED_LIMIT = 48 << 10  # A kernel that needs more shared memory must ask for it.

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


def _bindings() -> Any:
    from cuda.bindings import driver

    return driver


def _call(name: str, *arguments: object) -> list[Any]:
    """Call one of the driver's functions, each of which returns a status and then its results."""
    driver = _bindings()
    status, *results = getattr(driver, name)(*arguments)
    if status != driver.CUresult.CUDA_SUCCESS:
        _, text = driver.cuGetErrorString(status)
        cause = text.decode() if text else status.name
        raise UnavailableError(f"NVIDIA's driver refused {name} ({cause}). See 'qtool doctor'.")
    return results


@functools.cache
def load(binary: Binary, device: torch.device) -> Any:
    """Load a kernel on the current device, which `device` names so that each device gets its own copy."""
    (module,) = _call("cuModuleLoadData", binary.image)
    (function,) = _call("cuModuleGetFunction", module, binary.name.encode())
    if binary.shared_bytes > _DEFAULT_SHARED_LIMIT:
        limit = _bindings().CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        _call("cuFuncSetAttribute", function, limit, binary.shared_bytes)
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


def _dependent_config(binary: Binary, grid: Sequence[int], stream: int) -> Any:
    driver = _bindings()
    attribute = driver.CUlaunchAttribute()
    attribute.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
    attribute.value.programmaticStreamSerializationAllowed = 1
    config = driver.CUlaunchConfig()
    config.gridDimX, config.gridDimY, config.gridDimZ = grid
    config.blockDimX = binary.threads
    config.blockDimY = 1
    config.blockDimZ = 1
    config.sharedMemBytes = binary.shared_bytes
    config.hStream = stream
    config.attrs = [attribute]
    config.numAttrs = 1
    return config


def launch(
    binary: Binary,
    *,
    grid: Sequence[int],
    arguments: Sequence[Argument],
    device: torch.device,
    dependent: bool = False,
) -> None:
    """Queue a kernel on the current device, which must be `device`. The grid has three dimensions.

    A `dependent` kernel may start before the one ahead of it ends, and so must wait for that by itself.
    """
    stream = current_stream(device)
    function = load(binary, device)
    values, types = zip(*map(_value_and_type, arguments), strict=True)
    no_extra_options = 0
    if dependent:
        config = _dependent_config(binary, grid, stream)
        _call("cuLaunchKernelEx", config, function, (values, types), no_extra_options)
        return
    block = (binary.threads, 1, 1)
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


def side_stream(device: torch.device) -> AbstractContextManager[object]:
    """Make another stream current, since the default one cannot be captured."""
    return torch.cuda.stream(torch.cuda.Stream(device))


def _capture(enqueue: Callable[[], object], stream: int) -> Any:
    """Other threads may go on calling the driver meanwhile, as the one that watches NCCL does."""
    mode = _bindings().CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL
    _call("cuStreamBeginCapture", stream, mode)
    try:
        enqueue()
    except BaseException:
        with suppress(UnavailableError):  # While it captures, a thread cannot even free memory.
            _call("cuGraphDestroy", *_call("cuStreamEndCapture", stream))
        raise
    (captured,) = _call("cuStreamEndCapture", stream)
    return captured


def _destroy_graph(graph: Any) -> None:
    with suppress(UnavailableError):  # A kernel's fault fails every later call, and has been reported.
        _call("cuGraphExecDestroy", graph)


class Graph:
    """The work that `enqueue` puts on the current stream, captured and not run. It must allocate nothing."""

    def __init__(self, enqueue: Callable[[], object], device: torch.device) -> None:
        self._device = device
        self._lock = threading.Lock()
        with side_stream(device):
            captured = _capture(enqueue, current_stream(device))
        no_flags = 0
        try:
            (self._graph,) = _call("cuGraphInstantiate", captured, no_flags)
        finally:
            _call("cuGraphDestroy", captured)
        self._finalizer = weakref.finalize(self, _destroy_graph, self._graph)

    def replay(self) -> None:
        """Queue the work on the current device, which must be the graph's."""
        with self._lock:
            if not self._finalizer.alive:
                raise UnavailableError("This model's CUDA graphs have been freed. Load it again.")
            _call("cuGraphLaunch", self._graph, current_stream(self._device))

    def reset(self) -> None:
        """Free the graph now, from any thread. The driver lets a replay that is under way finish."""
        with self._lock:
            self._finalizer()
