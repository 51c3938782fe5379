# mypy: allow-untyped-defs
"""y = x W' + bias + residual, where W is widened only in registers. triton_kernel.py describes its layout.

W is its `Layout`. `zeros`, `bias` and `residual` may be None.
"""

import triton
import triton.language as tl

from qtool.kernels.gpu.numbers import from_e4m3


@triton.jit
def _levels(words, zero, PLANE: tl.constexpr, W: tl.constexpr):
    """A plane's codes less their zero, in float32."""
    if W.bits == 0:
        values = words.to(tl.float32)
    elif W.fp8:
        values = from_e4m3(words >> 8 * PLANE).to(tl.float32) * 256
    else:
        # Converting an integer is slow. Under the right exponent, a code is a float where it lies.
        skipped: tl.constexpr = 16 * ((PLANE + 1) * W.bits > 23)
        shift: tl.constexpr = PLANE * W.bits - skipped
        exponent: tl.constexpr = 150 - shift << 23 | (128 << shift) * (W.bits == 8)  # and int8's sign
        bits = (words >> skipped & ((1 << W.bits) - 1 << shift)) ^ exponent
        values = bits.to(tl.float32, bitcast=True) - (zero + 1.0 * (1 << 23 - shift))
    return values


@triton.jit
def _plane(words, scales, zeros, n, base, j, PLANE: tl.constexpr, W: tl.constexpr):
    """Rows n and columns base + PLANE * width + j of the weight, in float32."""
    if W.run % W.width == 0:  # one group for the whole plane, whose load its neighbours share
        at = (base + PLANE * W.width // W.run * W.run) // W.group * W.padded + n
    else:
        at = (base + PLANE * W.width + j) // W.group * W.padded + n
    values = _levels(
        words, (1 << W.bits) / 2 if zeros is None else tl.load(zeros + at).to(tl.float32), PLANE, W
    )
    return values if scales is None else values * tl.load(scales + at).to(tl.float32)


@triton.jit
def _write(total, bias, residual, y, m, n, M, N: tl.constexpr):
    at, inside = m.to(tl.int64) * N + n, (m < M) & (n < N)
    if bias is not None:
        total += tl.load(bias + n, n < N, 0).to(tl.float32)
    if residual is not None:
        total += tl.load(residual + at, inside, 0).to(tl.float32)
    tl.store(y + at, total.to(y.dtype.element_ty), inside)


@triton.jit
def _place(M, SLABS: tl.constexpr, TOKENS: tl.constexpr, ROWS: tl.constexpr):
    """A program's tokens, rows and slabs. Neighbours share their weights, which then come from L2."""
    tiles, split, splits = tl.cdiv(M, TOKENS), tl.program_id(1), tl.num_programs(1)
    m = tl.program_id(0) % tiles * TOKENS + tl.arange(0, TOKENS)
    n = tl.program_id(0) // tiles * ROWS + tl.arange(0, ROWS)
    return m, n, SLABS * split // splits, SLABS * (split + 1) // splits


@triton.jit
def gemv(x, data, scales, zeros, bias, residual, y, W: tl.constexpr, ROWS: tl.constexpr, DEPTH: tl.constexpr):
    """One token, for groups of whole planes. DEPTH slabs are read at once, to keep many loads in flight."""
    n, j = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.arange(0, W.width)[None, None, :]
    total = tl.full((ROWS, DEPTH), 0, tl.float32)
    middle: tl.constexpr = (1 << W.bits) / 2
    for first in range(0, W.slabs, DEPTH):
        wanted = first + tl.arange(0, DEPTH)[None, :]
        slab = tl.minimum(wanted, W.slabs - 1)  # one past the end meets zeros in x
        words = tl.load(data + (slab * W.padded + n[:, None]).to(tl.int64)[:, :, None] * W.width + j)
        for run in tl.static_range(0, tl.constexpr(W.planes * W.width), tl.constexpr(W.run)):
            dots, inputs = tl.full(words.shape, 0, tl.float32), tl.full(words.shape, 0, tl.float32)
            for plane in tl.static_range(run // W.width, (run + W.run) // W.width):
                # Loaded in the words' shape, x gets their layout, and need not pass through shared memory.
                k = tl.broadcast_to((wanted[:, :, None] * W.planes + plane) * W.width + j, words.shape)
                a = tl.load(x + k, k < W.columns, 0).to(tl.float32)
                dots, inputs = dots + _levels(words, middle, plane, W) * a, inputs + a
            sums, at = tl.sum(dots, 2), (slab * (W.planes * W.width) + run) // W.group * W.padded + n[:, None]
            if zeros is not None:
                sums -= (tl.load(zeros + at).to(tl.float32) - middle) * tl.sum(inputs, 2)
            total += sums if scales is None else sums * tl.load(scales + at).to(tl.float32)
    _write(tl.sum(total, 1), bias, residual, y, tl.full((ROWS,), 0, tl.int32), n, 1, W.rows)


@triton.jit(do_not_specialize=["M"])
def gemm(
    x, data, scales, zeros, bias, residual, y, M, W: tl.constexpr, TOKENS: tl.constexpr, ROWS: tl.constexpr
):
    """With splits along the grid's second axis, y is float32 [splits, M, N], for `add_splits`.

    The weight is the product's left side, which tensor cores take from registers.
    """
    m, n, first, last = _place(M, W.slabs, TOKENS, ROWS)
    j = tl.arange(0, W.width)
    x += tl.minimum(m, M - 1).to(tl.int64)[None, :] * W.columns
    total = tl.full((ROWS, TOKENS), 0, tl.float32)
    for slab in range(first, last):
        words = tl.load(data + (slab * W.padded + n[:, None]).to(tl.int64) * W.width + j[None, :])
        base = slab * (W.planes * W.width)
        for plane in tl.static_range(tl.constexpr(W.planes)):
            k = base + plane * W.width + j[:, None]
            a = tl.load(x + k) if W.columns % (W.planes * W.width) == 0 else tl.load(x + k, k < W.columns, 0)
            w = _plane(words, scales, zeros, n[:, None], base, j[None, :], plane, W)
            total = tl.dot(w.to(a.dtype), a, total, input_precision="ieee")  # float32 is not cut to TF32
    y += tl.program_id(1).to(tl.int64) * M * W.rows
    _write(total, bias, residual, y, m[None, :], n[:, None], M, W.rows)


@triton.jit(do_not_specialize=["M"])
def byte_gemm(
    x,  # bytes [M, slabs * 64] from `round_tokens`, in the order of a slab's bytes
    x_scales,
    data,  # as bytes
    scales,
    bias,
    residual,
    y,
    M,
    W: tl.constexpr,
    TOKENS: tl.constexpr,
    ROWS: tl.constexpr,
    HAS_FP8: tl.constexpr,
):
    """int8 by int8, or FP8 by FP8. Without FP8 arithmetic both sides go through fp16, which is exact."""
    m, n, first, last = _place(M, W.slabs, TOKENS, ROWS)
    j, token = tl.arange(0, 64), tl.minimum(m, M - 1)
    x += token.to(tl.int64)[None, :] * (W.slabs * 64)
    total = tl.full((ROWS, TOKENS), 0, tl.float32 if W.fp8 else tl.int32)
    for slab in range(first, last):
        w = tl.load(data + (slab * W.padded + n[:, None]).to(tl.int64) * 64 + j[None, :])
        a = tl.load(x + slab * 64 + j[:, None])
        if not W.fp8:
            total = tl.dot(w, a, total, out_dtype=tl.int32)
        elif HAS_FP8:  # Hopper's own FP8 sums are short of float32's precision, so each is kept short
            w8, a8 = w.to(tl.float8e4nv, bitcast=True), a.to(tl.float8e4nv, bitcast=True)
            total = tl.dot(w8, a8, total, max_num_imprecise_acc=64)
        else:
            total = tl.dot(from_e4m3(w), from_e4m3(a), total)
    gain: tl.constexpr = 65536.0 if W.fp8 and not HAS_FP8 else 1.0
    factors = tl.load(scales + n).to(tl.float32)[:, None] * gain * tl.load(x_scales + token)[None, :]
    y += tl.program_id(1).to(tl.int64) * M * W.rows
    _write(total.to(tl.float32) * factors, bias, residual, y, m[None, :], n[:, None], M, W.rows)


@triton.jit(do_not_specialize=["M", "splits"])
def add_splits(parts, bias, residual, y, M, splits, N: tl.constexpr, BLOCK: tl.constexpr):
    """In order, since atomic sums would differ from run to run."""
    m, n = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.full((BLOCK,), 0, tl.float32)
    for split in tl.range(splits, loop_unroll_factor=4):
        total += tl.load(parts + (split * M + m).to(tl.int64) * N + n, n < N, 0)
    # The mask compares vectors, since Triton 3.9's interpreter turns a compared scalar into an integer.
    _write(total, bias, residual, y, tl.broadcast_to(m, n.shape), n, M, N)


@triton.jit
def read_rows(ids, data, scales, zeros, y, W: tl.constexpr):
    token, slab, j = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.arange(0, W.width)
    n = tl.minimum(tl.maximum(tl.load(ids + token), 0), W.rows - 1)
    words, base = tl.load(data + (slab * W.padded + n) * W.width + j), slab * (W.planes * W.width)
    for plane in tl.static_range(tl.constexpr(W.planes)):
        k, values = base + plane * W.width + j, _plane(words, scales, zeros, n, base, j, plane, W)
        tl.store(y + token * W.columns + k, values.to(y.dtype.element_ty), k < W.columns)
