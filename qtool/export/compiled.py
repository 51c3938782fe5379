"""The exporters of compiled files. The constants were measured on x86, with GCC 12 and torch 2.13."""

import math
import tempfile
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Self, cast

import torch
from torch import Tensor

from qtool.errors import InputError, option
from qtool.export.aoti import c_interface
from qtool.export.artifact_writer import write_artifact
from qtool.export.builders import builder_for
from qtool.export.executorch import app_tokenizer
from qtool.export.exporter import ExportCost, Exported, Exporter, ExportSettings
from qtool.export.sizes import OutputDescription
from qtool.formats import artifact
from qtool.formats.manifest import Manifest
from qtool.kernels import Packed
from qtool.kernels.cpu import cpu_kernel
from qtool.kernels.gpu import layout
from qtool.kernels.gpu.launch import new_arrivals
from qtool.models.config import BLOCK_EMBEDDING, EMBEDDING
from qtool.models.mixers import ShortConvolution
from qtool.models.mtp import MtpWeights, find_mtp
from qtool.models.native import require_native
from qtool.models.pretrained import Pretrained
from qtool.models.rope import long_rope_after
from qtool.models.state_size import state_bytes
from qtool.models.structure import all_branches
from qtool.numerics.weight import Weight
from qtool.spec import Scheme
from qtool.spec.constraints import Shape
from qtool.system.output import check_space
from qtool.system.progress import Progress, timed

_TensorBytes = Callable[[str, Scheme | None, tuple[int, ...]], int]

_FLOAT32_BYTES = 4
_LIBRARY_CODE_BYTES = 3_600_000
_PTE_PROGRAM_BYTES = 100_000
_PTE_PROGRAM_BYTES_PER_BLOCK = 17_000

# These are allowances, and not measurements. The first two are for another compiler, CPU or ExecuTorch.
_LIBRARY_CODE_RESERVE = 500_000
_PTE_PROGRAM_RESERVE = 50_000
_GPU_KERNELS_RESERVE = 400_000  # A GPU's artifact has kernels for each pair of a shape and a scheme.
_SCHEMES_PER_SHAPE = 8

# Each of these is the host memory that the tools take, beside the weights.
_CPU_TOOLS_MEMORY = 540 << 20  # This is for Inductor, and then a compiler or the process that verifies.
_CUDA_TOOLS_MEMORY = 900 << 20  # This adds Triton. It was measured with a stand-in for NVIDIA's driver.
_PTE_TOOLS_MEMORY = 600 << 20


