"""QuantizedWeight: what methods produce, formats encode and kernels repack, without knowing each other."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from qtool.numerics.grids import Grid, GridParams, StoredParams, grid_of
from qtool.spec.scheme import Scheme


@dataclass(frozen=True)
class QuantizedWeight:
    """A matrix on a grid. `dequantize` defines its meaning."""

    codes: Tensor
    """uint8 [rows, columns], from 0 to 2^bits - 1."""
    scales: Tensor
    """[rows, groups], in their stored dtype. That is a float, except on these grids:

    - K-quants and IQ4_XS: int8, or uint8 where there are offsets. Each multiplies its super-scale.
    - MXFP4: uint8, for the scale 2^(byte - 127).
    """
    zeros: Tensor | None
    """uint8 [rows, groups], or None if the scheme is symmetric."""
    scheme: Scheme
    input_scale: Tensor | None = None
    """float32 [1], if the scheme is static."""
    order: Tensor | None = None
    """int32 [columns], if the scheme is ordered: the input that each column of codes multiplies.

    Only another tool's checkpoint has one. qtool's GPTQ stores the columns unpermuted, even with `actorder`.
    """
    offsets: Tensor | None = None
    """[rows, groups], if the grid has offsets, in the dtype of `scales`. These are a K-quant's mins."""
    super_scales: Tensor | None = None
    """What `scales` multiply. With two levels of scales this is GGUF's d, float16 [rows, columns / 256].

    In NVFP4 it is the global scale, which is repeated for each row: float32 [rows, 1].
    """
    super_offsets: Tensor | None = None
    """What a K-quant's `offsets` multiply. This is GGUF's dmin, float16 [rows, columns / 256]."""

    @classmethod
    def from_levels(cls, grid: Grid, levels: Tensor, params: GridParams) -> "QuantizedWeight":
        """Store a method's result. `levels` is [rows, columns] or [rows, groups, group size]."""
        return cls(codes=grid.codes(levels).flatten(1), scheme=grid.scheme, **grid.store(params)._asdict())

    @classmethod
    def nearest(cls, grid: Grid, groups: Tensor, params: GridParams) -> "QuantizedWeight":
        """Round float32 [rows, groups, group size] to the nearest values that these parameters give."""
        return cls.from_levels(grid, grid.nearest(groups, params), params)

    @property
    def shape(self) -> torch.Size:
        return self.codes.shape

    @property
    def grid(self) -> Grid:
        return grid_of(self.scheme, self.scales.dtype)

    def stored_params(self) -> StoredParams:
        return StoredParams(*(getattr(self, name) for name in StoredParams._fields))

    def params(self) -> GridParams:
        """Return each group's scale, zero point and any offset, as float32 [rows, groups, 1]."""
        return self.grid.expand(self.stored_params())

    def dequantize(self) -> Tensor:
        """Return (levels - zeros) * scales - offsets, in float32."""
        params = self.params()
        levels = self.grid.levels(self.codes.reshape(*params.scales.shape[:2], -1))
        return self.by_input(params.values(levels).reshape(self.shape))

    def by_input(self, columns: Tensor) -> Tensor:
        """Rearrange a tensor's last dimension from the order of the codes to the order of the inputs."""
        return columns if self.order is None else columns[..., self.order.argsort()]

    def divide_rows(self, divisors: Tensor) -> "QuantizedWeight":
        """Divide each row by a positive number. The codes stay, and only the scales are rounded again."""
        return replace(self, **self.grid.divide_rows(self.stored_params(), divisors)._asdict())

    def tensors(self) -> dict[str, Tensor]:
        """Return the fields that hold a tensor, by name."""
        return {name: field for name, field in vars(self).items() if isinstance(field, Tensor)}

    def row_tensors(self) -> dict[str, Tensor]:
        """Return the fields that have a row for each row of the weight, by name."""
        stored = {name: field for name, field in self.stored_params()._asdict().items() if field is not None}
        return {"codes": self.codes, **stored}

    def __getitem__(self, rows: slice | Tensor) -> "QuantizedWeight":
        taken: dict[str, Any] = {name: tensor[rows] for name, tensor in self.row_tensors().items()}
        return replace(self, **taken)

    def to(self, device: torch.device) -> "QuantizedWeight":
        moved: dict[str, Any] = {name: tensor.to(device) for name, tensor in self.tensors().items()}
        return replace(self, **moved)


Weight = Tensor | QuantizedWeight


def scheme_of(weight: Weight) -> Scheme | None:
    return weight.scheme if isinstance(weight, QuantizedWeight) else None


def dense(weight: Weight) -> Tensor:
    """Return any weight as a float32 tensor."""
    return weight.dequantize() if isinstance(weight, QuantizedWeight) else weight.float()


def stack(parts: Sequence[Weight]) -> Weight:
    """Join the rows of several weights. They are all floats, or share a scheme, input scale and order."""
    if len(parts) == 1:
        return parts[0]
    quantized = [part for part in parts if isinstance(part, QuantizedWeight)]
    if not quantized:
        return torch.cat([part for part in parts if isinstance(part, Tensor)])
    first = quantized[0]
    joined: dict[str, Any] = {
        name: torch.cat([getattr(part, name) for part in quantized]) for name in first.row_tensors()
    }
    return replace(first, **joined)


def row_chunks(shape: Sequence[int], elements: int = 1 << 20, multiple: int = 1) -> Iterator[slice]:
    """Cover a matrix's rows with slices of about `elements` weights, so that float32 copies stay small.

    Each slice starts at a multiple of `multiple`.
    """
    step = max(1, elements // (shape[1] * multiple)) * multiple
    return (slice(start, start + step) for start in range(0, shape[0], step))


def rounded(matrix: Tensor, scheme: Scheme, scale_dtype: torch.dtype) -> QuantizedWeight:
    """Round a matrix to the nearest values, with scales that just span each group."""
    grid = grid_of(scheme, scale_dtype).prepare(matrix)
    groups = grid.groups(matrix.float())
    return QuantizedWeight.nearest(grid, groups, grid.span(groups))


def rounding_of(scales: Tensor, dtype: torch.dtype) -> float:
    """Return the largest relative change that storing these scales in `dtype` would make.

    A scale under a thousandth of the largest matters little, so its change is measured against that instead.
    """
    sizes = scales.float().abs()
    changes = (sizes.to(dtype).float() - sizes).abs()
    return float((changes / sizes.clamp(min=sizes.max() / 1000 + 1e-30)).max())
