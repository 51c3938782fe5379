"""Stored: one tensor of a file, or one that is derived from such tensors as it is read."""

import math
import re
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor

from qtool.formats.file_version import FileVersion
from qtool.numerics.weight import QuantizedWeight
from qtool.spec import Scheme

ALL = slice(None)
FLOATS = {"F32": torch.float32, "F64": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}


@dataclass(frozen=True)
class Stored:
    """Where a tensor lies, and what its header says. Nothing is read until `read` is called."""

    file: Path
    name: str
    shape: tuple[int, ...]
    dtype: str
    """The dtype as safetensors names it, such as "BF16"."""
    fetch: Callable[[slice], Tensor]
    """Returns some of its rows, which may still lie in the file."""
    version: FileVersion | None = None
    """Reading fails once the file has changed from this."""

    def read(self, dtype: torch.dtype | None = None, rows: slice = ALL) -> Tensor:
        """Return these rows in a new contiguous tensor, which does not keep the file open."""
        with self.version.unchanged() if self.version else nullcontext():
            tensor = self.fetch(rows)
            return tensor.to(dtype or tensor.dtype, copy=True, memory_format=torch.contiguous_format)

    def picked(self, index: Tensor) -> "Stored":
        """Return the tensor that has the rows `index` of this one, in that order."""

        def fetch(rows: slice) -> Tensor:
            first, last = map(int, index[rows].aminmax())
            return self.read(rows=slice(first, last + 1))[index[rows] - first]

        return replace(self, shape=(len(index), *self.shape[1:]), fetch=fetch)


def bits_of(dtype: str) -> int:
    """Return the bits of one element. They are the first number in the dtype's name, and BOOL has none."""
    bits = re.search(r"\d+", dtype)
    return int(bits[0]) if bits else 8


def stored_bytes(tensor: Stored) -> int:
    return math.prod(tensor.shape) * bits_of(tensor.dtype) // 8


def commonest_dtype(tensors: Iterable[Stored]) -> torch.dtype:
    """Return the float dtype that most of these tensors' elements have."""
    elements: Counter[torch.dtype] = Counter()
    for tensor in tensors:
        if tensor.dtype in FLOATS:
            elements[FLOATS[tensor.dtype]] += math.prod(tensor.shape)
    return max(elements, key=elements.__getitem__, default=torch.float32)


@dataclass(frozen=True)
class Quantized:
    """A quantized weight that a codec has found, and the tensors that make it."""

    shape: tuple[int, int]
    scheme: Scheme
    tensors: tuple[Stored, ...]
    """A codec puts the one that holds the scales first."""
    read: Callable[[], QuantizedWeight]
    read_rows: Callable[[slice], QuantizedWeight] | None = None
    """Reads only some rows, if the format allows that."""

    @property
    def scales(self) -> Stored:
        return self.tensors[0]

    def picked(self, index: Tensor) -> "Quantized":
        shape = (len(index), self.shape[1])
        return replace(self, shape=shape, read=lambda: self.read()[index], read_rows=None)


def rope_rows(rows: int, dim: int) -> Tensor:
    """For each row of q or k in Hugging Face's order, return its row in Meta's order.

    RoPE rotates pairs of a head's `dim` channels. Meta keeps a pair together, and Hugging Face does not.
    """
    return torch.arange(rows).view(-1, dim // 2, 2).transpose(1, 2).flatten()
