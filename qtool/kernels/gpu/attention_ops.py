"""Attention on a GPU, as launches of the Triton kernels in attention.py."""

from typing import NamedTuple

import torch
from torch import Tensor

from qtool.kernels.gpu import optimizations
from qtool.kernels.gpu.launch import (
    MAX_REGISTERS,
    MIN_TILE,
    Launch,
    count_sequences,
    count_tiles,
    multiprocessors_to_fill,
    next_power_of_two,
    usable_arrivals,
)
from qtool.kernels.interface import PLAIN_ATTENTION, AttentionExtras
from qtool.kernels.sizes import ceil_div

_LEAST_KEYS_PER_SPLIT = 64  # Every block of keys divides this.
_PROGRAMS_PER_MULTIPROCESSOR = 4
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
    bias_terms: bool  # Whether the cache holds the keys without their bias.
    gated: bool
    value_norm: bool
    growth_rate: float
    growth_length: int  # This is 0 if the queries do not grow with their position.


def new_cache(
    kv_heads: int, capacity: int, dim: int, dtype: torch.dtype, device: torch.device, fp8: bool = False
) -> Tensor:
    return torch.zeros(2, kv_heads, capacity, dim, dtype=torch.uint8 if fp8 else dtype, device=device)


def _attention_tile(head_bytes: int, *, is_short: bool, has_bias_terms: bool) -> tuple[int, int]:
    """Return how many queries and keys `attend` takes at once."""
    if head_bytes > _NARROW_HEAD_BYTES:
        return MIN_TILE, MIN_TILE
    # The bias terms and the rotary table take registers and shared memory too, so their tiles are halved.
    block_queries = 32 if has_bias_terms else 64
    block_keys = 16 if has_bias_terms else 32
    if is_short:
        block_queries = MIN_TILE
    return block_queries, block_keys


def _count_splits(tile_count: int, *, most_keys: int, sequence_count: int, device: torch.device) -> int:
    """A short step has too few queries to fill a GPU, so its keys are split (Dao et al., Flash-Decoding)."""
    programs = _PROGRAMS_PER_MULTIPROCESSOR * multiprocessors_to_fill(device)
    if sequence_count > 1:  # One of them may have most of the keys.
        programs *= 2
    # With two at least, a short cache shares its compiled kernel with a long one.
    useful = max(2, ceil_div(most_keys, _LEAST_KEYS_PER_SPLIT))
    return max(1, min(ceil_div(programs, tile_count), useful, _MAX_SPLITS))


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
    arrivals: Tensor | None = None,
) -> Tensor:
    """With `sequence_starts` and `slots`, it runs several sequences at once, as attention.py describes.

    With the counters of `new_arrivals`, a short step needs no launch to merge its splits.
    """
    tokens = len(qkv)
    sequence_count = count_sequences(sequence_starts, slots)
    capacity, head_dim = cache.shape[-2:]
    max_length = len(rope) if window else capacity  # Only a window's cache can be a ring.
    qkv_heads = heads if extras.borrows else heads + 2 * kv_heads
    qkv_width = (qkv_heads + (heads if extras.gated else 0)) * head_dim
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
        bias_terms=has_bias_terms,
        gated=extras.gated,
        value_norm=extras.value_norm,
        growth_rate=growth_rate,
        growth_length=growth_length,
    )
    qkv = qkv.contiguous()
    positions = input_pos.contiguous()

    wide_inverse_rms = None
    if extras.wide_norms:
        wide_inverse_rms = _measure_wide_norms(qkv, bias, eps, shape=shape, parts=1 if extras.borrows else 2)

    inputs = (
        *(qkv, bias, q_norm, k_norm, wide_inverse_rms, rope, float(eps)),
        *(positions, sequence_starts, slots, cache, kv_scales),
    )
    sizes = (sequence_count, capacity, max_length)
    # Every sequence has a token, so none can have more than this.
    is_short = tokens - sequence_count + 1 <= MIN_TILE
    rotates_apart = not (is_short and optimizations.enabled("fused-rope"))
    q = bias_terms = None
    if rotates_apart:
        q = qkv.new_empty(tokens, heads * head_dim)
        bias_terms = q.new_empty(q.shape, dtype=torch.float32) if has_bias_terms else None
        Launch(
            "attention.rotate_and_store",
            grid=(tokens, heads if extras.borrows else heads + kv_heads),
            arguments=(*inputs, q, bias_terms, *sizes),
            constants={"SHAPE": shape},
            warps=1,
        ).run()

    head_bytes = shape.padded_head_dim * qkv.itemsize
    is_wide = head_bytes > _WIDE_HEAD_BYTES
    block_queries, block_keys = _attention_tile(head_bytes, is_short=is_short, has_bias_terms=has_bias_terms)
    query_tiles = count_tiles(tokens * (heads // kv_heads), block_queries, sequence_count)
    tile_count = query_tiles * kv_heads
    split_count = 1
    if is_short:
        most_keys = min(capacity, window or capacity)
        split_count = _count_splits(
            tile_count, most_keys=most_keys, sequence_count=sequence_count, device=cache.device
        )
    y = qkv.new_empty(tokens, heads * head_dim)
    partials = log_sums = None
    if split_count > 1:
        partials = qkv.new_empty(tokens * heads, split_count, head_dim, dtype=torch.float32)
        log_sums = qkv.new_empty(tokens * heads, split_count, dtype=torch.float32)
    arrivals = usable_arrivals(arrivals, tile_count) if split_count > 1 else None
    Launch(
        "attention.attend",
        grid=(query_tiles, kv_heads, split_count),
        arguments=(*inputs, q, bias_terms, extras.sinks, y, partials, log_sums, arrivals, tokens, *sizes),
        constants={
            "SHAPE": shape,
            "BLOCK_QUERIES": block_queries,
            "BLOCK_KEYS": block_keys,
            "NEW_KEYS": 0 if rotates_apart or extras.borrows else MIN_TILE,
            "LEAST_KEYS": _LEAST_KEYS_PER_SPLIT,
        },
        warps=8 if is_wide else 4,
        stages=1 if is_wide else 3,
        max_registers=MAX_REGISTERS if has_bias_terms or is_wide or window or is_short else None,
    ).run()

    if partials is not None and arrivals is None:
        Launch(
            "attention.merge",
            grid=(tokens * heads,),
            arguments=(partials, log_sums, y, split_count),
            constants={"SHAPE": shape, "MAX_SPLITS": _MAX_SPLITS},
        ).run()
    return y
