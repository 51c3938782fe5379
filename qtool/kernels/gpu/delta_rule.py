# mypy: allow-untyped-defs
"""Triton kernels for the gated delta rule (Yang et al., 2025, "Gated Delta Networks").

Each value head has a float32 state S [key_dim, value_dim]. With q and k of unit length, a token does

    g    = -decay_rate * softplus(a + dt_bias)
    beta = sigmoid(b)
    u    = beta (v - exp(g) S' k)
    S    = exp(g) S + k u'
    o    = S' q / sqrt(key_dim)

`qkv` holds q, k and v after their convolution. `x` is the projection, whose last columns are b and then a.
The columns of S are independent, so a program takes BLOCK_VALUES of them.

A prompt goes a chunk at a time. With the chunk's tokens as the rows of Q, K, V, U and O, G the running sum of
g within the chunk, and D[i, j] = exp(G[i] - G[j]), the recurrence unrolls to

    U = (I + strictly_lower(beta K K' * D))^-1 beta (V - exp(G) K S)
    O = (exp(G) Q S + lower(Q K' * D) U) / sqrt(key_dim)
    S = exp(G[-1]) S + K' (exp(G[-1] - G) U)

`prepare_chunks` computes all that does not depend on S, for all the chunks at once. `scan_chunks` then
carries S through the chunks, with little but products in its loop.

sequences.py says how a step's sequences lie, and what padding is. Padding has g = 0 and beta = 0, and so
leaves S as it was. At position 0, S is taken as zero, whatever the slot holds.

`SHAPE` is the `DeltaNetShape` of recurrent_ops.py, which launches these kernels.
"""

import triton
import triton.language as tl

from qtool.kernels.gpu.numbers import softplus
from qtool.kernels.gpu.ordering import follow_previous
from qtool.kernels.gpu.sequences import first_tile, locate_tile, tokens_of_sequence
from qtool.kernels.interface import L2_NORM_EPS

_L2_EPS = tl.constexpr(L2_NORM_EPS)
_FACTOR_ROWS = tl.constexpr(4)  # recurrent_ops.py allocates `factors`, and has the same number.


@triton.jit
def _log_decay_and_beta(x, decay_rate, dt_bias, tokens, is_real, head, SHAPE: tl.constexpr):
    row_ends = x + (tokens.to(tl.int64) + 1) * SHAPE.width
    b = tl.load(row_ends - 2 * SHAPE.value_heads + head, mask=is_real, other=0).to(tl.float32)
    a = tl.load(row_ends - SHAPE.value_heads + head, mask=is_real, other=0).to(tl.float32)
    log_decay = -tl.load(decay_rate + head) * softplus(a + tl.load(dt_bias + head))
    return tl.where(is_real, log_decay, 0.0), tl.where(is_real, tl.sigmoid(b), 0.0)


@triton.jit
def _load_vectors(qkv, tokens, is_real, head, SHAPE: tl.constexpr, KEYS: tl.constexpr):
    """Return the queries or the keys that a value head reads, as [tokens, key_dim], at their own lengths."""
    qkv_head = head // (SHAPE.value_heads // SHAPE.key_heads)
    if KEYS:
        qkv_head += SHAPE.key_heads
    dims = tl.arange(0, SHAPE.padded_key_dim)[None, :]
    offsets = tokens.to(tl.int64)[:, None] * SHAPE.channels + qkv_head * SHAPE.key_dim + dims
    return tl.load(qkv + offsets, mask=is_real[:, None] & (dims < SHAPE.key_dim), other=0).to(tl.float32)


@triton.jit
def _inverse_lengths(vectors):
    return tl.rsqrt(tl.sum(vectors * vectors, 1) + _L2_EPS)


@triton.jit
def _load_values(qkv, tokens, is_real, head, columns, SHAPE: tl.constexpr):
    first_column = 2 * SHAPE.key_heads * SHAPE.key_dim + head * SHAPE.value_dim
    offsets = tokens.to(tl.int64)[:, None] * SHAPE.channels + first_column + columns
    return tl.load(qkv + offsets, mask=is_real[:, None] & (columns < SHAPE.value_dim), other=0).to(tl.float32)


