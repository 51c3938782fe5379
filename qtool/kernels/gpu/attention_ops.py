"""Attention on a GPU, as launches of the Triton kernels in attention.py."""

from typing import NamedTuple

import torch
from torch import Tensor

from qtool.kernels.gpu.launch import (
    MAX_REGISTERS,
    MIN_TILE,
    Launch,
    count_sequences,
    count_tiles,
    next_power_of_two,
)
from qtool.kernels.interface import PLAIN_ATTENTION, AttentionExtras
from qtool.kernels.sizes import ceil_div

_KEYS_PER_SPLIT = 128
_MAX_SPLITS = 32
_NARROW_HEAD_BYTES = 256  # Wider heads fill the registers even with the smallest tile.
_WIDE_HEAD_BYTES = 512  # Wider heads need twice the warps, and leave no shared memory for a pipeline.


class AttentionShape(NamedTuple):
    """What the attention kernels are compiled for. None of it depends on a step or on the cache's size."""

    heads: int
    kv_heads: int
    head_dim: int
    padded_head_dim: int  # The sides of Triton's blocks are powers of two.
    window: int
    softcap: float
    qkv_width: int
    value_norm: bool
    growth_rate: float
    growth_length: int  # This is 0 if the queries do not grow with their position.


def new_cache(
    kv_heads: int, capacity: int, dim: int, dtype: torch.dtype, device: torch.device, fp8: bool = False
) -> Tensor:
    return torch.zeros(2, kv_heads, capacity, dim, dtype=torch.uint8 if fp8 else dtype, device=device)


def _attention_tile(longest: int, head_bytes: int, has_bias_terms: bool) -> tuple[int, int]:
    """Return how many queries and keys `attend` takes at once, if no sequence has over `longest` tokens."""
    if head_bytes > _NARROW_HEAD_BYTES:
        return MIN_TILE, MIN_TILE
    # The bias terms and the rotary table take registers and shared memory too, so their tiles are halved.
    block_queries = 32 if has_bias_terms else 64
    block_keys = 16 if has_bias_terms else 32
    if longest <= MIN_TILE:
        block_queries = MIN_TILE
    return block_queries, block_keys


def _measure_wide_norms(
    qkv: Tensor, bias: Tensor | None, eps: float, *, shape: AttentionShape, parts: int
) -> Tensor:
    """Return 1 / RMS of each token's queries and of its keys, as [tokens, 2]."""
    inverse_rms = qkv.new_empty(len(qkv), 2, dtype=torch.float32)
    Launch(
        "attention.measure_wide_norms",
        grid=(len(qkv), parts),
        arguments=(qkv, bias, inverse_rms, float(eps)),
        constants={"SHAPE": shape, "BLOCK": next_power_of_two(shape.heads * shape.head_dim)},
        warps=8,
    ).run()
    return inverse_rms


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
    extras: AttentionExtras = PLAIN_ATTENTION,
    sequence_starts: Tensor | None = None,
    slots: Tensor | None = None,
) -> Tensor:
    """With `sequence_starts` and `slots`, it runs several sequences at once, as attention.py describes."""
    tokens = len(qkv)
    sequence_count = count_sequences(sequence_starts, slots)
    capacity, head_dim = cache.shape[-2:]
    max_length = len(rope) if window else capacity  # Only a window's cache can be a ring.
    qkv_heads = heads if extras.borrows else heads + 2 * kv_heads
    gates_start = qkv_heads * head_dim
    qkv_width = gates_start + (heads * head_dim if extras.gated else 0)
    # A kernel gets bare pointers, so it would read a tensor of the wrong shape out of bounds.
    if qkv.shape != (len(input_pos), qkv_width) or len(rope) < capacity:
        raise ValueError(f"qkv has the shape {tuple(qkv.shape)}, which its positions or cache do not fit")
    if bias is not None and (bias.shape != qkv.shape[1:] or bias.dtype != torch.float32):
        raise ValueError(f"expected a float32 bias as wide as qkv, not {bias.dtype} {tuple(bias.shape)}")
    # The keys' bias is kept out of the cache, unless a norm or FP8's rounding has to see the whole key.
    has_bias_terms = bias is not None and q_norm is None and kv_scales is None
    if has_bias_terms and extras.borrows:
        raise ValueError("a cache whose keys lack their biases cannot be borrowed")
    growth_rate, growth_length = extras.query_growth or (0.0, 0)
    shape = AttentionShape(
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        padded_head_dim=max(MIN_TILE, next_power_of_two(head_dim)),
        window=window,
        softcap=softcap,
        qkv_width=qkv_width,
        value_norm=extras.value_norm,
        growth_rate=growth_rate,
        growth_length=growth_length,
    )
    qkv = qkv.contiguous()
    positions = input_pos.contiguous()

    wide_inverse_rms = None
    if extras.wide_norms:
        wide_inverse_rms = _measure_wide_norms(qkv, bias, eps, shape=shape, parts=1 if extras.borrows else 2)

    q = qkv.new_empty(tokens, heads * head_dim)
    bias_terms = q.new_empty(q.shape, dtype=torch.float32) if has_bias_terms else None
    Launch(
        "attention.rotate_and_store",
        grid=(tokens, qkv_heads),
        arguments=(
            qkv,
            positions,
            sequence_starts,
            slots,
            rope,
            cache,
            q_norm,
            q_norm if extras.borrows else k_norm,  # Without keys it is never read, but must be a pointer.
            wide_inverse_rms,
            kv_scales,
            bias,
            q,
            bias_terms,
            float(eps),
            sequence_count,
            capacity,
            max_length,
        ),
        constants={"SHAPE": shape},
        warps=1,
    ).run()

    y = qkv.new_empty(tokens, heads * head_dim)
    longest = tokens - sequence_count + 1  # Every sequence has a token, so none can have more than this.
    is_decoding = longest == 1
    if is_decoding:
        # Decoding has too few queries to fill a GPU, so the keys are split (Flash-Decoding, Dao et al. 2023).
        split_count = min(next_power_of_two(ceil_div(capacity, _KEYS_PER_SPLIT)), _MAX_SPLITS)
        output = qkv.new_empty(tokens * heads, split_count, head_dim, dtype=torch.float32)
        log_sums = qkv.new_empty(tokens * heads, split_count, dtype=torch.float32)
    else:
        split_count = 1
        output = y
        log_sums = None

    head_bytes = shape.padded_head_dim * qkv.itemsize
    is_wide = head_bytes > _WIDE_HEAD_BYTES
    block_queries, block_keys = _attention_tile(longest, head_bytes, has_bias_terms)
    query_tiles = count_tiles(tokens * (heads // kv_heads), block_queries, sequence_count)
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
            extras.sinks,
            qkv[:, gates_start:] if extras.gated else None,
            bias[gates_start:] if extras.gated and bias is not None else None,
            output,
            log_sums,
            tokens,
            sequence_count,
            capacity,
            max_length,
        ),
        constants={"SHAPE": shape, "BLOCK_QUERIES": block_queries, "BLOCK_KEYS": block_keys},
        warps=8 if is_wide else 4,
        stages=1 if is_wide else 3,
        max_registers=MAX_REGISTERS if has_bias_terms or is_wide or window else None,
    ).run()

    if is_decoding:
        Launch(
            "attention.merge",
            grid=(tokens * heads,),
            arguments=(output, log_sums, y, split_count),
            constants={"SHAPE": shape, "MAX_SPLITS": _MAX_SPLITS},
        ).run()
    return y
