# mypy: allow-untyped-defs
"""Triton helpers that order one program's accesses to memory after those of other programs."""

import triton
import triton.language as tl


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