@triton.jit
def _store_output(output, results, tokens, exists, head, columns, SHAPE: tl.constexpr):
    offsets = (tokens.to(tl.int64)[:, None] * SHAPE.value_heads + head) * SHAPE.value_dim + columns
    tl.store(
        output + offsets, results * SHAPE.key_dim**-0.5, mask=exists[:, None] & (columns < SHAPE.value_dim)
    )


@triton.jit
def _locate_state(states, slots, sequence, head, columns, SHAPE: tl.constexpr):
    """Return pointers to some columns of one head's state, and which of them exist."""
    index = head.to(tl.int64)
    if slots is not None:
        index += tl.load(slots + sequence) * SHAPE.value_heads
    dims = tl.arange(0, SHAPE.padded_key_dim)[:, None]
    pointers = states + index * (SHAPE.key_dim * SHAPE.value_dim) + dims * SHAPE.value_dim + columns
    return pointers, (dims < SHAPE.key_dim) & (columns < SHAPE.value_dim)


@triton.jit
def _position_as_block(positions, token):
    """Masks compare blocks, since Triton 3.9's interpreter turns a compared scalar into an integer."""
    return tl.broadcast_to(tl.load(positions + token), (1, 1))


@triton.jit
def step(
    qkv,
    x,
    positions,
    slots,
    decay_rate,
    dt_bias,
    states,
    output,
    SHAPE: tl.constexpr,
    BLOCK_VALUES: tl.constexpr,
    DEPENDENT: tl.constexpr = False,
):
    """Run one token of each sequence. The grid is (sequences, value heads, blocks of the state's columns)."""
    follow_previous(DEPENDENT)
    sequence = tl.program_id(0)
    head = tl.program_id(1)
    columns = tl.program_id(2) * BLOCK_VALUES + tl.arange(0, BLOCK_VALUES)[None, :]
    tokens = sequence + tl.arange(0, 1)
    position = _position_as_block(positions, sequence)
    is_real = tl.load(positions + tokens) >= 0

    log_decay, beta = _log_decay_and_beta(x, decay_rate, dt_bias, tokens, is_real, head, SHAPE)
    query = _load_vectors(qkv, tokens, is_real, head, SHAPE, KEYS=False)
    query = tl.trans(query * _inverse_lengths(query)[:, None])
    key = _load_vectors(qkv, tokens, is_real, head, SHAPE, KEYS=True)
    key = tl.trans(key * _inverse_lengths(key)[:, None])
    value = _load_values(qkv, tokens, is_real, head, columns, SHAPE)

    pointers, in_state = _locate_state(states, slots, sequence, head, columns, SHAPE)
    state = tl.load(pointers, mask=in_state & (position > 0), other=0) * tl.exp(log_decay)[:, None]
    update = beta[:, None] * (value - tl.sum(state * key, 0, keep_dims=True))
    state += key * update
    tl.store(pointers, state, mask=in_state & (position >= 0))
    results = tl.sum(state * query, 0, keep_dims=True)
    _store_output(output, results, tokens, tokens >= 0, head, columns, SHAPE)


