"""QuantizedWeight, the one thing that methods, formats and kernels share, and its rounding grids."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from qtool.spec.scheme import Activations, Scheme

FP8 = torch.float8_e4m3fn
FP8_MAX = 448
_LEAST_SCALE = 1e-30  # of a token that is all zeros
_PACKED = 1 << 24  # the codes that are packed or unpacked at a time


@dataclass(frozen=True)
class QuantizedWeight:
    """A matrix [N, K] on a grid, in G groups a row. `dequantize` defines its meaning."""

    codes: Tensor  # uint8 [N, K], from 0 to 2^bits - 1; for FP8, the E4M3 bit patterns
    scales: Tensor  # [N, G], in their stored dtype
    zeros: Tensor | None  # uint8 [N, G]; None when symmetric, where every zero is 2^(bits - 1)
    scheme: Scheme
    input_scale: Tensor | None = None  # float32 [1], when the scheme is static
    order: Tensor | None = None  # int32 [K], when it is ordered: the input that each column of codes reads

    @property
    def shape(self) -> torch.Size:
        return self.codes.shape

    def dequantize(self) -> Tensor:
        """(codes - zeros) * scales, in float32."""
        groups = self.codes.reshape(*self.scales.shape, -1)
        groups = (groups.view(FP8) if self.scheme.type == "fp" else groups).float()
        zeros = middle(self.scheme) if self.zeros is None else self.zeros.unsqueeze(-1)
        return self.by_input(groups.sub_(zeros).mul_(self.scales.unsqueeze(-1)).reshape(self.shape))

    def by_input(self, columns: Tensor) -> Tensor:
        """From the order of the codes' columns to that of the inputs."""
        return columns if self.order is None else columns[..., self.order.argsort()]

    def __getitem__(self, rows: slice | Tensor) -> "QuantizedWeight":
        zeros = None if self.zeros is None else self.zeros[rows]
        return replace(self, codes=self.codes[rows], scales=self.scales[rows], zeros=zeros)

    def to(self, device: torch.device) -> "QuantizedWeight":
        held: dict[str, Any] = {name: t.to(device) for name, t in vars(self).items() if isinstance(t, Tensor)}
        return replace(self, **held)


Weight = Tensor | QuantizedWeight


def scheme_of(weight: Weight) -> Scheme | None:
    return weight.scheme if isinstance(weight, QuantizedWeight) else None


def dense(weight: Weight) -> Tensor:
    """Any weight as a float32 matrix."""
    return weight.dequantize() if isinstance(weight, QuantizedWeight) else weight.float()


def stack(parts: Sequence[Weight]) -> Weight:
    """The rows of several weights of one scheme, input scale and order, as one weight."""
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
        quantized[0].input_scale,
        quantized[0].order,
    )


