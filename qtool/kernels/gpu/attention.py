# mypy: allow-untyped-defs
"""Triton kernels for causal attention, after FlashAttention (Dao et al., 2022).

sequences.py says how a step's sequences lie, and what padding is. Sequence s owns slot slots[s] of a cache
[slot, 2 (keys, values), kv_heads, capacity, head_dim]. One launch serves them all. If `slots` is None, there
is one sequence, and `cache` is its slot. With a window, position p lies in row p % capacity, so the cache may
be a ring.

Starts, slots and positions are read on the device, so one CUDA graph serves every step of the same size. The
capacity is an argument, so one compiled kernel serves every cache. Padding leaves no trace, and a position
from `max_length` on counts as padding too.

Qwen2's keys have biases in the hundreds, beside which 16 bits keep little of the key itself. So the cache
can hold each key k without its bias b. With R(j) the rotation of position j, and q already rotated, a score
is

    q . R(j) (k + b) = q . R(j) k + u . rope[j]
    u = (q1 b1 + q2 b2, q2 b1 - q1 b2)

where 1 and 2 mark a head's two halves, and rope[j] is that position's cosines and then its sines. u is a row
of `bias_terms`.

`SHAPE` is the `AttentionShape` of attention_ops.py, which launches these kernels.
"""

import triton
import triton.language as tl

from qtool.kernels.gpu.numbers import E4M3_NAN, E4M3_OVER_FP16, from_e4m3, softcap, to_e4m3
from qtool.kernels.gpu.sequences import locate_tile, sequence_of_token

# The hardware's exponential is 2^x, so scores are multiplied by log2(e).
_LOG2_E = tl.constexpr(1.4426950408889634)
# A running maximum starts here and not at -inf, where a row with no visible key would compute inf - inf.
_LOWEST_SCORE = tl.constexpr(-1e30)


@triton.jit
def _slot_offset(slot, capacity, SHAPE: tl.constexpr):
    return slot * (2 * SHAPE.kv_heads) * capacity * SHAPE.head_dim


@triton.jit
def _head_offset(cache_head, capacity, SHAPE: tl.constexpr):
    """Return where a head begins in its slot. `cache_head` counts the key heads, and then the value heads."""
    return cache_head.to(tl.int64) * capacity * SHAPE.head_dim


@triton.jit
def _cache_rows(positions, capacity, SHAPE: tl.constexpr):
    if SHAPE.window:
        positions %= capacity
    return positions


@triton.jit
def _store_in_cache(pointers, values, mask, kv_scales, scale_index):
    if kv_scales is None:
        tl.store(pointers, values.to(pointers.dtype.element_ty), mask=mask)
    else:
        scale = tl.load(kv_scales + scale_index)
        tl.store(pointers, to_e4m3(tl.div_rn(values, scale)), mask=mask)


@triton.jit
def _load_from_cache(pointers, mask, dtype: tl.constexpr):
    """An FP8 cache's values come out unscaled, and divided by `E4M3_OVER_FP16`."""
    stored = tl.load(pointers, mask=mask, other=0)
    if stored.dtype == tl.uint8:
        is_nan = (stored & E4M3_NAN) == E4M3_NAN
        values = tl.where(is_nan, float("nan"), from_e4m3(stored).to(tl.float32)).to(dtype)
    else:
        values = stored
    return values


@triton.jit
def measure_wide_norms(qkv, bias, inverse_rms, eps, SHAPE: tl.constexpr, BLOCK: tl.constexpr):
    """Store 1 / RMS of all a token's query heads, or of all its key heads. The grid is (tokens, 1 or 2)."""
    token = tl.program_id(0).to(tl.int64)
    part = tl.program_id(1)
    width = tl.where(part == 0, SHAPE.heads, SHAPE.kv_heads) * SHAPE.head_dim
    in_part = tl.arange(0, BLOCK) < width
    columns = part * (SHAPE.heads * SHAPE.head_dim) + tl.arange(0, BLOCK)
    values = tl.load(qkv + token * SHAPE.qkv_width + columns, mask=in_part, other=0).to(tl.float32)
    if bias is not None:
        values += tl.load(bias + columns, mask=in_part, other=0)
    tl.store(inverse_rms + 2 * token + part, tl.rsqrt(tl.sum(values * values) / width + eps))


