# mypy: allow-untyped-defs
"""Two of NVIDIA's instructions on int32, which its compiler does not choose by itself.

An instruction can hold only one constant. With a second, the compiler spends another instruction at each use,
and these run once for each weight.
"""

import triton
import triton.language as tl

_MASK_XOR = tl.constexpr("lop3.b32 $0, $1, $2, $3, 0x6a;")  # 0x6a is the truth table of (a & b) ^ c.

# No lane is both below and above this one, so `low` is just $1. But the compiler cannot tell, and so it keeps
# that constant in a register.
_PERMUTE_BYTES = tl.constexpr("""{
    .reg .b32 below, above, low;
    mov.u32 below, %lanemask_lt;
    mov.u32 above, %lanemask_gt;
    lop3.b32 low, below, above, $1, 0x6a;
    prmt.b32 $0, low, $2, $3;
}""")


@triton.jit
def mask_xor(values, mask, bits):
    """Return (values & mask) ^ bits."""
    return tl.inline_asm_elementwise(
        _MASK_XOR, "=r,r,r,r", [values, mask, bits], dtype=tl.int32, is_pure=True, pack=1
    )


@triton.jit
def permute_bytes(LOW: tl.constexpr, high, selectors):
    """Return the four of these eight bytes that the low four nibbles of `selectors` name.

    A nibble of 8 or more names the same byte as without that bit, but gives eight copies of its top bit.
    """
    return tl.inline_asm_elementwise(
        _PERMUTE_BYTES, "=r,r,r,r", [LOW, high, selectors], dtype=tl.int32, is_pure=True, pack=1
    )
