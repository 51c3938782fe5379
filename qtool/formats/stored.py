"""Stored: one tensor of a file, or one that is derived from such tensors as it is read."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor

from qtool.formats.file_version import FileVersion
from qtool.numerics.weight import QuantizedWeight
from qtool.spec import Scheme

ALL = slice(None)
FLOATS = {"F32": torch.float32, "F64": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}


@dataclass(frozen=True)
class Stored:
    """Where a tensor lies, and what its header says. Without `fetch`, it is in a safetensors file."""

    file: Path
    name: str
    shape: tuple[int, ...]
    dtype: str
    fetch: Callable[[slice], Tensor] | None = None
    version: FileVersion | None = None  # Reading fails once the file is no longer this.

    def read(self, dtype: torch.dtype | None = None, rows: slice = ALL) -> Tensor:
        with self.version.unchanged() if self.version else nullcontext():
            tensor = self.view(rows)
            return tensor.to(dtype or tensor.dtype, copy=True, memory_format=torch.contiguous_format)

    def view(self, rows: slice) -> Tensor:
        """Rows that may still lie in the file. This serves another's `fetch`, which `read` then copies."""
        if self.fetch:
            return self.fetch(rows)
        # The file is opened for each tensor, because pages of an open mapping stay resident.
        with safe_open(self.file, "pt") as shard:
            tensor = shard.get_tensor(self.name)
            return tensor if rows == ALL else tensor[rows]

    def picked(self, index: Tensor) -> "Stored":
        """These of its rows, in this order."""

        def fetch(rows: slice) -> Tensor:
            first, last = map(int, index[rows].aminmax())
            return self.read(rows=slice(first, last + 1))[index[rows] - first]

        return replace(self, shape=(len(index), *self.shape[1:]), fetch=fetch)


@dataclass(frozen=True)
class Quantized:
    """A quantized weight that a codec has found, and the tensors that make it."""

    shape: tuple[int, int]
    scheme: Scheme
    tensors: tuple[Stored, ...]
    read: Callable[[], QuantizedWeight]

    def picked(self, index: Tensor) -> "Quantized":
        return replace(self, shape=(len(index), self.shape[1]), read=lambda: self.read()[index])


def rope_rows(rows: int, dim: int) -> Tensor:
    """For each row of q or k in Hugging Face's order, its row in Meta's, where pairs lie together."""
    return torch.arange(rows).view(-1, dim // 2, 2).transpose(1, 2).flatten()
