"""The kernel and the ops in plain torch.

They define what every other kernel must compute. They also serve where no other can, and in calibration.
"""

from collections.abc import Collection, Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from qtool.kernels.interface import Packed
from qtool.numerics import grids
from qtool.numerics.activations import round_activations
from qtool.numerics.packing import pack_bits, unpack_bits
from qtool.numerics.weight import QuantizedWeight, Weight, row_chunks
from qtool.spec import Scheme

NAME = "reference"
GRIDS = grids.GRIDS.keys()
REGIMES = (1,)

_DEQUANTIZED_AT_ONCE_ON_CPU = 1 << 20
_DEQUANTIZED_AT_ONCE_ON_GPU = 1 << 26


def supports(
    scheme: Scheme | None, columns: int, device: torch.device, dtypes: Collection[torch.dtype] = ()
) -> str | None:
    return None


def pack(weight: Weight) -> Packed:
    if isinstance(weight, Tensor):
        return Packed(weight, weight)
    return Packed(weight, pack_bits(weight.codes, weight.scheme.bits), weight.scales, weight.zeros)


def _float_rows(w: Packed, index: slice | Tensor, dtype: torch.dtype) -> Tensor:
    if w.scheme is None or w.scales is None:
        return w.data[index].to(dtype)
    part = QuantizedWeight(
        codes=unpack_bits(w.data[index], w.bits, w.columns),
        scales=w.scales[index],
        zeros=None if w.zeros is None else w.zeros[index],
        scheme=w.scheme,
    )
    return part.dequantize().to(dtype)


def matmul(x: Tensor, w: Packed, bias: Tensor | None, residual: Tensor | None) -> Tensor:
    if w.scheme is not None:
        x = round_activations(x, w.scheme.activations, w.input_scale)
    if w.data.dtype == x.dtype:
        y = F.linear(x, w.data)
    else:
        at_once = _DEQUANTIZED_AT_ONCE_ON_CPU if x.is_cpu else _DEQUANTIZED_AT_ONCE_ON_GPU
        chunks = row_chunks((w.rows, w.columns), at_once)
        y = torch.cat([F.linear(x, _float_rows(w, chunk, x.dtype)) for chunk in chunks], -1)
    if bias is not None:
        y += bias
    return y if residual is None else y.add_(residual)


def rows(ids: Tensor, w: Packed, dtype: torch.dtype) -> Tensor:
    return _float_rows(w, ids.flatten(), dtype)


def join(parts: Sequence[Tensor]) -> Tensor:
    return torch.cat(list(parts), -1)


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    wide = x.float()
    return (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps)).to(x.dtype).mul_(weight)


def swiglu(x: Tensor) -> Tensor:
    gate, up = x.chunk(2, -1)
    return F.silu(gate).mul_(up)


def geglu(x: Tensor) -> Tensor:
    gate, up = x.chunk(2, -1)
    return F.gelu(gate, approximate="tanh").mul_(up)


def add(x: Tensor, y: Tensor) -> Tensor:
    return x + y


def rescale(x: Tensor, gain: float, cap: float) -> Tensor:
    return torch.tanh(x * (gain / cap)) * cap if cap else x * gain


def reorder(x: Tensor, order: Tensor) -> Tensor:
    return x.index_select(1, order)


def new_cache(
    kv_heads: int, capacity: int, dim: int, dtype: torch.dtype, device: torch.device, fp8: bool = False
) -> Tensor:
    dtype = torch.float32 if device.type == "cpu" else dtype
    return torch.empty(2, kv_heads, capacity, dim, dtype=dtype, device=device)


def _rotate(x: Tensor, table: Tensor) -> Tensor:
    (a, b), (cos, sin) = x.chunk(2, -1), table.chunk(2, -1)
    return torch.cat([a * cos - b * sin, b * cos + a * sin], -1).to(x.dtype)


def rotated(
    qkv: Tensor,
    input_pos: Tensor,
    rope: Tensor,
    q_norm: Tensor | None,
    k_norm: Tensor | None,
    heads: int,
    kv_heads: int,
    eps: float,
) -> tuple[Tensor, Tensor, Tensor]:
    """q, k and v as [heads, S, dim], after the norms and the rotation."""
    q, k, v = qkv.unflatten(-1, (-1, rope.shape[1])).transpose(0, 1).split([heads, kv_heads, kv_heads])
    if q_norm is not None and k_norm is not None:
        q, k = rms_norm(q, q_norm, eps), rms_norm(k, k_norm, eps)
    return _rotate(q, rope[input_pos]), _rotate(k, rope[input_pos]), v


def attention(
    qkv: Tensor,
    input_pos: Tensor,
    rope: Tensor,
    cache: Tensor,
    q_norm: Tensor | None,
    k_norm: Tensor | None,
    heads: int,
    kv_heads: int,
    window: int,
    eps: float,
    kv_scales: Tensor | None = None,
    cap: float = 0.0,
    bias: Tensor | None = None,
) -> Tensor:
    if bias is not None:  # The sum is float32, and the cache must be too.
        settings = heads, kv_heads, window, eps, kv_scales, cap
        return attention(qkv + bias, input_pos, rope, cache, q_norm, k_norm, *settings).to(qkv.dtype)
    q, k, v = rotated(qkv, input_pos, rope, q_norm, k_norm, heads, kv_heads, eps)
    if kv_scales is not None:
        k = round_activations(k, "fp8-static", kv_scales[:1])
        v = round_activations(v, "fp8-static", kv_scales[1:])
    start = int(input_pos[0])
    end = start + len(input_pos)
    cache[0, :, start:end], cache[1, :, start:end] = k, v
    mask = None
    if cap or start > 0 or 0 < window < end:
        distance = input_pos[:, None] - torch.arange(end, device=qkv.device)
        mask = (distance >= 0) & (distance < (window or end))
    keys, values = cache[:, None, :, :end]
    if cap and mask is not None:
        scores = rescale(q.unflatten(0, (kv_heads, -1)) @ keys[0, :, None].mT, q.shape[-1] ** -0.5, cap)
        weights = scores.masked_fill(~mask, -torch.inf).softmax(-1, torch.float32).to(q.dtype)
        return (weights @ values[0, :, None]).flatten(0, 1).transpose(0, 1).flatten(1)
    y = F.scaled_dot_product_attention(q[None], keys, values, mask, is_causal=mask is None, enable_gqa=True)
    return y[0].transpose(0, 1).flatten(1)
