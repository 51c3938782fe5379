"""All that lies between a decoder's products on a GPU, in Triton. Nothing here waits for the device."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from qtool.kernels.gpu.launch import Launch, ceil_div

NAME = "triton-ops"
BLOCK = 1024


class Heads(NamedTuple):
    heads: int
    kv_heads: int
    dim: int
    block: int  # dim, as a size that Triton takes
    capacity: int
    window: int
    cap: float = 0.0


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    y, block = x.new_empty(x.shape), _power_of_two(x.shape[1])
    arguments, warps = (x.contiguous(), weight, y, float(eps)), min(max(block // 512, 1), 16)
    Launch("pointwise.rms_norm", (len(x),), arguments, {"K": x.shape[1], "BLOCK": block}, warps)()
    return y


def swiglu(x: Tensor, gelu: bool = False) -> Tensor:
    y = x.new_empty(len(x), width := x.shape[1] // 2)
    grid = len(x), ceil_div(width, BLOCK)
    Launch("pointwise.swiglu", grid, (x.contiguous(), y), {"K": width, "GELU": gelu, "BLOCK": BLOCK})()
    return y


def geglu(x: Tensor) -> Tensor:
    return swiglu(x, gelu=True)


def _adjust(
    x: Tensor, order: Tensor | None, added: Tensor | None, gain: float = 1.0, cap: float = 0.0
) -> Tensor:
    y = x.new_empty(len(x), x.shape[1] if order is None else len(order))
    constants = {"K": y.shape[1], "WIDTH": x.shape[1], "GAIN": gain, "CAP": cap, "BLOCK": BLOCK}
    Launch(
        "pointwise.adjust",
        (len(x), ceil_div(y.shape[1], BLOCK)),
        (x.contiguous(), order, added, y),
        constants,
    )()
    return y


def add(x: Tensor, y: Tensor) -> Tensor:
    return _adjust(x, None, y.contiguous())


def rescale(x: Tensor, gain: float, cap: float) -> Tensor:
    return _adjust(x, None, None, gain, cap)


def reorder(x: Tensor, order: Tensor) -> Tensor:
    return _adjust(x, order, None)


def copy_rows(x: Tensor, y: Tensor, start: int = 0, index: Tensor | None = None) -> Tensor:
    """y[:, start : start + x's width] = x[index], in y's dtype."""
    constants = {"K": x.shape[1], "START": start, "STRIDE": y.shape[1], "BLOCK": BLOCK}
    Launch("pointwise.copy_rows", (len(y), ceil_div(x.shape[1], BLOCK)), (x, index, y), constants)()
    return y


def join(parts: Sequence[Tensor]) -> Tensor:
    y, start = parts[0].new_empty(len(parts[0]), sum(part.shape[1] for part in parts)), 0
    for part in parts:
        copy_rows(part, y, start)
        start += part.shape[1]
    return y


def new_cache(
    kv_heads: int, capacity: int, dim: int, dtype: torch.dtype, device: torch.device, fp8: bool = False
) -> Tensor:
    return torch.zeros(2, kv_heads, capacity, dim, dtype=torch.uint8 if fp8 else dtype, device=device)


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
) -> Tensor:
    tokens, (capacity, dim) = len(qkv), cache.shape[2:]
    if qkv.shape != (len(input_pos), (heads + 2 * kv_heads) * dim) or len(rope) < capacity:
        raise ValueError(f"qkv has the shape {tuple(qkv.shape)}, which its positions or cache do not fit")
    shape = Heads(heads, kv_heads, dim, max(16, _power_of_two(dim)), capacity, window, cap)
    q, y, input_pos = (
        qkv.new_empty(tokens, heads * dim),
        qkv.new_empty(tokens, heads * dim),
        input_pos.contiguous(),
    )
    arguments = qkv.contiguous(), input_pos, rope, cache, q_norm, k_norm, kv_scales, q, float(eps)
    Launch("attention.rotate_and_store", (tokens, heads + 2 * kv_heads), arguments, {"A": shape}, warps=1)()

    # One token has too few queries to fill a GPU, so its positions are split (Dao et al., 2023).
    splits = min(_power_of_two(ceil_div(capacity, 128)), 32) if tokens == 1 else 1
    roomy = shape.block * qkv.itemsize <= 256
    queries, keys = (64 if tokens > 16 and roomy else 16), (32 if roomy else 16)
    parts, sizes = y, None
    if splits > 1:
        parts, sizes = (qkv.new_empty(heads, splits, width, dtype=torch.float32) for width in (dim, 1))
    grid = ceil_div(tokens * (heads // kv_heads), queries), kv_heads, splits
    constants = {"A": shape, "QUERIES": queries, "KEYS": keys}
    Launch(
        "attention.attend", grid, (q, input_pos, cache, kv_scales, parts, sizes, tokens), constants, stages=3
    )()
    if splits > 1:
        Launch("attention.merge", (heads,), (parts, sizes, y), {"A": shape, "SPLITS": splits})()
    return y