@triton.jit
def _invert_unit_lower(lower, CHUNK: tl.constexpr):
    """Return (I + lower)^-1, for a strictly lower triangular matrix.

    This is forward substitution by blocks. If T holds the inverses of the diagonal blocks of one size, and C
    holds the blocks that join them in pairs, then T - T C T holds the inverses of those of twice the size.
    """
    rows = tl.arange(0, CHUNK)[:, None]
    columns = tl.arange(0, CHUNK)[None, :]
    inverse = tl.where(rows == columns, 1.0, tl.where(rows // 2 == columns // 2, -lower, 0.0))
    size = 2
    while size < CHUNK:
        joins = tl.where((rows // size) ^ (columns // size) == 1, lower, 0.0)
        product = tl.dot(inverse, joins, input_precision="ieee")
        inverse -= tl.dot(product, inverse, input_precision="ieee")
        size *= 2
    return inverse


@triton.jit
def _locate_chunk(solvers, scores, factors, chunk, head, SHAPE: tl.constexpr, CHUNK: tl.constexpr):
    """Return pointers to one chunk's and head's two matrices, and to the first of its rows of factors."""
    index = chunk.to(tl.int64) * SHAPE.value_heads + head
    rows = tl.arange(0, CHUNK)
    square = rows[:, None] * CHUNK + rows[None, :]
    solvers += index * (CHUNK * CHUNK)
    scores += index * (CHUNK * CHUNK)
    factors += index * (_FACTOR_ROWS * CHUNK)
    return solvers + square, scores + square, factors + rows


@triton.jit(do_not_specialize=["step_tokens", "sequence_count"])
def prepare_chunks(
    qkv,
    x,
    positions,
    sequence_starts,
    decay_rate,
    dt_bias,
    solvers,
    scores,
    factors,
    step_tokens,
    sequence_count,
    SHAPE: tl.constexpr,
    CHUNK: tl.constexpr,
    PRECISION: tl.constexpr,
    DEPENDENT: tl.constexpr = False,
):
    """Store (I + strictly_lower(beta K K' * D))^-1 beta in `solvers`, and lower(Q K' * D) in `scores`.

    The rows of `factors` get exp(G) / |k|, exp(G) / |q|, exp(G[-1] - G) / |k| and g, where |k| and |q| are
    the lengths in `qkv`. The grid is (chunks, value heads).
    """
    follow_previous(DEPENDENT)
    chunk = tl.program_id(0)
    head = tl.program_id(1)
    _, first_token, token_count, first_row = locate_tile(
        chunk, sequence_starts, sequence_count, step_tokens, CHUNK
    )
    if first_row >= token_count:
        return
    rows = tl.arange(0, CHUNK)
    tokens = first_token + first_row + rows
    is_real = tl.load(positions + tokens, mask=first_row + rows < token_count, other=-1) >= 0

    log_decays, betas = _log_decay_and_beta(x, decay_rate, dt_bias, tokens, is_real, head, SHAPE)
    is_below = rows[:, None] > rows[None, :]
    # G[i] - G[j] is summed for itself, since a difference would lose small terms that follow a large one.
    log_factors = tl.cumsum(tl.where(is_below, log_decays[:, None], 0.0), 0)
    decays = tl.where(rows[:, None] >= rows[None, :], tl.exp(log_factors), 0.0)

    keys = _load_vectors(qkv, tokens, is_real, head, SHAPE, KEYS=True)
    queries = _load_vectors(qkv, tokens, is_real, head, SHAPE, KEYS=False)
    key_scales = _inverse_lengths(keys)
    query_scales = _inverse_lengths(queries)
    solvers, scores, factors = _locate_chunk(solvers, scores, factors, chunk, head, SHAPE, CHUNK)
    since_start = tl.exp(tl.cumsum(log_decays, 0))
    until_end = tl.exp(tl.sum(tl.where(is_below, log_decays[:, None], 0.0), 0))
    tl.store(factors, since_start * key_scales)
    tl.store(factors + CHUNK, since_start * query_scales)
    tl.store(factors + 2 * CHUNK, until_end * key_scales)
    tl.store(factors + 3 * CHUNK, log_decays)

    decays *= key_scales[None, :]
    products = tl.dot(queries, tl.trans(keys), input_precision=PRECISION)
    tl.store(scores, products * decays * query_scales[:, None])
    overlaps = (
        tl.dot(keys, tl.trans(keys), input_precision=PRECISION) * decays * (betas * key_scales)[:, None]
    )
    inverse = _invert_unit_lower(tl.where(is_below, overlaps, 0.0), CHUNK)
    tl.store(solvers, inverse * betas[None, :])


@triton.jit(do_not_specialize=["step_tokens"])
def scan_chunks(
    qkv,
    positions,
    sequence_starts,
    slots,
    solvers,
    scores,
    factors,
    states,
    output,
    step_tokens,
    SHAPE: tl.constexpr,
    CHUNK: tl.constexpr,
    BLOCK_VALUES: tl.constexpr,
    PRECISION: tl.constexpr,
    DEPENDENT: tl.constexpr = False,
):
    """Carry a state through its sequence's chunks. The grid has the axes of `step`'s."""
    follow_previous(DEPENDENT)
    sequence = tl.program_id(0)
    head = tl.program_id(1)
    columns = tl.program_id(2) * BLOCK_VALUES + tl.arange(0, BLOCK_VALUES)[None, :]
    first_token, token_count = tokens_of_sequence(sequence, sequence_starts, step_tokens)
    first_position = _position_as_block(positions, first_token)
    pointers, in_state = _locate_state(states, slots, sequence, head, columns, SHAPE)
    state = tl.load(pointers, mask=in_state & (first_position > 0), other=0)

    first_chunk = first_tile(sequence, first_token, CHUNK)
    for first_row in range(0, token_count, CHUNK):
        rows = first_row + tl.arange(0, CHUNK)
        tokens = first_token + rows
        exists = rows < token_count
        is_real = tl.load(positions + tokens, mask=exists, other=-1) >= 0
        chunk = first_chunk + first_row // CHUNK
        solver, chunk_scores, chunk_factors = _locate_chunk(
            solvers, scores, factors, chunk, head, SHAPE, CHUNK
        )

        queries = _load_vectors(qkv, tokens, is_real, head, SHAPE, KEYS=False)
        results = tl.load(chunk_factors + CHUNK)[:, None] * tl.dot(queries, state, input_precision=PRECISION)

        keys = _load_vectors(qkv, tokens, is_real, head, SHAPE, KEYS=True)
        errors = _load_values(qkv, tokens, is_real, head, columns, SHAPE)
        errors -= tl.load(chunk_factors)[:, None] * tl.dot(keys, state, input_precision=PRECISION)
        updates = tl.dot(tl.load(solver), errors, input_precision=PRECISION)
        results = tl.dot(tl.load(chunk_scores), updates, results, input_precision=PRECISION)
        _store_output(output, results, tokens, exists, head, columns, SHAPE)

        state *= tl.exp(tl.sum(tl.load(chunk_factors + 3 * CHUNK)))
        updates *= tl.load(chunk_factors + 2 * CHUNK)[:, None]
        state = tl.dot(tl.trans(keys), updates, state, input_precision=PRECISION)

    tl.store(pointers, state, mask=in_state & (first_position >= 0))


@triton.jit
def gated_norm(
    output, x, weight, y, eps, SHAPE: tl.constexpr, BLOCK_HEADS: tl.constexpr, DEPENDENT: tl.constexpr = False
):
    """y = rms_norm(output) * weight * silu(z), for each head. z follows q, k and v in x.

    The grid is (tokens, blocks of value heads).
    """
    follow_previous(DEPENDENT)
    token = tl.program_id(0).to(tl.int64)
    heads = tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)[:, None]
    dims = tl.arange(0, SHAPE.padded_value_dim)[None, :]
    in_head = dims < SHAPE.value_dim
    exists = (heads < SHAPE.value_heads) & in_head
    columns = heads * SHAPE.value_dim + dims
    offsets = token * (SHAPE.value_heads * SHAPE.value_dim) + columns

    values = tl.load(output + offsets, mask=exists, other=0)
    values *= tl.rsqrt(tl.sum(values * values, 1, keep_dims=True) / SHAPE.value_dim + eps)
    values *= tl.load(weight + dims, mask=in_head, other=0).to(tl.float32)
    z = tl.load(x + token * SHAPE.width + SHAPE.channels + columns, mask=exists, other=0).to(tl.float32)
    tl.store(y + offsets, (values * z * tl.sigmoid(z)).to(y.dtype.element_ty), mask=exists)
