"""What `quantize` and `export` return."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from qtool.formats.manifest import Manifest


@dataclass(frozen=True)
class Planned:
    """What a run would write and take. `plan` gives each quantized module's recipe.

    There, `experts.*` stands for all of a block's experts. `left_float` is as in the manifest.
    """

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
    left_float: dict[str, dict[str, Any]]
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
    bits_per_weight: float  # This counts every byte of the output.
    block_bits_per_weight: float  # This counts the blocks' linears, with their scales and zeros.
    manifest: dict[str, Any]
    verification: dict[str, Any] | None
    warnings: list[str]
    consumer: str | None
    serve_command: str | None
    is_chat_model: bool
    runs_own_code: bool  # This is true if loading the output needs `trust_remote_code`.
    header: Path | None = None  # This is the C header that was written beside a .so.

    @property
    def worst_layers(self) -> dict[str, float]:
        """The three linears with the largest relative error."""
        return Manifest.model_validate(self.manifest).worst_layers()

    @property
    def fallbacks(self) -> list[str]:
        """Why a weaker method or a slower kernel was used, for each case."""
        manifest = Manifest.model_validate(self.manifest)
        causes = [layer.fallback for layer in manifest.layers.values() if layer.fallback]
        slower_kernels = manifest.artifact.fallbacks if manifest.artifact else []
        return [*dict.fromkeys(causes), *slower_kernels]
