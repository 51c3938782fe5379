"""The compiled targets. The constants in their estimates were measured on x86, with GCC 12 and torch 2.13."""

import tempfile
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any, cast

import torch
from torch import Tensor

from qtool.export import pipeline
from qtool.export.builders import builder_for
from qtool.export.executorch import app_tokenizer
from qtool.export.exporter import Exporter, Settings, Written
from qtool.export.sizes import OutputDescription
from qtool.formats import artifact
from qtool.kernels.cpu import cpu_kernel
from qtool.models.config import EMBEDDING
from qtool.models.pretrained import Pretrained
from qtool.models.rope import long_rope_after
from qtool.numerics.weight import Weight
from qtool.quantize.estimate import ResourceEstimate
from qtool.system.output import check_space
from qtool.system.progress import Progress, timed

_CUDA_HOST = 900 << 20  # Triton, Inductor and a compiler, as measured with a stand-in for NVIDIA's driver.


class Compiled(Exporter):
    """A `.so` or `.pt2`."""

    def stored_bytes(self, module: str, weight: Weight, dtype: torch.dtype) -> int:
        """The bytes that this module's weight, or this vector, takes in the file. `dtype` is the model's."""
        if len(weight.shape) == 1:
            return 4 * weight.shape[0]
        return sum(t.nbytes for t in vars(cpu_kernel.pack(weight)).values() if isinstance(t, Tensor))

    def size(self, contents: OutputDescription) -> int:
        stored = partial(self.stored_bytes, dtype=contents.model.checkpoint.dtype)
        return contents.tensors(stored) + _rope(contents) + contents.carried() + 3_700_000

    def needs(self, contents: OutputDescription, size: int, settings: Settings) -> ResourceEstimate:
        """For a CPU, the model once, beside Inductor and then a compiler or the process that verifies."""
        disk = 2 * size if self.name == "pt2" else size
        if settings.device.type == "cpu":
            return ResourceEstimate(host=max(size, contents.table()) + (540 << 20), disk=disk)
        # Inductor fetches the weights from the GPU, and copies them again into the bytes that it writes.
        host = max(2 * size, contents.table()) + _CUDA_HOST
        # Beside the weights, the GPU holds the cache, and two copies of the table that is being packed.
        device = size + _gpu_cache(contents) + 2 * contents.table()
        return ResourceEstimate(host=host, device=device, disk=disk)

    def seconds(self, contents: OutputDescription, settings: Settings) -> float:
        return 40 + contents.weights * (5 + 25 * settings.verified) / 1e9

    def check(self, model: Pretrained, tied: bool, size: int, device: torch.device) -> None:
        builder_for(cast(artifact.Format, self.name), device).check(device)
        check_space(Path(tempfile.gettempdir()), size * (3 if self.name == "pt2" else 2))

    def write(
        self,
        model: Pretrained,
        history: Mapping[str, Any],
        path: Path,
        settings: Settings,
        progress: Progress,
    ) -> Written:
        options = settings.max_seq_length, settings.verified, settings.device
        with timed(progress, "Exporting", self.seconds(OutputDescription.of(model, None), settings)):
            return pipeline.export(model, history, path, cast(artifact.Format, self.name), *options)


def _rope(contents: OutputDescription) -> int:
    config = contents.model.config
    tables = 2 if any(config.rope_choices) else 1
    if long_rope_after(config, contents.length):
        tables *= 2
    return 4 * contents.length * config.head_dim * tables


def _gpu_cache(contents: OutputDescription) -> int:
    """Keys and values at their widest, which is float32 in the run on plain torch that verifies."""
    config = contents.model.config
    return 2 * 4 * contents.length * config.layers * config.kv_heads * config.head_dim


class Pte(Compiled):
    def stored_bytes(self, module: str, weight: Weight, dtype: torch.dtype) -> int:
        if isinstance(weight, Tensor):
            return weight.nbytes if module == EMBEDDING else 4 * weight.numel()
        codes = weight.codes.numel() // 2 if weight.scheme.bits <= 4 else weight.codes.numel()
        scales = weight.scales.numel()
        if module == EMBEDDING:
            return codes + weight.scales.nbytes + (0 if weight.zeros is None else scales)
        return codes + scales * (2 if weight.scheme.groupsize else 4)

    def size(self, contents: OutputDescription) -> int:
        stored = partial(self.stored_bytes, dtype=contents.model.checkpoint.dtype)
        program = 100_000 + 17_000 * contents.model.config.layers
        carried = contents.carried() + app_tokenizer.extra_size(contents.model)
        return contents.tensors(stored, tied=False) + _rope(contents) + carried + program

    def check(self, model: Pretrained, tied: bool, size: int, device: torch.device) -> None:
        super().check(model, tied, size, device)
        app_tokenizer.check(model)

    def needs(self, contents: OutputDescription, size: int, settings: Settings) -> ResourceEstimate:
        """To verify it, ExecuTorch holds the file, XNNPACK's copy of the weights, and the whole cache."""
        c = contents.model.config
        cache = 8 * contents.length * c.layers * c.kv_heads * c.head_dim
        return ResourceEstimate(
            max(size + contents.table(), (2 * size + cache) * settings.verified) + (600 << 20)
        )

    def seconds(self, contents: OutputDescription, settings: Settings) -> float:
        return 20 + 2 * contents.model.config.layers + contents.weights * (25 + 100 * settings.verified) / 1e9
