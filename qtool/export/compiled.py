"""The compiled targets. The constants in their estimates were measured on x86, with GCC 12 and torch 2.13."""

import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, cast

import torch
from torch import Tensor

from qtool.export import pipeline
from qtool.export.builders import builder_for
from qtool.export.sizes import Contents
from qtool.export.target import Settings, Target, Written
from qtool.formats import artifact
from qtool.kernels import cpu
from qtool.models.config import EMBEDDING
from qtool.models.pretrained import Pretrained
from qtool.output import check_space
from qtool.progress import Progress, timed
from qtool.quantize.needs import Needs
from qtool.weight import Weight


class Compiled(Target):
    """A `.so` or `.pt2`."""

    def size(self, contents: Contents) -> int:
        def stored(module: str, weight: Weight) -> int:
            if len(weight.shape) == 1:
                return 4 * weight.shape[0]
            return sum(t.nbytes for t in vars(cpu.pack(weight)).values() if isinstance(t, Tensor))

        return contents.tensors(stored) + _rope(contents) + contents.carried() + 3_700_000

    def needs(self, contents: Contents, size: int, settings: Settings) -> Needs:
        """The model once, beside Inductor and then a compiler or the process that verifies."""
        host = max(size, contents.table()) + (540 << 20)
        return Needs(host, size * (settings.device.type != "cpu"), size * (1 + (self.name == "pt2")))

    def seconds(self, contents: Contents, settings: Settings) -> float:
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
        with timed(progress, "Exporting", self.seconds(Contents.of(model, None), settings)):
            return pipeline.export(model, history, path, cast(artifact.Format, self.name), *options)


def _rope(contents: Contents) -> int:
    config = contents.model.config
    return 4 * contents.length * config.head_dim * (1 + any(config.rope_choices))


class Pte(Compiled):
    def size(self, contents: Contents) -> int:
        def stored(module: str, weight: Weight) -> int:
            if isinstance(weight, Tensor):
                return weight.nbytes if module == EMBEDDING else 4 * weight.numel()
            codes, scales = weight.codes.numel() // (1 + (weight.scheme.bits <= 4)), weight.scales.numel()
            if module == EMBEDDING:
                return codes + weight.scales.nbytes + scales * (weight.zeros is not None)
            return codes + scales * (2 if weight.scheme.groupsize else 4)

        program = 100_000 + 17_000 * contents.model.config.layers
        return contents.tensors(stored, tied=False) + _rope(contents) + contents.carried() + program

    def needs(self, contents: Contents, size: int, settings: Settings) -> Needs:
        """To verify it, ExecuTorch holds the file, XNNPACK's copy of the weights, and the whole cache."""
        c = contents.model.config
        cache = 8 * contents.length * c.layers * c.kv_heads * c.head_dim
        return Needs(max(size + contents.table(), (2 * size + cache) * settings.verified) + (600 << 20))

    def seconds(self, contents: Contents, settings: Settings) -> float:
        return 20 + 2 * contents.model.config.layers + contents.weights * (25 + 100 * settings.verified) / 1e9
