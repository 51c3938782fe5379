"""What this machine has, and which kernels work on it."""

import importlib.metadata
import math
import shlex
import sysconfig
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Literal

import torch

from qtool.errors import UnavailableError
from qtool.kernels import dispatch, selftest
from qtool.kernels.cpu import build, native
from qtool.kernels.gpu import cuda_kernel, nvrtc, toolkit, triton_kernel
from qtool.models.placement import choose_device, choose_dtype, present_devices
from qtool.spec import Scheme
from qtool.system import memory
from qtool.system.output import human_size

State = Literal["ok", "unavailable", "skipped", "failed"]

# For each package, this gives what it is for and the extra that installs it.
_PACKAGES = {
    "torch": ("everything", None),
    "triton": ("GPUs", None),
    "pyarrow": ("Parquet files", "parquet"),
    "lm-eval": ("eval --tasks", "lm-eval"),
    "executorch": (".pte files", "executorch"),
    "gguf": ("GGUF files", "gguf"),
    "fastapi": ("serve", "serve"),
    "llguidance": ("JSON schemas", "serve"),
}
_COLUMNS = 4096  # The kernels are asked about a weight of this usual width.
_SCHEMES = (
    Scheme(bits=4, groupsize=128),
    Scheme(bits=8, groupsize=None, activations="int8"),
    Scheme(bits=8, groupsize=None, type="fp", activations="fp8"),
)


@dataclass(frozen=True)
class Tool:
    name: str
    purpose: str
    found: str | None
    remedy: str


@dataclass(frozen=True)
class KernelState:
    device: str
    kernel: str
    case: str
    state: State
    reason: str | None


def _version(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


def _package(name: str, purpose: str, extra: str | None) -> Tool:
    requirement = f"'qtool[{extra}]'" if extra else name
    return Tool(name, purpose, found=_version(name), remedy=f"Run: pip install {requirement}")


def tools() -> list[Tool]:
    try:
        compiler = shlex.join(build.compiler())
    except UnavailableError:
        compiler = None
    headers = Path(sysconfig.get_path("include"))
    cuda_home = toolkit.find_home()
    return [
        *(_package(name, purpose, extra) for name, (purpose, extra) in _PACKAGES.items()),
        Tool("C++ compiler", "the CPU kernels, and export", compiler, "Install g++ or clang++, or set CXX."),
        Tool(
            "Python headers",
            "export",
            str(headers) if (headers / "Python.h").is_file() else None,
            "Install python3-dev.",
        ),
        Tool("NVRTC", "the CUDA kernel", nvrtc.version(), nvrtc.REMEDY),
        Tool(
            "CUDA headers",
            "CUDA export",
            str(cuda_home) if cuda_home else None,
            "Install the CUDA toolkit, or set CUDA_HOME.",
        ),
    ]


def devices(name: str | None) -> list[torch.device]:
    return [choose_device(name)] if name else present_devices()


def describe(device: torch.device) -> str:
    if device.type == "cpu":
        facts = [f"{torch.get_num_threads()} threads"]
        free_bytes = memory.available()
        if math.isfinite(free_bytes):
            facts.append(f"{human_size(free_bytes)} free")
        if native.load_or_reason() is None:
            facts.append(native.path())
        return ", ".join(facts)
    if device.type == "mps":
        return "Apple GPU"
    properties = getattr(torch, device.type).get_device_properties(device)
    facts = [properties.name, f"{properties.total_memory / 2**30:.0f} GiB"]
    if device.type == "cuda":
        facts.append(f"compute capability {properties.major}.{properties.minor}")
    return ", ".join(facts)


def kernels(device: torch.device) -> Iterator[KernelState]:
    """Run the self-tests that loading a model would, for some common schemes.

    On a machine without a GPU, the CPU's list also says that the GPU kernels are unavailable.
    """
    stored = choose_dtype("fast", device) or torch.bfloat16
    activation_dtype = torch.float32 if device.type == "cpu" else stored
    ops, obstacle = dispatch.ops_for(device.type, device)
    self_test = partial(selftest.check_ops, ops, activation_dtype, device)
    yield _tested(device, ops.NAME, case="norm, SwiGLU, attention", obstacle=obstacle, self_test=self_test)
    for kernel in dispatch.OWN_KERNELS.get(device.type, []):
        schemes = _SCHEMES[:1] if kernel is cuda_kernel else _SCHEMES  # The CUDA kernel has only 4 bits.
        for scheme in schemes:
            obstacle = kernel.supports(scheme, _COLUMNS, device, (stored, activation_dtype))
            self_test = partial(selftest.check_kernel, kernel, scheme, stored, activation_dtype, device)
            yield _tested(device, kernel.NAME, case=str(scheme), obstacle=obstacle, self_test=self_test)
    if device.type == "cpu" and native.load_or_reason() is None and (cause := native.matrix_path_obstacle()):
        yield KernelState(str(device), ops.NAME, case="matrix path", state="unavailable", reason=cause)
    if present_devices() == [device]:
        no_gpu = f"torch {torch.__version__} sees no GPU."
        for name in (cuda_kernel.NAME, triton_kernel.NAME):
            yield KernelState(str(device), name, case="any", state="unavailable", reason=no_gpu)


def _tested(
    device: torch.device, kernel: str, *, case: str, obstacle: str | None, self_test: Callable[[], str | None]
) -> KernelState:
    """Run a self-test, unless `obstacle` says why the kernel cannot run at all."""
    if obstacle:
        return KernelState(str(device), kernel, case=case, state="unavailable", reason=obstacle)
    try:
        failure = self_test()
    except UnavailableError as error:  # The GPU is lost to this process, so later tests fail too.
        failure = str(error)
    state: State = "failed" if failure else "ok"
    if selftest.skipped(kernel):
        state = "skipped"
    return KernelState(str(device), kernel, case=case, state=state, reason=failure)
