"""A kernel's launch as a value, which can be run, recorded for an artifact, or compiled for any GPU."""

import importlib
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from qtool.errors import UnavailableError
from qtool.kernels.gpu import driver, nvcc, nvrtc
from qtool.kernels.gpu.nvrtc import Binary
from qtool.system.programs import environment

Argument = Tensor | int | float | None

_TYPES = {
    torch.float32: "*fp32",
    torch.float16: "*fp16",
    torch.bfloat16: "*bf16",
    torch.int8: "*i8",
    torch.uint8: "*u8",
    torch.int32: "*i32",
    torch.int64: "*i64",
}
_undivided = ContextVar("undivided", default=False)
_recorded: ContextVar[list["Launch"] | None] = ContextVar("recorded", default=None)


@dataclass(frozen=True, eq=False)
class Launch:
    """`kernel` is `module.function` in this package, or `cuda.function` in csrc/int4.cu."""

    kernel: str
    grid: tuple[int, ...]
    arguments: tuple[Argument, ...]
    constants: dict[str, Any]
    warps: int = 4
    stages: int = 1
    registers: int | None = None  # the most for a thread. Left to guess, ptxas spills to fit one more block

    @property
    def in_cuda(self) -> bool:
        return self.kernel.startswith("cuda.")

    def function(self) -> Any:
        module, name = self.kernel.split(".")
        return getattr(importlib.import_module(f"{__package__}.{module}"), name)

    def __call__(self) -> None:
        if (recorded := _recorded.get()) is not None:
            return recorded.append(self)
        device = next(each.device for each in self.arguments if isinstance(each, Tensor))
        with torch.accelerator.device_index(device.index):  # both launch on the current device
            if self.in_cuda:
                return driver.launch(self.compile(nvcc.capability(device)), self.grid, self.arguments, device)
            options = self.options(nvidia=device.type == "cuda" and not torch.version.hip)
            self.function()[self.grid](*self.arguments, **self.constants, **options)

    def options(self, nvidia: bool) -> dict[str, int]:
        limit = {"maxnreg": self.registers} if nvidia and self.registers else {}
        return {"num_warps": self.warps, "num_stages": self.stages, **limit}

    def variant(self) -> tuple[object, ...]:
        """All that the compiled code depends on."""
        types = [(_type(each), _aligned(each)) for each in self.arguments]
        return self.kernel, *types, *self.constants.items(), self.warps, self.stages, self.registers

    def passed(self) -> list[Argument]:
        """The compiled code's arguments. Triton compiles a None away, and adds two pointers of its own."""
        if self.in_cuda:
            return list(self.arguments)
        return [*(each for each in self.arguments if each is not None), None, None]

    def compile(self, capability: int) -> Binary:
        """For an NVIDIA GPU, which need not be present."""
        if self.in_cuda:
            return nvrtc.compile(self.kernel.removeprefix("cuda."), capability, self.warps, **self.constants)
        compiled = self.compile_triton("cuda", capability, 32)
        facts = compiled.metadata
        if facts.global_scratch_size or facts.profile_scratch_size:
            raise UnavailableError(
                "This Triton wants scratch memory. Install the version in constraints.txt."
            )
        return Binary(compiled.asm["cubin"], facts.name, 32 * facts.num_warps, facts.shared)

    def compile_triton(self, *target: object) -> Any:
        import triton

        function = self.function()
        given = dict(zip(function.arg_names, self.arguments, strict=False))
        constants = self.constants | {name: None for name, each in given.items() if each is None}
        types = {
            name: "constexpr" if name in constants else _type(given[name]) for name in function.arg_names
        }
        aligned = {(i,): [["tt.divisibility", 16]] for i, each in enumerate(self.arguments) if _aligned(each)}
        return triton.compile(
            triton.compiler.ASTSource(function, types, constants, aligned),
            target=triton.backends.compiler.GPUTarget(*target),
            options=self.options(nvidia=target[0] == "cuda"),
        )


def _type(argument: Argument) -> str | None:
    if isinstance(argument, Tensor):
        return _TYPES[argument.dtype]
    return None if argument is None else "fp32" if isinstance(argument, float) else "i32"


def _aligned(argument: Argument) -> bool:
    return isinstance(argument, Tensor) and argument.storage_offset() * argument.itemsize % 16 == 0


@contextmanager
def recording() -> Iterator[list[Launch]]:
    """Launches are listed, and not run. Their activations may be on the meta device."""
    launches: list[Launch] = []
    token = _recorded.set(launches)
    try:
        yield launches
    finally:
        _recorded.reset(token)


def is_recording() -> bool:
    return _recorded.get() is not None


@contextmanager
def undivided() -> Iterator[None]:
    """Products are not split for the sake of idle processors."""
    token = _undivided.set(True)
    try:
        yield
    finally:
        _undivided.reset(token)


def without_source_paths() -> AbstractContextManager[None]:
    """Meanwhile Triton leaves out its line tables, which name the folder that qtool is installed in."""
    return environment(TRITON_DISABLE_LINE_INFO="1")


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def processors(device: torch.device) -> int:
    """How many programs a device runs side by side, to a small factor."""
    if _undivided.get():
        return 0
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).multi_processor_count
    if device.type == "xpu":
        return torch.xpu.get_device_properties(device).gpu_subslice_count
    return 2  # the interpreter, where this is enough to split some work