@dataclass(frozen=True)
class Compiled(Exporter):
    """The exporter of every artifact: a .so, .pt2 or .pte. The subclass `Pte` adapts it to the last."""

    on_gpu: bool = False

    def for_device(self, device: torch.device) -> Self:
        return replace(self, on_gpu=device.type != "cpu")

    def mtp_of(self, model: Pretrained) -> MtpWeights | None:
        return None if self.on_gpu or self.format == "pte" else find_mtp(model)

    @property
    def format(self) -> artifact.Format:
        return cast(artifact.Format, self.name)

    @property
    def row_multiple(self) -> int:
        return layout.ROW_MULTIPLE if self.on_gpu else cpu_kernel.PANEL

    def reserve_for_code(self, shapes: Collection[Shape]) -> int:
        if not self.on_gpu:
            return _LIBRARY_CODE_RESERVE
        pairs = min(len(shapes), _SCHEMES_PER_SHAPE * len(set(shapes)))
        return _LIBRARY_CODE_RESERVE + _GPU_KERNELS_RESERVE * pairs

    def stored_bytes(self, module: str, weight: Weight, dtype: torch.dtype) -> int:
        if len(weight.shape) != 2:
            return _FLOAT32_BYTES * math.prod(weight.shape)
        if not self.on_gpu:
            return _packed_bytes(cpu_kernel.pack(weight))
        # Triton's layout is never smaller than the CUDA kernel's. `size` counts the rows that pad it.
        one_tile = weight[torch.zeros(layout.ROW_MULTIPLE, dtype=torch.int64)]
        return _packed_bytes(layout.pack(one_tile)) * weight.shape[0] // layout.ROW_MULTIPLE

    def size(self, contents: OutputDescription) -> int:
        stored = partial(self.stored_bytes, dtype=contents.model.checkpoint.dtype)
        tensor_bytes = contents.tensor_sizer(stored)
        padding = sum(
            tensor_bytes(module, contents.schemes.get(module), (-rows % self.row_multiple, columns))
            for module, (rows, columns) in contents.model.outline.matrix_shapes.items()
            if rows % self.row_multiple
        )
        fixed = _rope_bytes(contents) + contents.carried() + _LIBRARY_CODE_BYTES
        if self.on_gpu:
            fixed += _arrivals_bytes(contents)
        return contents.tensors(stored) + padding + fixed + self._mtp_bytes(contents, tensor_bytes)

    def _mtp_bytes(self, contents: OutputDescription, tensor_bytes: _TensorBytes) -> int:
        mtp = self.mtp_of(contents.model)
        if mtp is None:
            return 0
        schemes = mtp.schemes(quantized=bool(contents.schemes))
        modules = {name.removesuffix(".weight"): shape for name, shape in mtp.shapes.items()}
        return sum(tensor_bytes(module, schemes.get(module), shape) for module, shape in modules.items())

    def estimate(self, contents: OutputDescription, settings: ExportSettings, size: int) -> ExportCost:
        embedding = contents.embedding_memory()
        if settings.device.type == "cpu":
            host = max(size, embedding) + _CPU_TOOLS_MEMORY
            device = 0
        else:
            # Inductor fetches the weights from the GPU, and copies them again into the bytes that it writes.
            host = max(2 * size, embedding) + _CUDA_TOOLS_MEMORY
            # Beside the weights, the GPU holds the cache, and two copies of the embedding as it is packed.
            device = size + _cache_bytes(contents) + 2 * embedding
        seconds_per_billion_weights = 30 if settings.verify else 5
        return ExportCost(
            host=host,
            device=device,
            temporary_disk=self._temporary_copies * size,
            seconds=40 + seconds_per_billion_weights * contents.weights / 1e9,
        )

    def check(self, contents: OutputDescription, settings: ExportSettings, size: int) -> None:
        if settings.device.type != "cpu":
            _check_experts_are_in_order(contents)
        builder_for(self.format, settings.device).check(settings.device)
        if self.format != "pte":
            c_interface.built()
        # The check asks for one copy more than the estimate reports, as a margin.
        check_space(Path(tempfile.gettempdir()), (self._temporary_copies + 1) * size)

    @property
    def _temporary_copies(self) -> int:
        """How many times the artifact's size the temporary folder holds. A .pt2 is a zip of what is built."""
        return 2 if self.name == "pt2" else 1

    def write(
        self,
        model: Pretrained,
        manifest: Manifest,
        path: Path,
        *,
        settings: ExportSettings,
        progress: Progress,
    ) -> Exported:
        # A compiler reports no progress, so the bar follows the clock.
        # `estimate` uses `size` only for memory and disk, so 0 will do.
        seconds = self.estimate(OutputDescription.of(model, None), settings, size=0).seconds
        with timed(progress, "Exporting", seconds):
            return write_artifact(
                require_native(model, "A compiled file"),
                manifest,
                path,
                format=self.format,
                settings=settings,
            )


