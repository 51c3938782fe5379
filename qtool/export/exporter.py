"""Exporter: a kind of output, which knows what it will take and how it is written."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from qtool.export.sizes import OutputDescription
from qtool.models.pretrained import Pretrained
from qtool.numerics.weight import Weight
from qtool.quantize.estimate import ResourceEstimate
from qtool.spec.constraints import ANY, FormatConstraints
from qtool.system.progress import Progress

Written = tuple[dict[str, Any], dict[str, float] | None]  # the manifest, and what was verified


@dataclass(frozen=True)
class Settings:
    max_seq_length: int = 0  # of a compiled file's cache
    verified: bool = True
    device: torch.device = torch.device("cpu")  # noqa: RUF009  (that a compiled file is for)
    ranks: int = 1  # among which a server will split the model


@dataclass(frozen=True)
class Exporter(ABC):
    """The usual estimates are for one that is written a block at a time, with no compiler."""

    name: str
    limits: FormatConstraints = ANY
    folder = False
    is_checkpoint = False  # whether it is what a job writes, with no second step

    @abstractmethod
    def stored_bytes(self, module: str, weight: Weight, dtype: torch.dtype) -> int:
        """The bytes that this module's weight, or this vector, takes. `dtype` is the model's."""

    @abstractmethod
    def size(self, contents: OutputDescription) -> int: ...

    def needs(self, contents: OutputDescription, size: int, settings: Settings) -> ResourceEstimate:
        c = contents.model.config
        block = (contents.weights - 2 * c.vocab_size * c.hidden) // c.layers
        return ResourceEstimate(max(contents.table(), 3 * block) + (64 << 20))

    def seconds(self, contents: OutputDescription, settings: Settings) -> float:
        return 15 * contents.weights / 1e9

    def check(self, model: Pretrained, tied: bool, size: int, device: torch.device) -> None:  # noqa: B027
        """Refuse, before any calibration, what could not be written."""

    @abstractmethod
    def write(
        self,
        model: Pretrained,
        history: Mapping[str, Any],
        path: Path,
        settings: Settings,
        progress: Progress,
    ) -> Written: ...
