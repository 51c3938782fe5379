"""The table of what `export` writes."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

import torch
from torch import Tensor

from qtool.export import folders, pipeline
from qtool.export.gguf import file as gguf_file
from qtool.export.pte.limits import LIMITS as PTE_LIMITS
from qtool.export.sizes import Contents
from qtool.formats import artifact, gguf, manifest
from qtool.formats.codecs import CODECS
from qtool.kernels import cpu
from qtool.models.config import EMBEDDING
from qtool.models.pretrained import Pretrained
from qtool.progress import Progress, silent
from qtool.quantize.needs import Needs
from qtool.spec.limits import ANY, Limits
from qtool.tokenizers.standard import standard_files
from qtool.weight import Weight

Written = tuple[dict[str, Any], dict[str, float] | None]  # the manifest, and what was verified
_LISTED = 200  # a tensor's bytes in its shard's header and in the index


@dataclass(frozen=True)
class Settings:
    """The first three are for compiled artifacts, and the last for folders."""

    max_seq_length: int
    verified: bool = True
    device: torch.device = torch.device("cpu")  # noqa: RUF009
    ranks: int = 1


@dataclass(frozen=True)
class Target:
    """A `.so` or `.pt2`. The constants in the estimates were measured on x86, with GCC 12 and torch 2.13."""

    name: str
    limits: Limits = ANY
    folder = False
    is_checkpoint = False  # whether it is what a job writes, with no second step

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
        """Refuse, before any calibration, what could not be written."""
        pipeline.check_toolchain(
            size * (3 if self.name == "pt2" else 2) // 2, device, cast(artifact.Format, self.name)
        )

    def write(
        self,
        model: Pretrained,
        history: Mapping[str, Any],
        path: Path,
        settings: Settings,
        progress: Progress = silent,
    ) -> Written:
        options = settings.max_seq_length, settings.verified, progress, settings.device
        return pipeline.export(model, history, path, cast(artifact.Format, self.name), *options)


def _rope(contents: Contents) -> int:
    config = contents.model.config
    return 4 * contents.length * config.head_dim * (1 + any(config.rope_choices))


class Pte(Target):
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


class _Converted(Target):
    """Written a block at a time, with no compiler."""

    def needs(self, contents: Contents, size: int, settings: Settings) -> Needs:
        c = contents.model.config
        block = (contents.weights - 2 * c.vocab_size * c.hidden) // c.layers
        return Needs(max(contents.table(), 3 * block) + (64 << 20))

    def seconds(self, contents: Contents, settings: Settings) -> float:
        return 15 * contents.weights / 1e9


class Folder(_Converted):
    folder = True

    def size(self, contents: Contents) -> int:
        codec, model = CODECS.get(self.name), contents.model

        def stored(module: str, weight: Weight) -> int:
            if isinstance(weight, Tensor) or not (codec and self.limits.holds(module)):
                return _LISTED + math.prod(weight.shape) * model.checkpoint.dtype.itemsize
            return 240 + sum(_LISTED + t.nbytes for t in codec.encode(f"{module}.weight", weight).values())

        files = model.tokenizer_files
        files = files if self.is_checkpoint else standard_files(files, model.tokenizer)
        return contents.tensors(stored) + sum(map(len, (files | model.licences).values())) + 3000

    def check(self, model: Pretrained, tied: bool, size: int, device: torch.device) -> None:
        pass

    def write(
        self,
        model: Pretrained,
        history: Mapping[str, Any],
        path: Path,
        settings: Settings,
        progress: Progress = silent,
    ) -> Written:
        model.check_within(self.limits)
        written, distance = folders.write(
            model, {**history, "format": self.name}, path, self.name, progress, settings.ranks
        )
        return written, {"distance_weights": distance}


class Own(Folder):
    """What `quantize` writes."""

    is_checkpoint = True

    def needs(self, contents: Contents, size: int, settings: Settings) -> Needs:
        return Needs()

    def seconds(self, contents: Contents, settings: Settings) -> float:
        return 0


class Gguf(_Converted):
    def size(self, contents: Contents) -> int:
        def stored(module: str, weight: Weight) -> int:
            return 60 + (4 * weight.shape[0] if len(weight.shape) == 1 else gguf.encode(weight).numel())

        return contents.tensors(stored) + gguf_file.header_size(contents.model)

    def check(self, model: Pretrained, tied: bool, size: int, device: torch.device) -> None:
        gguf_file.check(model, tied)

    def write(
        self,
        model: Pretrained,
        history: Mapping[str, Any],
        path: Path,
        settings: Settings,
        progress: Progress = silent,
    ) -> Written:
        model.check_within(self.limits)
        record = {"format_version": manifest.FORMAT_VERSION, **history, "format": self.name}
        record.pop("files", None)
        return record, {"distance_weights": gguf_file.write(model, record, path, progress)}


OWN = Own("compressed-tensors")
TARGETS = {
    target.name: target
    for target in (
        Target("so"),
        Target("pt2"),
        Pte("pte", PTE_LIMITS),
        Gguf("gguf", gguf.LIMITS),
        *(Folder(name, codec.LIMITS) for name, codec in CODECS.items()),
        Folder("hf"),
    )
}
