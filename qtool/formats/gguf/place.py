"""How one of a model's tensors lies in a GGUF, and the way there and back for its values."""

from dataclasses import asdict, dataclass
from typing import Any

import torch
from torch import Tensor

from qtool.formats.gguf.types import block_weights, tensor_bytes
from qtool.formats.stored import rope_rows
from qtool.spec import Scheme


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

    def divides(self, length: int) -> bool:
        return length > self.start and not (self.values % self.keys or (length - self.start) % self.values)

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
    """If a head's columns are not whole blocks, the scheme is ordered: its codes are in the file's order."""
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
        return tensor_bytes(self.kind, self.shape[1:])

    @property
    def nbytes(self) -> int:
        return self.shape[0] * self.row_bytes

    @property
    def global_scale(self) -> "Place | None":
        """The place of NVFP4's global scale. Its tensor has a number for each expert."""
        if self.kind != "NVFP4":
            return None
        return Place(f"{self.name.removesuffix('.weight')}.scale", "F32", (self.experts or 1,))

    @property
    def has_whole_heads(self) -> bool:
        """Whether the shape suits the heads that it is said to have. In a damaged file it may not."""
        if not self.shape or self.head_dim % 2 or self.shape[0] % (self.head_dim or 1):
            return False
        lengths = ((self.row_heads, self.shape[0]), (self.column_heads, self.shape[-1]))
        return all(heads.divides(length) for heads, length in lengths if heads)

    @property
    def heads_cut_blocks(self) -> bool:
        heads = self.column_heads
        return heads is not None and self.shape[1] // heads.values % block_weights(self.kind) != 0

    def column_order(self) -> Tensor:
        """Return the input that each of the file's columns multiplies, as `QuantizedWeight.order` does."""
        assert self.column_heads is not None
        return self.column_heads.in_file(self.shape[1]).argsort().int()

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
