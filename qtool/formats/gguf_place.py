"""How one of a model's tensors lies in a GGUF, and the way there and back for its values."""

import math
from dataclasses import asdict, dataclass
from typing import Any

import torch
from torch import Tensor

from qtool.formats.stored import rope_rows
from qtool.spec import Scheme

BLOCK = 32
# The gguf package has this table too, but sizes are estimated without that package.
BLOCK_BYTES = {"Q4_0": 18, "Q4_1": 20, "Q8_0": 34, "F32": 128, "F16": 64, "BF16": 64}


@dataclass(frozen=True)
class ValueHeads:
    """DeltaNet's value heads along one dimension of a tensor, where several share each key head.

    Hugging Face keeps together the heads that share a key. llama.cpp has the first head of every key, then
    the second of every key, and so on.
    """

    keys: int
    """The number of key heads."""
    values: int
    """The number of value heads."""
    start: int = 0
    """The number of rows that come before the heads."""

    def in_file(self, length: int) -> Tensor:
        """For each of `length` indices in Hugging Face's order, return its index in llama.cpp's."""
        heads = torch.arange(self.start, length).view(self.values // self.keys, self.keys, -1)
        return torch.cat([torch.arange(self.start), heads.transpose(0, 1).flatten()])


@dataclass(frozen=True)
class Place:
    """How one of Hugging Face's tensors lies in the file. The names of these fields are stored."""

    name: str
    """The name of the file's tensor that holds it."""
    kind: str
    """Its GGML type, such as "Q4_0"."""
    shape: tuple[int, ...]
    """Its shape in Hugging Face's files."""
    scheme: Scheme | None = None
    head_dim: int = 0
    """The size of a head, if each head's rows are in Meta's order. Otherwise 0."""
    offset: float = 0.0
    """What was added to it, as one is to Gemma's norms."""
    experts: int = 0
    """The number of experts, if the file's tensor holds the same weight of each. Otherwise 0."""
    expert: int = 0
    """Which of those it belongs to."""
    row_heads: ValueHeads | None = None
    column_heads: ValueHeads | None = None
    """A head's columns must be whole blocks, if the weight is quantized."""
    negated_exp: bool = False
    """Whether the file holds -exp(x) for each value x, as it does for DeltaNet's A_log."""

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "Place":
        converted: dict[str, Any] = {"shape": tuple(fields["shape"])}
        for key, kind in {"scheme": Scheme, "row_heads": ValueHeads, "column_heads": ValueHeads}.items():
            converted[key] = kind(**fields[key]) if fields.get(key) else None
        return cls(**(fields | converted))

    def to_json(self) -> dict[str, Any]:
        """Return the fields, without those of experts and of DeltaNet where they are unused."""
        always = ("name", "kind", "shape", "scheme", "head_dim", "offset")
        fields = {key: value for key, value in asdict(self).items() if value or key in always}
        return fields | {"scheme": self.scheme.model_dump() if self.scheme else None}

    @property
    def file_shape(self) -> tuple[int, ...]:
        """The shape of the file's tensor. A convolution's [channels, 1, taps] loses its middle dimension."""
        shape = self.shape[::2] if len(self.shape) == 3 else self.shape
        return (self.experts, *shape) if self.experts else shape

    @property
    def row_bytes(self) -> int:
        """The bytes for each index of its first dimension."""
        return math.prod(self.shape[1:]) * BLOCK_BYTES[self.kind] // BLOCK

    @property
    def nbytes(self) -> int:
        return self.shape[0] * self.row_bytes

    def rows_in_file(self) -> Tensor | None:
        """Return each row's index in the file, or None if the rows keep their order."""
        if self.head_dim:
            return rope_rows(self.shape[0], self.head_dim)
        return self.row_heads.in_file(self.shape[0]) if self.row_heads else None

    def columns_to_file(self, data: Tensor) -> Tensor:
        """Reorder the columns of some rows, which may be values or their encoded bytes."""
        if self.column_heads is None:
            return data
        return data[:, self.column_heads.in_file(data.shape[1]).argsort()]

    def columns_from_file(self, data: Tensor) -> Tensor:
        if self.column_heads is None:
            return data
        return data[:, self.column_heads.in_file(data.shape[1])]

    def values_to_file(self, values: Tensor) -> Tensor:
        """Return the numbers that llama.cpp expects in the place of these floats."""
        if self.kind == "F32":
            values = values.float()
        if self.offset:
            values = values + self.offset
        return -values.exp() if self.negated_exp else values

    def values_from_file(self, values: Tensor) -> Tensor:
        if self.negated_exp:
            values = (-values).log()
        return values - self.offset if self.offset else values