class Pte(Compiled):
    """An ExecuTorch program whose linears run on XNNPACK."""

    @property
    def row_multiple(self) -> int:
        return 1

    def reserve_for_code(self, shapes: Collection[Shape]) -> int:
        return _PTE_PROGRAM_RESERVE

    def stored_bytes(self, module: str, weight: Weight, dtype: torch.dtype) -> int:
        if isinstance(weight, Tensor):
            return (
                weight.nbytes if module in (EMBEDDING, BLOCK_EMBEDDING) else _FLOAT32_BYTES * weight.numel()
            )
        codes = weight.codes.numel() // 2 if weight.scheme.bits <= 4 else weight.codes.numel()
        scales = weight.scales.numel()
        if module == EMBEDDING:
            return codes + weight.scales.nbytes + (0 if weight.zeros is None else scales)
        # XNNPACK holds a group's scale as bfloat16, and a whole row's as float32.
        return codes + scales * (2 if weight.scheme.groupsize else _FLOAT32_BYTES)

    def size(self, contents: OutputDescription) -> int:
        stored = partial(self.stored_bytes, dtype=contents.model.checkpoint.dtype)
        program = _PTE_PROGRAM_BYTES + _PTE_PROGRAM_BYTES_PER_BLOCK * contents.native_model.config.layers
        carried = contents.carried() + app_tokenizer.extra_size(contents.native_model)
        return contents.tensors(stored, can_tie=False) + _rope_bytes(contents) + carried + program

    def estimate(self, contents: OutputDescription, settings: ExportSettings, size: int) -> ExportCost:
        host = size + contents.embedding_memory()
        if settings.verify:
            # ExecuTorch then holds the file, XNNPACK's copy of the weights, and the whole cache.
            host = max(host, 2 * size + _cache_bytes(contents) + _convolution_cache_bytes(contents))
        tracing_seconds = 20 + 2 * contents.native_model.config.layers
        seconds_per_billion_weights = 125 if settings.verify else 25
        return ExportCost(
            host=host + _PTE_TOOLS_MEMORY,
            seconds=tracing_seconds + seconds_per_billion_weights * contents.weights / 1e9,
        )

    def check(self, contents: OutputDescription, settings: ExportSettings, size: int) -> None:
        super().check(contents, settings, size)
        app_tokenizer.check(contents.native_model)


def _packed_bytes(packed: Packed) -> int:
    return sum(field.nbytes for field in vars(packed).values() if isinstance(field, Tensor))


def _arrivals_bytes(contents: OutputDescription) -> int:
    """Return the bytes of the counters that a GPU's matrix has, whatever its size. Experts have none each."""
    outline = contents.model.outline
    in_experts = {linear for experts in outline.experts for linear in experts.linears}
    counters = new_arrivals(torch.device("cpu"))
    assert counters is not None
    return counters.nbytes * len(outline.matrix_shapes.keys() - in_experts)


def _check_experts_are_in_order(contents: OutputDescription) -> None:
    """On a GPU, one launch runs all of a block's experts, and it cannot permute each one's input."""
    linears = (linear for experts in contents.model.outline.experts for linear in experts.linears)
    if any(contents.schemes[linear].ordered for linear in linears if linear in contents.schemes):
        raise InputError(
            "An artifact for a GPU cannot hold experts whose groups are in activation order (g_idx). "
            f"Run the folder itself, or export the float model with {option('quant')}."
        )


def _rope_bytes(contents: OutputDescription) -> int:
    """Return the bytes of the rotary tables. Some models have a second one, and LongRoPE doubles them."""
    config = contents.native_model.config
    ropes = [config.rope]
    if config.second_rope and any(config.rope_choices):
        ropes.append(config.second_rope)
    width = sum(rope.head_dim or config.head_dim for rope in ropes)
    if long_rope_after(config, contents.length):
        width *= 2
    return _FLOAT32_BYTES * contents.length * width


def _cache_bytes(contents: OutputDescription) -> int:
    """Return the bytes of whole caches in float32, as the run that verifies holds them."""
    config = contents.native_model.config
    return state_bytes(config, contents.length, kv_itemsize=_FLOAT32_BYTES, rings=False)


def _convolution_cache_bytes(contents: OutputDescription) -> int:
    """Return the bytes in which a .pte keeps each convolution's input at every position."""
    mixers = [branch.mixer for branch in all_branches(contents.native_model.config)]
    channels = sum(mixer.hidden for mixer in mixers if isinstance(mixer, ShortConvolution))
    return _FLOAT32_BYTES * contents.length * channels
