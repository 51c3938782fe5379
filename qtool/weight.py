"""QuantizedWeight, the one thing that methods, formats and kernels share, and its rounding grids."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from qtool.spec import Scheme


@dataclass(frozen=True)
class QuantizedWeight:
    """A matrix [N, K] on an integer grid, in G groups a row. `dequantize` defines its meaning."""

    codes: Tensor  # uint8 [N, K], from 0 to 2^bits - 1
    scales: Tensor  # [N, G], in their stored dtype
    zeros: Tensor | None  # uint8 [N, G]; None when symmetric, where every zero is 2^(bits - 1)
    scheme: Scheme

    @property
    def shape(self) -> torch.Size:
        return self.codes.shape

    def dequantize(self) -> Tensor:
        """(codes - zeros) * scales, in float32."""
        groups = self.codes.reshape(*self.scales.shape, -1).float()
        zeros = middle(self.scheme) if self.zeros is None else self.zeros.unsqueeze(-1)
        return groups.sub_(zeros).mul_(self.scales.unsqueeze(-1)).reshape(self.shape)

    def __getitem__(self, rows: slice | Tensor) -> "QuantizedWeight":
        zeros = None if self.zeros is None else self.zeros[rows]
        return QuantizedWeight(self.codes[rows], self.scales[rows], zeros, self.scheme)

    def to(self, device: torch.device) -> "QuantizedWeight":
        zeros = None if self.zeros is None else self.zeros.to(device)
        return QuantizedWeight(self.codes.to(device), self.scales.to(device), zeros, self.scheme)


Weight = Tensor | QuantizedWeight


def scheme_of(weight: Weight) -> Scheme | None:
    return weight.scheme if isinstance(weight, QuantizedWeight) else None


def dense(weight: Weight) -> Tensor:
    """Any weight as a float32 matrix."""
    return weight.dequantize() if isinstance(weight, QuantizedWeight) else weight.float()


def stack(parts: Sequence[Weight]) -> Weight:
    """The rows of several weights of one scheme, as one weight."""
    if len(parts) == 1:
        return parts[0]
    quantized = [part for part in parts if isinstance(part, QuantizedWeight)]
    if not quantized:
        return torch.cat([part for part in parts if isinstance(part, Tensor)])
    zeros = [part.zeros for part in quantized if part.zeros is not None]
    return QuantizedWeight(
        torch.cat([part.codes for part in quantized]),
        torch.cat([part.scales for part in quantized]),
        torch.cat(zeros) if zeros else None,
        quantized[0].scheme,
    )


def row_chunks(shape: Sequence[int], elements: int = 1 << 20) -> Iterator[slice]:
    """Slices that cover a matrix's rows, so that float32 work on it stays small and in cache."""
    step = max(1, elements // shape[1])
    return (slice(start, start + step) for start in range(0, shape[0], step))


def middle(scheme: Scheme) -> int:
    return 1 << (scheme.bits - 1)


def fit_grid(
    groups: Tensor, scheme: Scheme, dtype: torch.dtype, shrink: float = 1.0
) -> tuple[Tensor, Tensor]:
    """Float32 scales and zeros [..., 1] for the grid that spans each group [..., size], times `shrink`.

    Scales are positive and already rounded to `dtype`, so codes are chosen on the grid that is stored.
    """
    top = (1 << scheme.bits) - 1
    low = groups.amin(-1, keepdim=True).clamp(max=0)
    high = groups.amax(-1, keepdim=True).clamp(min=0)
    span = 2 * torch.maximum(high, -low) if scheme.symmetric else high - low
    least = 2.0**-24 if dtype == torch.float16 else 2.0**-100
    scales = (span * (shrink / top)).clamp(min=least).to(dtype).float()
    if scheme.symmetric:
        return scales, torch.full_like(scales, middle(scheme))
    return scales, (-low * shrink / scales).round().clamp(0, top)


def nearest(values: Tensor, scales: Tensor, zeros: Tensor, scheme: Scheme) -> Tensor:
    """The nearest codes on a grid, as floats."""
    return (values / scales).round_().add_(zeros).clamp_(0, (1 << scheme.bits) - 1)


def from_grid(
    codes: Tensor, scales: Tensor, zeros: Tensor, scheme: Scheme, dtype: torch.dtype
) -> QuantizedWeight:
    """The weight for float `codes` on a grid [N, G, 1] from `fit_grid`."""
    stored = None if scheme.symmetric else zeros.squeeze(-1).to(torch.uint8)
    return QuantizedWeight(codes.flatten(1).to(torch.uint8), scales.squeeze(-1).to(dtype), stored, scheme)


def pack_bits(codes: Tensor, bits: int) -> Tensor:
    """uint8 [N, K] -> int32 [N, ceil(K * bits / 32)], lowest bits first."""
    codes = torch.nn.functional.pad(codes, (0, -codes.shape[1] % (32 // bits)))
    step = 8 // bits
    packed = codes[:, ::step].clone(memory_format=torch.contiguous_format)
    for i in range(1, step):
        packed |= codes[:, i::step] << (i * bits)
    return packed.view(torch.int32)


def unpack_bits(packed: Tensor, bits: int, width: int) -> Tensor:
    """The inverse of `pack_bits`."""
    data = packed.contiguous().flatten().view(torch.uint8).view(len(packed), -1)
    if bits < 8:
        data = torch.stack([(data >> shift) & ((1 << bits) - 1) for shift in range(0, 8, bits)], -1)
    return data.flatten(1)[:, :width]
