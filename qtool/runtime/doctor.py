"""What this machine has, and which kernels work on it."""

import importlib.metadata
import math
import shlex
import sysconfig
from collections.abc import Callable, Iterator
from dataclasses import dataclass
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

_PACKAGES = {  # what each is for, and the extra that has it
    "torch": ("everything", None),
    "triton": ("GPUs", None),
    "pyarrow": ("Parquet files", "parquet"),
    "lm-eval": ("eval --tasks", "lm-eval"),
    "executorch": (".pte files", "executorch"),
    "gguf": ("GGUF files", "gguf"),
}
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


def tools() -> list[Tool]:
    try:
        compiler = shlex.join(build.compiler())
    except UnavailableError:
        compiler = None
    headers = Path(sysconfig.get_path("include"))
    cuda_home = toolkit.find_home()
    return [
        *(
            Tool(
                name,
                purpose,
                _version(name),
                f"Run: pip install 'qtool[{extra}]'" if extra else f"Run: pip install {name}",
            )
            for name, (purpose, extra) in _PACKAGES.items()
        ),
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
        free = "" if math.isinf(room := memory.available()) else f", {human_size(room)} free"
        return f"{torch.get_num_threads()} threads{free}" + ("" if native.missing() else f", {native.path()}")
    if device.type == "mps":
        return "Apple GPU"
    facts = getattr(torch, device.type).get_device_properties(device)
    version = f", compute capability {facts.major}.{facts.minor}" if device.type == "cuda" else ""
    return f"{facts.name}, {facts.total_memory / 2**30:.0f} GiB{version}"


def kernels(device: torch.device) -> Iterator[KernelState]:
    """The checks that loading a model makes, for some common schemes. The CPU lists the GPU kernels too."""
    stored = choose_dtype("fast", device) or torch.bfloat16
    dtype = torch.float32 if device.type == "cpu" else stored

    def state(name: str, case: str, absent: str | None, failure: str | None) -> KernelState:
        word: State = (
            "unavailable"
            if absent
            else "skipped"
            if selftest.skipped(name)
            else "failed"
            if failure
            else "ok"
        )
        return KernelState(str(device), name, case, word, absent or failure)

    def tried(check: Callable[..., str | None], *case: object) -> str | None:
        try:
            return check(*case)
        except UnavailableError as error:  # the GPU is lost to this process, so later rows fail too
            return str(error)

    ops, absent = dispatch.ops_for(device.type, device)
    yield state(
        ops.NAME, "norm, SwiGLU, attention", absent, absent or tried(selftest.check_ops, ops, dtype, device)
    )
    for kernel in dispatch.FUSED.get(device.type, []):
        for scheme in _SCHEMES[:1] if kernel is cuda_kernel else _SCHEMES:
            absent = kernel.supports(scheme, 4096, device, (stored, dtype))
            failure = absent or tried(selftest.check_kernel, kernel, scheme, stored, dtype, device)
            yield state(kernel.NAME, str(scheme), absent, failure)
    if present_devices() == [device]:
        for name in (cuda_kernel.NAME, triton_kernel.NAME):
            yield state(name, "any", f"torch {torch.__version__} sees no GPU.", None)