def row_chunks(shape: Sequence[int], elements: int = 1 << 20) -> Iterator[slice]:
    """Slices that cover a matrix's rows, so that float32 work on it stays small and in cache."""
    step = max(1, elements // shape[1])
    return (slice(start, start + step) for start in range(0, shape[0], step))


def middle(scheme: Scheme) -> int:
    return 0 if scheme.type == "fp" else 1 << (scheme.bits - 1)


def fit_grid(
    groups: Tensor, scheme: Scheme, dtype: torch.dtype, shrink: float = 1.0
) -> tuple[Tensor, Tensor]:
    """Float32 scales and zeros [..., 1] for the grid that spans each group [..., size], times `shrink`.

    Scales are positive and already rounded to `dtype`, so codes are chosen on the grid that is stored.
    """
    top = 2 * FP8_MAX if scheme.type == "fp" else (1 << scheme.bits) - 1
    low = groups.amin(-1, keepdim=True).clamp(max=0)
    high = groups.amax(-1, keepdim=True).clamp(min=0)
    span = 2 * torch.maximum(high, -low) if scheme.symmetric else high - low
    least = 2.0**-24 if dtype == torch.float16 else 2.0**-100
    scales = (span * (shrink / top)).clamp(min=least).to(dtype).float()
    if scheme.symmetric:
        return scales, torch.full_like(scales, middle(scheme))
    return scales, (-low * shrink / scales).round().clamp(0, top)


def nearest(values: Tensor, scales: Tensor, zeros: Tensor, scheme: Scheme) -> Tensor:
    """The nearest codes on a grid, as floats. For FP8 they are the E4M3 values, and the zeros are 0."""
    if scheme.type == "fp":
        return to_fp8(values / scales)
    return (values / scales).round_().add_(zeros).clamp_(0, (1 << scheme.bits) - 1)


def from_grid(
    codes: Tensor, scales: Tensor, zeros: Tensor, scheme: Scheme, dtype: torch.dtype
) -> QuantizedWeight:
    """The weight for float `codes` on a grid [N, G, 1] from `fit_grid`."""
    stored = None if scheme.symmetric else zeros.squeeze(-1).to(torch.uint8)
    codes = codes.to(FP8).view(torch.uint8) if scheme.type == "fp" else codes.to(torch.uint8)
    return QuantizedWeight(codes.flatten(1), scales.squeeze(-1).to(dtype), stored, scheme)


def rounded(
    matrix: Tensor, scheme: Scheme, dtype: torch.dtype, ends: Tensor | None = None
) -> QuantizedWeight:
    """On the grid that spans each group, or else `ends`."""
    groups = matrix.float().unflatten(1, (-1, scheme.group(matrix.shape[1])))
    scales, zeros = fit_grid(groups if ends is None else ends.expand(*groups.shape[:2], 2), scheme, dtype)
    return from_grid(nearest(groups, scales, zeros, scheme), scales, zeros, scheme, dtype)


def rounding_of(scales: Tensor, dtype: torch.dtype) -> float:
    """The largest relative change that storing them in `dtype` makes. The very smallest count less."""
    sizes = scales.float().abs()
    return float(
        ((sizes.to(dtype).float() - sizes).abs() / sizes.clamp(min=sizes.max() / 1000 + 1e-30)).max()
    )


def to_fp8(values: Tensor) -> Tensor:
    """The nearest E4M3 values, saturating, as floats."""
    return values.clamp(-FP8_MAX, FP8_MAX).to(FP8).float()


def round_activations(
    x: Tensor, activations: Activations | None, input_scale: Tensor | None = None
) -> Tensor:
    """x [..., K] as a product sees it after a server has rounded it. Dynamic scales are per token."""
    if activations is None:
        return x
    wide = x.float()
    if activations == "fp8-static":
        assert input_scale is not None
        return (to_fp8(wide / input_scale) * input_scale).to(x.dtype)
    low, high = wide.amin(-1, keepdim=True).clamp(max=0), wide.amax(-1, keepdim=True).clamp(min=0)
    if activations == "int8-asym":
        scale = ((high - low) / 255).clamp(min=_LEAST_SCALE)
        zero = (-low / scale).round()
        return (wide / scale).round().clamp(-zero, 255 - zero).mul(scale).to(x.dtype)
    top, to_grid = (FP8_MAX, to_fp8) if activations == "fp8" else (127, torch.round)
    scale = (torch.maximum(high, -low) / top).clamp(min=_LEAST_SCALE)
    return (to_grid(wide / scale) * scale).to(x.dtype)


def pack_bits(codes: Tensor, bits: int) -> Tensor:
    """uint8 [N, K] -> int32 [N, ceil(K * bits / 32)], as one dense stream a row, lowest bits first."""
    words = -(-codes.shape[1] * bits // 32)
    if codes.numel() > _PACKED and len(codes) > 1:
        whole = codes.new_empty(len(codes), words, dtype=torch.int32)
        for rows in row_chunks(codes.shape, _PACKED):
            whole[rows] = pack_bits(codes[rows], bits)
        return whole
    run = math.lcm(bits, 8) // bits  # the codes that fill whole bytes
    runs = F.pad(codes, (0, -codes.shape[1] % (4 * run))).unflatten(1, (-1, run))
    packed = codes.new_zeros(*runs.shape[:2], run * bits // 8)
    for i in range(run):
        byte, shift = divmod(i * bits, 8)
        packed[..., byte] |= runs[..., i] << shift
        if shift + bits > 8:
            packed[..., byte + 1] |= runs[..., i] >> (8 - shift)
    return packed.flatten(1).view(torch.int32)[:, :words].contiguous()


def unpack_bits(packed: Tensor, bits: int, width: int) -> Tensor:
    """The inverse of `pack_bits`."""
    data = packed.contiguous().flatten().view(torch.uint8).view(len(packed), -1)
    if bits == 8:
        return data[:, :width]
    if len(data) * width > _PACKED and len(data) > 1:
        whole = data.new_empty(len(data), width)
        for rows in row_chunks(whole.shape, _PACKED):
            whole[rows] = unpack_bits(packed[rows], bits, width)
        return whole
    size = math.lcm(bits, 8) // 8
    if data.shape[1] % size:
        data = F.pad(data, (0, -data.shape[1] % size))
    runs, codes = data.unflatten(1, (-1, size)), []
    for start in range(0, 8 * size, bits):
        byte, shift = divmod(start, 8)
        code = runs[..., byte] >> shift
        if shift + bits > 8:
            code |= runs[..., byte + 1] << (8 - shift)
        codes.append(code & ((1 << bits) - 1))
    return torch.stack(codes, -1).flatten(1)[:, :width]
