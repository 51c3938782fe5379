"""What `quantize` and `export` return."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from qtool.formats.manifest import layer_errors
from qtool.formats.names import COMPILED


@dataclass(frozen=True)
class Planned:
    """What a run would write and take. `plan` gives each quantized module's recipe."""

    path: Path
    format: str
    consumer: str | None
    estimated_bytes: int
    host_memory_bytes: int
    device_memory_bytes: int
    disk_bytes: int
    seconds: int
    batch_size: int | None
    spec: dict[str, Any] | None
    calibration: dict[str, Any] | None
    plan: dict[str, str]
    warnings: list[str]


@dataclass(frozen=True)
class Written:
    """An output that has been written.

    `verification` holds the KL from the original and other distances. `source_bytes` counts only weights.
    `consumer` is the program that the output is for, and None where qtool itself runs it.
    """

    path: Path
    format: str
    size_bytes: int
    source_bytes: int
    bits_per_weight: float  # of the whole output
    block_bits_per_weight: float  # of the schemes of the blocks' linears, with their scales and zeros
    manifest: dict[str, Any]
    verification: dict[str, Any] | None
    warnings: list[str]
    consumer: str | None
    serve_command: str | None
    is_chat_model: bool

    @property
    def worst_layers(self) -> dict[str, float]:
        return worst_layers(self.manifest)

    @property
    def fallbacks(self) -> list[str]:
        """Why a weaker method or a slower kernel was used, for each case."""
        layers = self.manifest.get("layers", {}).values()
        causes = [layer["fallback"] for layer in layers if "fallback" in layer]
        kernels = self.manifest["artifact"].get("fallbacks", ()) if self.format in COMPILED else ()
        return [*dict.fromkeys(map(str, causes)), *kernels]


def worst_layers(manifest: dict[str, Any] | None) -> dict[str, float]:
    """The three with the largest relative error."""
    return dict(sorted(layer_errors(manifest)[1].items(), key=lambda item: -item[1])[:3])