@triton.jit(do_not_specialize=["sequence_count", "capacity", "max_length"])
def rotate_and_store(
    qkv,
    positions,
    sequence_starts,
    slots,
    rope,
    cache,
    q_norm,
    k_norm,
    wide_inverse_rms,
    kv_scales,
    bias,
    q,
    bias_terms,
    eps,
    sequence_count,
    capacity,
    max_length,
    SHAPE: tl.constexpr,
):
    """Add one head's bias, normalise it and rotate it. Store a query in `q`, and a key or value in the cache.

    The grid is (tokens, heads of qkv), whose query heads come first, then its key heads and its value heads.
    With `bias_terms`, the keys' bias goes there and not into the cache. With `wide_inverse_rms`, the norms
    span all the heads.
    """
    HALF: tl.constexpr = SHAPE.head_dim // 2
    FIRST_KEY_HEAD: tl.constexpr = SHAPE.heads
    FIRST_VALUE_HEAD: tl.constexpr = SHAPE.heads + SHAPE.kv_heads

    token = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1)
    # RoPE turns element i of a head's first half, x1, with element i of its second half, x2.
    pairs = tl.arange(0, SHAPE.padded_head_dim // 2)
    in_head = pairs < HALF
    position = tl.load(positions + token)
    # The mask compares vectors, since Triton 3.9's interpreter turns a compared scalar into an integer.
    position_vector = tl.broadcast_to(position, pairs.shape)
    in_cache = in_head & (position_vector >= 0) & (position_vector < max_length)

    source = qkv + token * SHAPE.qkv_width + head * SHAPE.head_dim + pairs
    x1 = tl.load(source, mask=in_head, other=0).to(tl.float32)
    x2 = tl.load(source + HALF, mask=in_head, other=0).to(tl.float32)

    if bias is not None:
        columns = head * SHAPE.head_dim + pairs
        takes_bias = in_head
        if bias_terms is not None:
            is_query = columns < FIRST_KEY_HEAD * SHAPE.head_dim
            is_value = columns >= FIRST_VALUE_HEAD * SHAPE.head_dim
            takes_bias &= is_query | is_value
        x1 += tl.load(bias + columns, mask=takes_bias, other=0)
        x2 += tl.load(bias + columns + HALF, mask=takes_bias, other=0)

    if head < FIRST_VALUE_HEAD:
        if q_norm is not None:
            norm_weights = q_norm + pairs
            part = tl.where(head < FIRST_KEY_HEAD, 0, 1)
            if head >= FIRST_KEY_HEAD:
                norm_weights = k_norm + pairs
            if wide_inverse_rms is None:
                inverse_rms = tl.rsqrt(tl.sum(x1 * x1 + x2 * x2) / SHAPE.head_dim + eps)
            else:
                inverse_rms = tl.load(wide_inverse_rms + 2 * token + part)
                norm_weights += (head - part * FIRST_KEY_HEAD) * SHAPE.head_dim
            x1 *= inverse_rms * tl.load(norm_weights, mask=in_head, other=0).to(tl.float32)
            x2 *= inverse_rms * tl.load(norm_weights + HALF, mask=in_head, other=0).to(tl.float32)
        rope_row = rope + position * SHAPE.head_dim + pairs
        cos = tl.load(rope_row, mask=in_cache, other=0)
        sin = tl.load(rope_row + HALF, mask=in_cache, other=0)
        rotated_x1 = x1 * cos - x2 * sin
        x2 = x2 * cos + x1 * sin
        x1 = rotated_x1
    elif SHAPE.value_norm:
        inverse_value_rms = tl.rsqrt(tl.sum(x1 * x1 + x2 * x2) / SHAPE.head_dim + eps)
        x1 *= inverse_value_rms
        x2 *= inverse_value_rms

    if head < FIRST_KEY_HEAD:
        if SHAPE.growth_length:
            laps = tl.maximum(position, 0) // SHAPE.growth_length
            growth = 1 + SHAPE.growth_rate * tl.log(1 + laps.to(tl.float32))
            x1 *= growth
            x2 *= growth
        offsets = (token * SHAPE.heads + head) * SHAPE.head_dim + pairs
        tl.store(q + offsets, x1.to(q.dtype.element_ty), mask=in_head)
        tl.store(q + offsets + HALF, x2.to(q.dtype.element_ty), mask=in_head)
        if bias_terms is not None:
            kv_head = head // (SHAPE.heads // SHAPE.kv_heads)
            key_bias = bias + (kv_head + FIRST_KEY_HEAD) * SHAPE.head_dim + pairs
            b1 = tl.load(key_bias, mask=in_head, other=0)
            b2 = tl.load(key_bias + HALF, mask=in_head, other=0)
            tl.store(bias_terms + offsets, x1 * b1 + x2 * b2, mask=in_head)
            tl.store(bias_terms + offsets + HALF, x2 * b1 - x1 * b2, mask=in_head)
    else:
        cache_head = head - FIRST_KEY_HEAD
        scale_index = cache_head // SHAPE.kv_heads  # This is 0 for a key and 1 for a value.
        row = _cache_rows(position, capacity, SHAPE)
        target = cache + _head_offset(cache_head, capacity, SHAPE) + row * SHAPE.head_dim + pairs
        if slots is not None:
            sequence = sequence_of_token(token, sequence_starts, sequence_count)
            target += _slot_offset(tl.load(slots + sequence), capacity, SHAPE)
        _store_in_cache(target, x1, in_cache, kv_scales, scale_index)
        _store_in_cache(target + HALF, x2, in_cache, kv_scales, scale_index)


@triton.jit
def _split_into_bf16(x):
    """Write a float32 as the sum of two bf16 numbers, which tensor cores can multiply. They keep 16 bits."""
    high = x.to(tl.bfloat16)
    low = (x - high.to(tl.float32)).to(tl.bfloat16)
    return high, low


@triton.jit
def _key_range(query_positions, BLOCK_KEYS: tl.constexpr, WINDOW: tl.constexpr):
    """Return this program's share of the positions that its queries see, which is whole blocks of keys."""
    end = tl.max(query_positions) + 1
    begin = 0
    if WINDOW:
        earliest_visible = tl.maximum(tl.min(query_positions) + 1 - WINDOW, 0)
        begin = earliest_visible // BLOCK_KEYS * BLOCK_KEYS
    keys_per_split = tl.cdiv(end - begin, tl.num_programs(2) * BLOCK_KEYS) * BLOCK_KEYS
    begin += tl.program_id(2) * keys_per_split
    return begin, tl.minimum(end, begin + keys_per_split)


@triton.jit(do_not_specialize=["step_tokens", "sequence_count", "capacity", "max_length"])
def attend(
    q,
    bias_terms,
    positions,
    sequence_starts,
    slots,
    rope,
    cache,
    kv_scales,
    sinks,
    gates,
    gate_bias,
    output,
    log_sums,
    step_tokens,
    sequence_count,
    capacity,
    max_length,
    SHAPE: tl.constexpr,
    BLOCK_QUERIES: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
):
    """Compute softmax(q K' / sqrt(head_dim)) V for one tile of one sequence's queries.

    The grid is (tiles of queries, KV heads, splits of the keys). The query heads that share a KV head are
    rows of the same tile, so the cache is read once for them all. With `log_sums`, each split leaves its own
    result in `output`, and the logarithm of its softmax's denominator in `log_sums`, for `merge`.

    The softmax is computed online. For each block of scores s, with their values V:

        new_max     = max(running_max, max(s))
        correction  = 2^(running_max - new_max)
        denominator = denominator * correction + sum(2^(s - new_max))
        numerator   = numerator * correction + 2^(s - new_max) V

    A head's sink is one more score, whose value is zero, and the first split begins with it. `gates` points
    to the gates' columns in qkv, and their sigmoid multiplies the result.
    """
    GROUP_SIZE: tl.constexpr = SHAPE.heads // SHAPE.kv_heads
    kv_head = tl.program_id(1)
    sequence, first_token, token_count, first_row = locate_tile(
        tl.program_id(0), sequence_starts, sequence_count, step_tokens, BLOCK_QUERIES, GROUP_SIZE
    )
    if first_row >= token_count * GROUP_SIZE:  # The sequence has no need of its extra tile.
        return
    if slots is not None:
        cache += _slot_offset(tl.load(slots + sequence), capacity, SHAPE)

    # A row is one query head of one token. Rows past the end repeat the last token, and are not stored.
    rows = first_row + tl.arange(0, BLOCK_QUERIES)
    tokens = first_token + tl.minimum(rows // GROUP_SIZE, token_count - 1)
    heads = kv_head * GROUP_SIZE + rows % GROUP_SIZE
    query_indices = tokens.to(tl.int64) * SHAPE.heads + heads
    query_positions = tl.load(positions + tokens)
    # Padding takes the tile's last real position, or else 0, and so adds nothing to the range of keys.
    is_real = (query_positions >= 0) & (query_positions < max_length)
    last_position = tl.max(tl.where(is_real, query_positions, 0))
    query_positions = tl.where(is_real, query_positions, last_position).to(tl.int32)
    begin, end = _key_range(query_positions, BLOCK_KEYS, SHAPE.window)

    dims = tl.arange(0, SHAPE.padded_head_dim)[None, :]
    in_head = dims < SHAPE.head_dim
    query_offsets = query_indices[:, None] * SHAPE.head_dim + dims
    queries = tl.load(q + query_offsets, mask=in_head, other=0)
    if bias_terms is not None:
        terms_high, terms_low = _split_into_bf16(tl.load(bias_terms + query_offsets, mask=in_head, other=0))

    # An FP8 cache's scales multiply the scores and the result, which are fewer than the keys and values.
    score_scale = SHAPE.head_dim**-0.5 * _LOG2_E
    value_scale = 1.0
    if kv_scales is not None:
        score_scale = tl.load(kv_scales) * (score_scale * E4M3_OVER_FP16)
        value_scale = tl.load(kv_scales + 1) * E4M3_OVER_FP16
    cached_keys = cache + _head_offset(kv_head, capacity, SHAPE)
    cached_values = cache + _head_offset(kv_head + SHAPE.kv_heads, capacity, SHAPE)

    running_max = tl.full((BLOCK_QUERIES,), _LOWEST_SCORE, tl.float32)
    denominator = tl.full((BLOCK_QUERIES,), 0, tl.float32)
    if sinks is not None:
        has_sink = tl.broadcast_to(tl.program_id(2), rows.shape) == 0
        running_max = tl.where(has_sink, tl.load(sinks + heads) * _LOG2_E, running_max)
        denominator = has_sink.to(tl.float32)
    numerator = tl.full((BLOCK_QUERIES, SHAPE.padded_head_dim), 0, tl.float32)
    for first_key in range(begin, end, BLOCK_KEYS):
        key_positions = first_key + tl.arange(0, BLOCK_KEYS)
        offsets = _cache_rows(key_positions, capacity, SHAPE)[:, None] * SHAPE.head_dim + dims
        in_range = (key_positions[:, None] < end) & in_head
        keys = _load_from_cache(cached_keys + offsets, in_range, queries.dtype)
        # "ieee" keeps tensor cores from cutting float32 operands to TF32.
        scores = tl.dot(queries, tl.trans(keys), input_precision="ieee")
        if bias_terms is not None:
            # This adds u . rope[j]. The product of the two low parts is too small to matter.
            turns = tl.load(rope + key_positions[:, None] * SHAPE.head_dim + dims, mask=in_range, other=0)
            rope_high, rope_low = _split_into_bf16(tl.trans(turns))
            scores = tl.dot(terms_low, rope_high, scores)
            scores = tl.dot(terms_high, rope_low, scores)
            scores = tl.dot(terms_high, rope_high, scores)

        visible = key_positions[None, :] <= query_positions[:, None]
        if SHAPE.window:
            visible &= key_positions[None, :] > query_positions[:, None] - SHAPE.window
        scores *= score_scale
        if SHAPE.softcap != 0:
            scores = softcap(scores, SHAPE.softcap * _LOG2_E)
        scores = tl.where(visible, scores, -float("inf"))

        new_max = tl.maximum(running_max, tl.max(scores, 1))
        weights = tl.exp2(scores - new_max[:, None])
        correction = tl.exp2(running_max - new_max)
        running_max = new_max
        denominator = denominator * correction + tl.sum(weights, 1)
        values = _load_from_cache(cached_values + offsets, in_range, queries.dtype)
        numerator *= correction[:, None]
        numerator = tl.dot(weights.to(queries.dtype), values, numerator, input_precision="ieee")

    # A split with no visible key gives zeros, and its `_LOWEST_SCORE` gives them no weight in `merge`.
    denominator = tl.where(denominator == 0, 1.0, denominator)
    result = numerator * (value_scale / denominator)[:, None]
    if gates is not None:
        gate_columns = heads[:, None] * SHAPE.head_dim + dims
        gate_offsets = tokens.to(tl.int64)[:, None] * SHAPE.qkv_width + gate_columns
        gate_logits = tl.load(gates + gate_offsets, mask=in_head, other=0).to(tl.float32)
        if gate_bias is not None:
            gate_logits += tl.load(gate_bias + gate_columns, mask=in_head, other=0)
        result *= tl.sigmoid(gate_logits)
    output_rows = query_indices * tl.num_programs(2) + tl.program_id(2)
    in_sequence = rows < token_count * GROUP_SIZE
    output_offsets = output_rows[:, None] * SHAPE.head_dim + dims
    tl.store(output + output_offsets, result.to(output.dtype.element_ty), mask=in_sequence[:, None] & in_head)
    if log_sums is not None:
        tl.store(log_sums + output_rows, running_max + tl.log2(denominator), mask=in_sequence)


@triton.jit(do_not_specialize=["split_count"])
def merge(partials, log_sums, output, split_count, SHAPE: tl.constexpr, MAX_SPLITS: tl.constexpr):
    """Combine the results that `attend` left for each split of the keys, for one head of one token.

    The output is their mean, with split i weighted by its softmax's denominator, 2^log_sums[i].
    """
    query_index = tl.program_id(0)
    dims = tl.arange(0, SHAPE.padded_head_dim)
    in_head = dims < SHAPE.head_dim
    splits = tl.arange(0, MAX_SPLITS)
    is_used = splits < split_count
    rows = query_index * split_count + splits

    logs = tl.load(log_sums + rows, mask=is_used, other=-float("inf"))
    weights = tl.exp2(logs - tl.max(logs))
    offsets = rows[:, None] * SHAPE.head_dim + dims[None, :]
    results = tl.load(partials + offsets, mask=is_used[:, None] & in_head[None, :], other=0)
    mean = tl.sum(results * weights[:, None], 0) / tl.sum(weights)
    tl.store(output + query_index * SHAPE.head_dim + dims, mean.to(output.dtype.element_ty), mask=in_head)
