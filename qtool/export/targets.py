"""The table of what `export` writes."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

import torch

from qtool.export import folders, pipeline
from qtool.export.gguf import file as gguf_file
from qtool.export.pte.limits import LIMITS as PTE_LIMITS
from qtool.formats import artifact, gguf, manifest
from qtool.formats.codecs import CODECS
from qtool.models.layout import matrix_shapes
from qtool.models.pretrained import Pretrained
from qtool.progress import Progress, silent
from qtool.spec import Scheme
from qtool.spec.limits import ANY, Limits

Written = tuple[dict[str, Any], dict[str, float] | None]  # the manifest, and what was verified


@dataclass(frozen=True)
class Settings:
    """What only a compiled artifact uses."""

    max_seq_length: int
    verified: bool = True
    device: torch.device = torch.device("cpu")  # noqa: RUF009


@dataclass(frozen=True)
class Target:
    """A compiled artifact."""

    name: str
    limits: Limits = ANY
    folder = False

    def size(self, model: Pretrained, schemes: Mapping[str, Scheme], tied: bool) -> int:
        """About how many bytes its matrices take."""
        shapes, itemsize = matrix_shapes(model.config), model.checkpoint.dtype.itemsize
        if tied and self.limits.ties:
            del shapes["lm_head"]
        held = {m: scheme for m, scheme in schemes.items() if self.name != "hf" and self.limits.holds(m)}
        return sum(
            held[m].bytes(s, itemsize) if m in held else math.prod(s) * itemsize for m, s in shapes.items()
        )

    def check(self, model: Pretrained, tied: bool, size: int, device: torch.device) -> None:
        """Refuse, before any calibration, what could not be written."""
        pipeline.check_toolchain(size, device, cast(artifact.Format, self.name))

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


class Folder(Target):
    folder = True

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
        written, distance = folders.write(model, {**history, "format": self.name}, path, self.name, progress)
        return written, {"distance_weights": distance}


class Gguf(Target):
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


TARGETS = {
    target.name: target
    for target in (
        Target("so"),
        Target("pt2"),
        Target("pte", PTE_LIMITS),
        Gguf("gguf", gguf.LIMITS),
        *(Folder(name, codec.LIMITS) for name, codec in CODECS.items()),
        Folder("hf"),
    )
}
