"""A kernel's launch as a value, which can be run, recorded for an artifact, or compiled for any GPU."""

import importlib
from collections.abc import Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from qtool.errors import UnavailableError
from qtool.kernels.gpu import driver, nvrtc, optimizations
from qtool.kernels.gpu.driver import Argument, Binary
from qtool.kernels.sizes import ceil_div
from qtool.system.programs import environment

WARP_SIZE = 32
VECTOR_BYTES = 16  # A GPU's widest load takes this many bytes, from an address that is a multiple of it.
MAX_REGISTERS = 255  # No thread of an NVIDIA GPU can have more.
MIN_TILE = 16  # A tensor core takes no fewer rows or columns.
TENSOR_MEMORY_COLUMNS = 512

_ARRIVAL_COUNTERS = 1024  # A launch of more tiles than this is seldom split, and then merged apart.
_DEPENDENT_LAUNCH_CAPABILITY = 90
_POINTER_TYPES = {
    torch.float64: "*fp64",
    torch.float32: "*fp32",
    torch.float16: "*fp16",
    torch.bfloat16: "*bf16",
    torch.int8: "*i8",
    torch.uint8: "*u8",
    torch.int32: "*i32",
    torch.int64: "*i64",
}
_split_k_allowed = ContextVar("split_k_allowed", default=True)
_recorded: ContextVar[list["Launch"] | None] = ContextVar("recorded", default=None)


@dataclass(frozen=True, eq=False)
class Launch:
    """One launch of one kernel.

    `kernel` is "module.function" for a Triton kernel of this package, or "cuda.function" for one of
    csrc/int4/. `arguments` are passed at run time, in the kernel's order, and `constants` are compiled in.
    `stages` is the depth to which Triton pipelines a loop's loads. Without `max_registers`, ptxas may spill
    registers to fit one more block on a multiprocessor.

    `dependent` says that the kernel executes `griddepcontrol.wait` before it touches anything that an earlier
    launch writes or reads. It is then launched with the attribute for programmatic stream serialization, and
    may begin before the launch ahead of it has ended. Only NVIDIA's GPUs from sm_90 on have that. `run`
    sets it for a Triton kernel that has the parameter DEPENDENT, wherever `starts_early` allows.
    """

    kernel: str
    grid: tuple[int, ...]
    arguments: tuple[Argument, ...]
    constants: dict[str, Any]
    warps: int = 4
    stages: int = 1
    max_registers: int | None = None
    dependent: bool = False

    @property
    def is_triton(self) -> bool:
        return not self.kernel.startswith("cuda.")

    @property
    def grid_3d(self) -> tuple[int, ...]:
        return (*self.grid, 1, 1)[:3]

    def run(self) -> None:
        """Queue the kernel on its tensors' device. Inside `recording`, only add it to the list."""
        recorded = _recorded.get()
        if recorded is not None:
            recorded.append(self._made_for(_real_device([*recorded, self])))
            return
        device = next(argument.device for argument in self.arguments if isinstance(argument, Tensor))
        with torch.accelerator.device_index(device.index):  # Triton and the driver use the current device.
            if self.is_triton:
                keywords = self._made_for(device).triton_keywords(nvidia=is_nvidia(device))
                self.triton_function()[self.grid](*self.arguments, **keywords)
            else:
                binary = self.compile(driver.capability(device))
                driver.launch(
                    binary,
                    grid=self.grid_3d,
                    arguments=self.arguments,
                    device=device,
                    dependent=self.dependent,
                )

    def _made_for(self, device: torch.device | None) -> "Launch":
        if self.is_triton and device is not None and starts_early(device) and self._can_wait():
            return replace(self, dependent=True)
        return self

    def _can_wait(self) -> bool:
        return "DEPENDENT" in self.triton_function().arg_names

    def compilation_key(self) -> Hashable:
        """Return all that the compiled code depends on. Launches with equal keys share a binary."""
        signature = tuple((_triton_type(argument), is_aligned(argument)) for argument in self.arguments)
        constants = tuple(self.constants.items())
        return self.kernel, signature, constants, self.warps, self.stages, self.max_registers, self.dependent

    def binary_arguments(self) -> list[Argument]:
        """Return the arguments that the compiled code takes, in which None is a null pointer."""
        if not self.is_triton:
            return list(self.arguments)
        # Triton compiles each None away, and appends two pointers to scratch memory, which go unused.
        kept = [argument for argument in self.arguments if argument is not None]
        return [*kept, None, None]

    def compile(self, capability: int) -> Binary:
        """Compile for an NVIDIA GPU, which need not be present."""
        if not self.is_triton:
            name = self.kernel.removeprefix("cuda.")
            return Binary(
                nvrtc.compile_kernel(name, capability, self.constants),
                name=name,
                threads=WARP_SIZE * self.warps,
                shared_bytes=self.constants.get("SHARED_BYTES", 0),
            )
        compiled = self.compile_triton("cuda", capability, WARP_SIZE)
        metadata = compiled.metadata
        if metadata.global_scratch_size or metadata.profile_scratch_size:
            raise UnavailableError(
                "This Triton wants scratch memory. Install the version in constraints.txt."
            )
        if (getattr(metadata, "tmem_size", None) or 0) > TENSOR_MEMORY_COLUMNS:  # Its code is only a trap.
            raise UnavailableError(
                f"This Triton gives {self.kernel} more tensor memory than the GPU has. "
                "Install the version in constraints.txt."
            )
        return Binary(
            compiled.asm["cubin"],
            name=metadata.name,
            threads=WARP_SIZE * metadata.num_warps,
            shared_bytes=metadata.shared,
        )

    def compile_triton(self, backend: str, architecture: int | str, warp_size: int) -> Any:
        """Compile ahead of time, with the specialisations that Triton would make at a launch."""
        import triton

        function = self.triton_function()
        types = dict.fromkeys(function.arg_names, "constexpr")
        constants = self._triton_constants(nvidia=backend == "cuda")
        attributes = {}
        for index, argument in enumerate(self.arguments):
            name = function.arg_names[index]
            types[name] = _triton_type(argument)
            if argument is None:
                constants[name] = None
            if is_aligned(argument):
                attributes[(index,)] = [["tt.divisibility", VECTOR_BYTES]]
        return triton.compile(
            triton.compiler.ASTSource(function, types, constexprs=constants, attrs=attributes),
            target=triton.backends.compiler.GPUTarget(backend, architecture, warp_size),
            options=self._triton_options(nvidia=backend == "cuda"),
        )

    def triton_function(self) -> Any:
        module, name = self.kernel.split(".")
        return getattr(importlib.import_module(f"{__package__}.{module}"), name)

    def triton_keywords(self, nvidia: bool) -> dict[str, Any]:
        """Return what a call of the Triton function takes after `arguments`."""
        return self._triton_constants(nvidia) | self._triton_options(nvidia)

    def _triton_constants(self, nvidia: bool) -> dict[str, Any]:
        return self.constants | ({"DEPENDENT": nvidia and self.dependent} if self._can_wait() else {})

    def _triton_options(self, nvidia: bool) -> dict[str, int]:
        # From Triton 3.10 on, a product and a sum become one instruction only where this asks for it.
        options = {"num_warps": self.warps, "num_stages": self.stages, "enable_fp_fusion": True}
        if nvidia and self.max_registers:  # Other makers' backends refuse this option.
            options["maxnreg"] = self.max_registers
        if nvidia and self.dependent:
            options["launch_pdl"] = True
        return options


