"""The ops between a decoder's matrix products on a GPU, as launches of Triton kernels.

`Ops`, in kernels/interface.py, says what each computes. None of them waits for the device or does arithmetic
in torch, so a whole step can be captured as a CUDA graph, or recorded for an artifact.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from qtool.kernels.gpu.launch import MAX_REGISTERS, Launch
from qtool.kernels.interface import GatedActivation, uses_gelu
from qtool.kernels.sizes import ceil_div

NAME = "triton-ops"

_BLOCK = 1024  # One program of a pointwise kernel takes this many columns.
_NORM_COLUMNS_PER_WARP = 512
_NORM_MAX_WARPS = 16
_MIN_TILE = 16  # A tensor core takes no fewer rows or columns.
_KEYS_PER_SPLIT = 128
_MAX_SPLITS = 32
_NARROW_HEAD_BYTES = 256  # Wider heads fill the registers even with the smallest tile.


class AttentionShape(NamedTuple):
    """What the attention kernels are compiled for. None of it depends on a step or on the cache's size."""

    heads: int
    kv_heads: int
    head_dim: int
    padded_head_dim: int  # The sides of Triton's blocks are powers of two.
    window: int
    softcap: float


def _next_power_of_two(size: int) -> int:
    return 1 << (size - 1).bit_length()


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    tokens, width = x.shape
    y = x.new_empty(tokens, width)
    block = _next_power_of_two(width)
    Launch(
        "pointwise.rms_norm",
        grid=(tokens,),
        arguments=(x.contiguous(), weight, y, float(eps)),
        constants={"WIDTH": width, "BLOCK": block},
        warps=min(ceil_div(block, _NORM_COLUMNS_PER_WARP), _NORM_MAX_WARPS),
    ).run()
    return y


def gated_activation(x: Tensor, activation: GatedActivation) -> Tensor:
    width = x.shape[1] // 2
    y = x.new_empty(len(x), width)
    Launch(
        "pointwise.gated_activation",
        grid=(len(x), ceil_div(width, _BLOCK)),
        arguments=(x.contiguous(), y),
        constants={"WIDTH": width, "GELU": uses_gelu(activation), "BLOCK": _BLOCK},
    ).run()
    return y


def _elementwise(
    x: Tensor,
    *,
    order: Tensor | None = None,
    scale: float = 1.0,
    softcap: float = 0.0,
    addend: Tensor | None = None,
) -> Tensor:
    tokens, input_width = x.shape
    width = input_width if order is None else len(order)
    y = x.new_empty(tokens, width)
    Launch(
        "pointwise.elementwise",
        grid=(tokens, ceil_div(width, _BLOCK)),
        arguments=(x.contiguous(), order, addend, y),
        constants={
            "INPUT_WIDTH": input_width,
            "WIDTH": width,
            "SCALE": scale,
            "SOFTCAP": softcap,
            "BLOCK": _BLOCK,
        },
    ).run()
    return y


def add(x: Tensor, y: Tensor) -> Tensor:
    return _elementwise(x, addend=y.contiguous())


def rescale(x: Tensor, scale: float, softcap: float) -> Tensor:
    return _elementwise(x, scale=scale, softcap=softcap)


def reorder(x: Tensor, order: Tensor) -> Tensor:
    return _elementwise(x, order=order)


def _copy_rows(x: Tensor, y: Tensor, *, rows: Tensor | None = None, first_column: int = 0) -> None:
    width = x.shape[1]
    Launch(
        "pointwise.copy_rows",
        grid=(len(y), ceil_div(width, _BLOCK)),
        arguments=(x.contiguous(), rows, y),
        constants={"WIDTH": width, "OUTPUT_WIDTH": y.shape[1], "FIRST_COLUMN": first_column, "BLOCK": _BLOCK},
    ).run()


def take_rows(x: Tensor, rows: Tensor) -> Tensor:
    """Return x[rows], for int64 `rows` on the device, none of which is negative."""
    y = x.new_empty(len(rows), x.shape[1])
    _copy_rows(x, y, rows=rows)
    return y


def to_float32(x: Tensor) -> Tensor:
    y = x.new_empty(x.shape, dtype=torch.float32)
    _copy_rows(x, y)
    return y


def join(parts: Sequence[Tensor]) -> Tensor:
    y = parts[0].new_empty(len(parts[0]), sum(part.shape[1] for part in parts))
    first_column = 0
    for part in parts:
        _copy_rows(part, y, first_column=first_column)
        first_column += part.shape[1]
    return y


def new_cache(
    kv_heads: int, capacity: int, dim: int, dtype: torch.dtype, device: torch.device, fp8: bool = False
) -> Tensor:
    return torch.zeros(2, kv_heads, capacity, dim, dtype=torch.uint8 if fp8 else dtype, device=device)


