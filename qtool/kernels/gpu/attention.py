# mypy: allow-untyped-defs
"""Causal attention with an online softmax (Dao et al., 2022), over a cache [2, kv_heads, capacity, dim].

Positions are read on the device, so that one CUDA graph serves every step. The capacity is an argument, so
that one compiled kernel serves every cache. A token whose position is outside the cache is padding, and
leaves no trace. A is the `Heads` of gpu/ops.py.

Qwen2's keys have biases in the hundreds, beside which 16 bits keep little of the key itself. So the cache
holds keys without their bias b. With R(j) the rotation of position j, a score is

    q . R(j) (k + b) = q . R(j) k + u . rope[j]

where rope[j] is that position's cosines and sines, and u, a row of `bias_terms`, depends only on q and b.
"""

import triton
import triton.language as tl

from qtool.kernels.gpu.numbers import capped, from_e4m3, to_e4m3


@triton.jit
def _put(cache, at, values, kv_scales, which, inside):
    if kv_scales is None:
        tl.store(cache + at, values.to(cache.dtype.element_ty), inside)
    else:
        tl.store(cache + at, to_e4m3(tl.div_rn(values, tl.load(kv_scales + which))), inside)


@triton.jit(do_not_specialize=["capacity"])
def rotate_and_store(
    qkv,
    input_pos,
    rope,
    cache,
    q_norm,
    k_norm,
    kv_scales,
    bias,
    q,
    bias_terms,
    eps,
    capacity,
    A: tl.constexpr,
):
    """One head of one token: its bias, its norm, its rotation, and its place in q or in the cache.

    With `bias_terms`, the keys' bias goes there and not into the cache.
    """
    token, head, i = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.arange(0, A.block // 2)
    half: tl.constexpr = A.dim // 2
    position, has = tl.load(input_pos + token), i < half
    # The masks compare vectors, since Triton 3.9's interpreter turns a compared scalar into an integer.
    positions = tl.broadcast_to(position, i.shape)
    real = has & (positions >= 0) & (positions < capacity)
    qkv += (token * (A.heads + 2 * A.kv_heads) + head) * A.dim + i
    a, b = tl.load(qkv, has, 0).to(tl.float32), tl.load(qkv + half, has, 0).to(tl.float32)
    if bias is not None:
        column = head * A.dim + i
        biased = has
        if bias_terms is not None:
            biased &= (column < A.heads * A.dim) | (column >= (A.heads + A.kv_heads) * A.dim)
        a += tl.load(bias + column, biased, 0)
        b += tl.load(bias + column + half, biased, 0)
    if head < A.heads + A.kv_heads:
        if q_norm is not None:
            gains = q_norm + i
            if head >= A.heads:
                gains = k_norm + i
            inverse = tl.rsqrt(tl.sum(a * a + b * b) / A.dim + eps)
            a *= inverse * tl.load(gains, has, 0).to(tl.float32)
            b *= inverse * tl.load(gains + half, has, 0).to(tl.float32)
        table = rope + position * A.dim + i
        cos, sin = tl.load(table, real, 0), tl.load(table + half, real, 0)
        a, b = a * cos - b * sin, b * cos + a * sin
    if head < A.heads:
        place = (token * A.heads + head) * A.dim + i
        tl.store(q + place, a.to(q.dtype.element_ty), has)
        tl.store(q + place + half, b.to(q.dtype.element_ty), has)
        if bias_terms is not None:
            key_bias = bias + (A.heads + head // (A.heads // A.kv_heads)) * A.dim + i
            bias_a = tl.load(key_bias, has, 0)
            bias_b = tl.load(key_bias + half, has, 0)
            tl.store(bias_terms + place, a * bias_a + b * bias_b, has)
            tl.store(bias_terms + place + half, b * bias_a - a * bias_b, has)
    else:
        at = ((head - A.heads).to(tl.int64) * capacity + position) * A.dim + i
        which = (head - A.heads) // A.kv_heads
        _put(cache, at, a, kv_scales, which, real)
        _put(cache, at + half, b, kv_scales, which, real)


@triton.jit
def _get(place, inside, dtype: tl.constexpr):
    stored = tl.load(place, inside, 0)
    if stored.dtype == tl.uint8:
        values = tl.where(stored & 0x7F == 0x7F, float("nan"), from_e4m3(stored).to(tl.float32)).to(dtype)
    else:
        values = stored
    return values


@triton.jit
def _two_parts(x):
    """float32 as the sum of two bf16 numbers, which tensor cores can multiply. They keep 16 of its bits."""
    high = x.to(tl.bfloat16)
    return high, (x - high.to(tl.float32)).to(tl.bfloat16)


@triton.jit(do_not_specialize=["M", "capacity"])
def attend(
    q,
    bias_terms,
    input_pos,
    rope,
    cache,
    kv_scales,
    y,
    sizes,
    M,
    capacity,
    A: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
):
    """The queries that share a KV head are the rows of one product, so the cache is read once for them all.

    With `sizes`, the grid's third axis splits the positions. Each split leaves its own result in y, and the
    logarithm of its weight in `sizes`, for `merge`.
    """
    share: tl.constexpr = A.heads // A.kv_heads
    head, split, d = tl.program_id(1), tl.program_id(2), tl.arange(0, A.block)[None, :]
    row = tl.program_id(0) * QUERIES + tl.arange(0, QUERIES)
    token = tl.minimum(row // share, M - 1)
    query = token.to(tl.int64) * A.heads + head * share + row % share
    position = tl.load(input_pos + token)
    position = tl.where(position < capacity, position, 0).to(tl.int32)
    end, begin = tl.max(position) + 1, 0
    if A.window:
        begin = tl.maximum(tl.min(position) + 1 - A.window, 0) // KEYS * KEYS
    span = tl.cdiv(end - begin, KEYS * tl.num_programs(2)) * KEYS
    begin += split * span
    end = tl.minimum(end, begin + span)

    queries = tl.load(q + query[:, None] * A.dim + d, d < A.dim, 0)
    if bias_terms is not None:
        terms_high, terms_low = _two_parts(tl.load(bias_terms + query[:, None] * A.dim + d, d < A.dim, 0))
    key_gain, value_gain = A.dim**-0.5 * 1.4426950408889634, 1.0  # log2(e), for exp2
    if kv_scales is not None:
        key_gain, value_gain = key_gain * 256 * tl.load(kv_scales), 256 * tl.load(kv_scales + 1)
    keys = cache + head.to(tl.int64) * capacity * A.dim
    values = cache + (head + A.kv_heads).to(tl.int64) * capacity * A.dim
    top, total = tl.full((QUERIES,), -1e30, tl.float32), tl.full((QUERIES,), 0, tl.float32)
    mixed = tl.full((QUERIES, A.block), 0, tl.float32)
    for start in range(begin, end, KEYS):
        seen = start + tl.arange(0, KEYS)
        at, inside = seen[:, None] * A.dim + d, (seen[:, None] < end) & (d < A.dim)
        scores = tl.dot(queries, tl.trans(_get(keys + at, inside, queries.dtype)), input_precision="ieee")
        if bias_terms is not None:
            table_high, table_low = _two_parts(tl.trans(tl.load(rope + at, inside, 0)))
            scores = tl.dot(terms_low, table_high, scores)
            scores = tl.dot(terms_high, table_low, scores)
            scores = tl.dot(terms_high, table_high, scores)
        visible = seen[None, :] <= position[:, None]
        if A.window:
            visible &= seen[None, :] > position[:, None] - A.window
        scores *= key_gain
        if A.cap != 0:
            scores = capped(scores, A.cap * 1.4426950408889634)
        scores = tl.where(visible, scores, -float("inf"))
        higher = tl.maximum(top, tl.max(scores, 1))
        weights, kept = tl.exp2(scores - higher[:, None]), tl.exp2(top - higher)
        top, total = higher, total * kept + tl.sum(weights, 1)
        read = _get(values + at, inside, queries.dtype)
        mixed = tl.dot(weights.to(queries.dtype), read, mixed * kept[:, None], input_precision="ieee")

    total = tl.where(total == 0, 1.0, total)  # a split with no positions, whose `top` weighs nothing
    query, has = query * tl.num_programs(2) + split, row < M * share
    result = (mixed * (value_gain / total)[:, None]).to(y.dtype.element_ty)
    tl.store(y + query[:, None] * A.dim + d, result, has[:, None] & (d < A.dim))
    if sizes is not None:
        tl.store(sizes + query, top + tl.log2(total), has)


@triton.jit(do_not_specialize=["splits"])
def merge(parts, sizes, y, splits, A: tl.constexpr, MOST_SPLITS: tl.constexpr):
    """One head of one token, from the results that `attend` left for each split of the positions."""
    query, d = tl.program_id(0), tl.arange(0, A.block)
    split = query * splits + tl.arange(0, MOST_SPLITS)
    used = tl.arange(0, MOST_SPLITS) < splits
    logs = tl.load(sizes + split, used, -float("inf"))
    weights = tl.exp2(logs - tl.max(logs))
    inside = used[:, None] & (d[None, :] < A.dim)
    mixed = tl.load(parts + split[:, None] * A.dim + d[None, :], inside, 0) * weights[:, None]
    tl.store(y + query * A.dim + d, (tl.sum(mixed, 0) / tl.sum(weights)).to(y.dtype.element_ty), d < A.dim)
