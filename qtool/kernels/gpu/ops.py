"""All that lies between a decoder's products on a GPU, in Triton. Nothing here waits for the device."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from qtool.kernels.gpu.launch import Launch, ceil_div

NAME = "triton-ops"
BLOCK = 1024
MOST_SPLITS = 32


class Heads(NamedTuple):
    """What the attention kernels are compiled for. None of it depends on a prompt or the cache's size."""

    heads: int
    kv_heads: int
    dim: int
    block: int  # dim, as a size that Triton takes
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
    bias: Tensor | None = None,
) -> Tensor:
    tokens = len(qkv)
    capacity, dim = cache.shape[2:]
    if qkv.shape != (len(input_pos), (heads + 2 * kv_heads) * dim) or len(rope) < capacity:
        raise ValueError(f"qkv has the shape {tuple(qkv.shape)}, which its positions or cache do not fit")
    if bias is not None and (bias.shape != qkv.shape[1:] or bias.dtype != torch.float32):
        raise ValueError(f"expected a float32 bias as wide as qkv, not {bias.dtype} {tuple(bias.shape)}")
    shape = Heads(heads, kv_heads, dim, block=max(16, _power_of_two(dim)), window=window, cap=cap)
    input_pos = input_pos.contiguous()
    q = qkv.new_empty(tokens, heads * dim)
    y = qkv.new_empty(tokens, heads * dim)

    # The keys' bias is kept out of the cache, unless a norm or FP8's rounding has to see the whole key.
    bias_apart = bias is not None and k_norm is None and kv_scales is None
    bias_terms = q.new_empty(q.shape, dtype=torch.float32) if bias_apart else None
    inputs = qkv.contiguous(), input_pos, rope, cache, q_norm, k_norm, kv_scales, bias
    Launch(
        "attention.rotate_and_store",
        grid=(tokens, heads + 2 * kv_heads),
        arguments=(*inputs, q, bias_terms, float(eps), capacity),
        constants={"A": shape},
        warps=1,
    )()

    # One token has too few queries to fill a GPU, so its positions are split (Dao et al., 2023).
    splits = 1
    parts = y
    sizes = None
    if tokens == 1:
        splits = min(_power_of_two(ceil_div(capacity, 128)), MOST_SPLITS)
        parts = qkv.new_empty(heads, splits, dim, dtype=torch.float32)
        sizes = qkv.new_empty(heads, splits, dtype=torch.float32)
    roomy = shape.block * qkv.itemsize <= 256
    # The bias terms and the rotary table take registers and shared memory too, so their tiles are halved.
    most_queries, most_keys = (32, 16) if bias_apart else (64, 32)
    queries = most_queries if tokens > 16 and roomy else 16
    keys = most_keys if roomy else 16
    Launch(
        "attention.attend",
        grid=(ceil_div(tokens * (heads // kv_heads), queries), kv_heads, splits),
        arguments=(q, bias_terms, input_pos, rope, cache, kv_scales, parts, sizes, tokens, capacity),
        constants={"A": shape, "QUERIES": queries, "KEYS": keys},
        stages=3,
        registers=255 if bias_apart else None,
    )()
    if tokens == 1:
        constants = {"A": shape, "MOST_SPLITS": MOST_SPLITS}
        Launch("attention.merge", (heads,), (parts, sizes, y, splits), constants)()
    return y
