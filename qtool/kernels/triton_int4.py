# mypy: allow-untyped-defs
"""y = x W' + bias + residual, where W is int4 and is widened one tile at a time, on the chip."""

import triton
import triton.language as tl


@triton.jit(do_not_specialize=["M"])
def int4_matmul(
    x,  # [M, K]
    data,  # int32 [N, ceil(K / 8)], lowest nibble first
    scales,  # [N, K / GROUP]
    zeros,  # uint8 [N, K / GROUP], or None when symmetric
    bias,  # [N], or None
    residual,  # [M, N], or None
    y,  # [M, N]
    M,
    N,
    K: tl.constexpr,
    GROUP: tl.constexpr,  # K, or a multiple of 8, so that a word's codes share a scale
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
):
    # Neighbouring programs share their weights, which then come from L2. The grid has one axis because
    # CUDA's others end at 65,535. All offsets derive from this id, and so are 64-bit.
    program = tl.program_id(0).to(tl.int64)
    tiles_m = (M + BLOCK_M - 1) // BLOCK_M
    m = program % tiles_m * BLOCK_M + tl.arange(0, BLOCK_M)
    n = program // tiles_m * BLOCK_N + tl.arange(0, BLOCK_N)
    has_m, has_n = m < M, n < N
    shifts = 4 * tl.arange(0, 8)

    total = tl.full((BLOCK_M, BLOCK_N), 0, tl.float32)
    for start in range(0, K, BLOCK_K):
        k = start + tl.arange(0, BLOCK_K)
        a = tl.load(x + (m[:, None] * K + k[None, :]), has_m[:, None] & (k < K)[None, :], 0)

        word = start // 8 + tl.arange(0, BLOCK_K // 8)
        inside = has_n[:, None] & (word * 8 < K)[None, :]
        group = n[:, None] * (K // GROUP) + (word * 8 // GROUP)[None, :]
        words = tl.load(data + (n[:, None] * ((K + 7) // 8) + word[None, :]), inside, 0)
        codes = (words[:, :, None] >> shifts[None, None, :]) & 15
        if zeros is None:
            codes -= 8
        else:
            codes -= tl.load(zeros + group, inside, 0).to(tl.int32)[:, :, None]
        w = codes.to(tl.float32) * tl.load(scales + group, inside, 0).to(tl.float32)[:, :, None]
        w = tl.reshape(w.to(a.dtype), (BLOCK_N, BLOCK_K))
        total = tl.dot(a, tl.trans(w), total, input_precision="ieee")  # float32 is not cut to TF32

    at, inside_y = m[:, None] * N + n[None, :], has_m[:, None] & has_n[None, :]
    if bias is not None:
        total += tl.load(bias + n, has_n, 0).to(tl.float32)[None, :]
    if residual is not None:
        total += tl.load(residual + at, inside_y, 0).to(tl.float32)
    tl.store(y + at, total.to(y.dtype.element_ty), inside_y)