def _attention_tile(longest: int, head_bytes: int, has_bias_terms: bool) -> tuple[int, int]:
    """Return how many queries and keys `attend` takes at once, if no sequence has over `longest` tokens."""
    if head_bytes > _NARROW_HEAD_BYTES:
        return _MIN_TILE, _MIN_TILE
    # The bias terms and the rotary table take registers and shared memory too, so their tiles are halved.
    block_queries = 32 if has_bias_terms else 64
    block_keys = 16 if has_bias_terms else 32
    if longest <= _MIN_TILE:
        block_queries = _MIN_TILE
    return block_queries, block_keys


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
    softcap: float = 0.0,
    bias: Tensor | None = None,
    *,
    sequence_starts: Tensor | None = None,
    slots: Tensor | None = None,
) -> Tensor:
    """With `sequence_starts` and `slots`, it runs several sequences at once, as attention.py describes."""
    tokens = len(qkv)
    sequence_count = 1 if slots is None else len(slots)
    capacity, head_dim = cache.shape[-2:]
    qkv_heads = heads + 2 * kv_heads
    # A kernel gets bare pointers, so it would read a tensor of the wrong shape out of bounds.
    if qkv.shape != (len(input_pos), qkv_heads * head_dim) or len(rope) < capacity:
        raise ValueError(f"qkv has the shape {tuple(qkv.shape)}, which its positions or cache do not fit")
    if slots is not None and (sequence_starts is None or len(sequence_starts) != sequence_count + 1):
        raise ValueError(f"{sequence_count} slots need {sequence_count + 1} sequence starts")
    if bias is not None and (bias.shape != qkv.shape[1:] or bias.dtype != torch.float32):
        raise ValueError(f"expected a float32 bias as wide as qkv, not {bias.dtype} {tuple(bias.shape)}")
    shape = AttentionShape(
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        padded_head_dim=max(_MIN_TILE, _next_power_of_two(head_dim)),
        window=window,
        softcap=softcap,
    )
    positions = input_pos.contiguous()

    q = qkv.new_empty(tokens, heads * head_dim)
    # The keys' bias is kept out of the cache, unless a norm or FP8's rounding has to see the whole key.
    has_bias_terms = bias is not None and k_norm is None and kv_scales is None
    bias_terms = q.new_empty(q.shape, dtype=torch.float32) if has_bias_terms else None
    Launch(
        "attention.rotate_and_store",
        grid=(tokens, qkv_heads),
        arguments=(
            qkv.contiguous(),
            positions,
            sequence_starts,
            slots,
            rope,
            cache,
            q_norm,
            k_norm,
            kv_scales,
            bias,
            q,
            bias_terms,
            float(eps),
            sequence_count,
            capacity,
        ),
        constants={"SHAPE": shape},
        warps=1,
    ).run()

    y = qkv.new_empty(tokens, heads * head_dim)
    longest = tokens - sequence_count + 1  # Every sequence has a token, so none can have more than this.
    is_decoding = longest == 1
    if is_decoding:
        # Decoding has too few queries to fill a GPU, so the keys are split (Flash-Decoding, Dao et al. 2023).
        split_count = min(_next_power_of_two(ceil_div(capacity, _KEYS_PER_SPLIT)), _MAX_SPLITS)
        output = qkv.new_empty(tokens * heads, split_count, head_dim, dtype=torch.float32)
        log_sums = qkv.new_empty(tokens * heads, split_count, dtype=torch.float32)
    else:
        split_count = 1
        output = y
        log_sums = None

    block_queries, block_keys = _attention_tile(longest, shape.padded_head_dim * qkv.itemsize, has_bias_terms)
    # No tile spans two sequences, so each boundary between them may cost one more.
    query_tiles = ceil_div(tokens * (heads // kv_heads), block_queries) + sequence_count - 1
    Launch(
        "attention.attend",
        grid=(query_tiles, kv_heads, split_count),
        arguments=(
            q,
            bias_terms,
            positions,
            sequence_starts,
            slots,
            rope,
            cache,
            kv_scales,
            output,
            log_sums,
            tokens,
            sequence_count,
            capacity,
        ),
        constants={"SHAPE": shape, "BLOCK_QUERIES": block_queries, "BLOCK_KEYS": block_keys},
        stages=3,
        max_registers=MAX_REGISTERS if has_bias_terms else None,
    ).run()

    if is_decoding:
        Launch(
            "attention.merge",
            grid=(tokens * heads,),
            arguments=(output, log_sums, y, split_count),
            constants={"SHAPE": shape, "MAX_SPLITS": _MAX_SPLITS},
        ).run()
    return y
