# mypy: allow-untyped-defs
"""Triton helpers that order one program's accesses to memory after those of other programs."""

import triton
import triton.language as tl

# Inline code must have a result, which this leaves unset.
_WAIT_AND_RELEASE = tl.constexpr("griddepcontrol.wait;\ngriddepcontrol.launch_dependents; // $0")


@triton.jit
def follow_previous(DEPENDENT: tl.constexpr):
    """Wait until the launch ahead has ended and its stores can be seen. Then let the next one begin.

    This is the first statement of each kernel that has the parameter DEPENDENT, which `Launch` sets. Every
    program waits, so the end of this launch implies the end of all before it.
    """
    if DEPENDENT:
        tl.inline_asm_elementwise(_WAIT_AND_RELEASE, "=r", [], dtype=tl.int32, is_pure=False, pack=1)


@triton.jit
def arrives_last(counter, expected):
    """Count this program in, and say whether it is the last of `expected`. No program waits for another.

    The last one may then read all that the others stored before they came here. The counter must be zero at
    the launch, and is zero again after it.

    One thread does the atomic addition. The first barrier puts the other threads' stores before its release,
    and the second puts their loads after its acquire.
    """
    tl.debug_barrier()
    is_last = tl.atomic_add(counter, 1, sem="acq_rel", scope="gpu") == expected - 1
    tl.debug_barrier()
    if is_last:
        tl.store(counter, 0)
    return is_last


@triton.jit
def load_from_others(pointers, mask, other):
    """Load what other programs of this launch have stored. They share only the L2 cache with this one."""
    return tl.load(pointers, mask=mask, other=other, cache_modifier=".cg")