def _real_device(launches: Sequence[Launch]) -> torch.device | None:
    """Return the device of the latest tensor that has one. A recorded launch may have only meta tensors."""
    for launch in reversed(launches):
        for argument in launch.arguments:
            if isinstance(argument, Tensor) and not argument.is_meta:
                return argument.device
    return None


def _triton_type(argument: Argument) -> str:
    if argument is None:
        return "constexpr"
    if isinstance(argument, Tensor):
        return _POINTER_TYPES[argument.dtype]
    return "fp32" if isinstance(argument, float) else "i32"


def is_aligned(argument: Argument) -> bool:
    """Say whether a tensor can be read by the widest loads. Its storage always starts on such an address."""
    return isinstance(argument, Tensor) and argument.storage_offset() * argument.itemsize % VECTOR_BYTES == 0


def next_power_of_two(size: int) -> int:
    """The sides of Triton's blocks are powers of two."""
    return 1 << (size - 1).bit_length()


def count_sequences(sequence_starts: Tensor | None, slots: Tensor | None) -> int:
    """Check that a step's starts and slots agree. If both are None, it has one sequence."""
    if slots is None and sequence_starts is None:
        return 1
    if slots is None or sequence_starts is None or len(sequence_starts) != len(slots) + 1:
        raise ValueError("a step needs one more sequence start than it has slots")
    return len(slots)


def count_tiles(rows: int, tile_rows: int, sequence_count: int) -> int:
    """No tile spans two sequences, so each boundary between them may cost one more."""
    return ceil_div(rows, tile_rows) + sequence_count - 1


def is_nvidia(device: torch.device) -> bool:
    """torch's builds for AMD call their devices "cuda" too."""
    return device.type == "cuda" and not torch.version.hip


def has_tensor_memory(device: torch.device) -> bool:
    """Say whether the tensor cores keep their sums in a memory of their own, as those of sm_100 to 11x do."""
    return is_nvidia(device) and 100 <= driver.capability(device) < 120


def starts_early(device: torch.device) -> bool:
    """Say whether launches on this device should be `dependent`."""
    if not is_nvidia(device) or not optimizations.enabled("dependent-launch"):
        return False
    return driver.capability(device) >= _DEPENDENT_LAUNCH_CAPABILITY


@contextmanager
def recording() -> Iterator[list[Launch]]:
    """List the launches that are made meanwhile, and run none. Their activations may be meta tensors."""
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
    """Run products without split-K, as large ones run, so that a small test case can try that path."""
    token = _split_k_allowed.set(False)
    try:
        yield
    finally:
        _split_k_allowed.reset(token)


def multiprocessors_to_fill(device: torch.device) -> int:
    """Return how many multiprocessors a product should be divided among. It is 0 inside `undivided`."""
    if not _split_k_allowed.get():
        return 0
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).multi_processor_count
    if device.type == "xpu":
        return torch.xpu.get_device_properties(device).gpu_subslice_count
    return 2  # In Triton's interpreter, this is enough to split some products.


def new_arrivals(device: torch.device) -> Tensor | None:
    """Return counters at which the splits of a tile arrive, so that the last of them can merge them all.

    Each launch leaves them at zero, and two that run at once cannot share them. There are none on other
    makers' GPUs, since ordering.py rests on NVIDIA's memory model. The interpreter runs programs in turn.
    """
    if not is_nvidia(device) and device.type != "cpu":
        return None
    return torch.zeros(_ARRIVAL_COUNTERS, dtype=torch.int32, device=device)


def usable_arrivals(arrivals: Tensor | None, tile_count: int) -> Tensor | None:
    """Return the counters if a launch should merge its own splits, and None if another launch must."""
    if arrivals is None or tile_count > len(arrivals) or not optimizations.enabled("fused-merge"):
        return None
    return arrivals


def without_source_paths() -> AbstractContextManager[None]:
    """Make Triton leave out its line tables, which name the folder that qtool is installed in."""
    return environment(TRITON_DISABLE_LINE_INFO="1")
