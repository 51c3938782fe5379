"""The exporters of compiled files. The constants were measured on x86, with GCC 12 and torch 2.13."""

import math
import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import cast

import torch
from torch import Tensor

from qtool.export.artifact_writer import write_artifact
from qtool.export.builders import builder_for
from qtool.export.executorch import app_tokenizer
from qtool.export.exporter import ExportCost, Exported, Exporter, ExportSettings
from qtool.export.sizes import OutputDescription
from qtool.formats import artifact
from qtool.formats.manifest import Manifest
from qtool.kernels.cpu import cpu_kernel
from qtool.models.config import EMBEDDING
from qtool.models.native import NativeModel, require_native
from qtool.models.pretrained import Pretrained
from qtool.models.rope import long_rope_after
from qtool.numerics.weight import Weight
from qtool.spec import Scheme
from qtool.spec.constraints import FormatConstraints, Shape, in_order
from qtool.system.output import check_space
from qtool.system.progress import Progress, timed

_FLOAT32_BYTES = 4
_LIBRARY_CODE_BYTES = 3_700_000
_PTE_PROGRAM_BYTES = 100_000
_PTE_PROGRAM_BYTES_PER_BLOCK = 17_000

# Each of these is the host memory that the tools take, beside the weights.
_CPU_TOOLS_MEMORY = 540 << 20  # This is for Inductor, and then a compiler or the process that verifies.
_CUDA_TOOLS_MEMORY = 900 << 20  # This adds Triton. It was measured with a stand-in for NVIDIA's driver.
_PTE_TOOLS_MEMORY = 600 << 20


class Compiled(Exporter):
    """The exporter of every artifact: a .so, .pt2 or .pte. The subclass `Pte` adapts it to the last."""

    @property
    def format(self) -> artifact.Format:
        return cast(artifact.Format, self.name)

    def constraints_for(self, model: NativeModel) -> FormatConstraints:
        """One call of a kernel runs all of a block's experts, so it cannot permute each one's input."""
        in_experts = {linear for experts in model.outline.experts for linear in experts.linears}

        def lacks(module: str, scheme: Scheme, shape: Shape) -> str | None:
            if module in in_experts and (lacking := in_order(scheme)):
                return f"experts with {lacking}"
            return self.constraints.lacks(module, scheme, shape)

        return replace(self.constraints, lacks=lacks)

    def stored_bytes(self, module: str, weight: Weight, dtype: torch.dtype) -> int:
        if len(weight.shape) != 2:
            return _FLOAT32_BYTES * math.prod(weight.shape)
        return sum(t.nbytes for t in vars(cpu_kernel.pack(weight)).values() if isinstance(t, Tensor))

    def size(self, contents: OutputDescription) -> int:
        stored = partial(self.stored_bytes, dtype=contents.model.checkpoint.dtype)
        return contents.tensors(stored) + _rope_bytes(contents) + contents.carried() + _LIBRARY_CODE_BYTES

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
        builder_for(self.format, settings.device).check(settings.device)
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

    def stored_bytes(self, module: str, weight: Weight, dtype: torch.dtype) -> int:
        if isinstance(weight, Tensor):
            return weight.nbytes if module == EMBEDDING else _FLOAT32_BYTES * weight.numel()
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
            host = max(host, 2 * size + _cache_bytes(contents))
        tracing_seconds = 20 + 2 * contents.native_model.config.layers
        seconds_per_billion_weights = 125 if settings.verify else 25
        return ExportCost(
            host=host + _PTE_TOOLS_MEMORY,
            seconds=tracing_seconds + seconds_per_billion_weights * contents.weights / 1e9,
        )

    def check(self, contents: OutputDescription, settings: ExportSettings, size: int) -> None:
        super().check(contents, settings, size)
        app_tokenizer.check(contents.native_model)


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
    """Return the bytes of the keys and values in float32, as the run that verifies holds them."""
    config = contents.native_model.config
    return 2 * _FLOAT32_BYTES * contents.length * config.layers * config.kv_heads * config.head_dim
