"""The size of a sliding window's KV cache, which is a ring. This module does not import torch.

Position p lies in row p % rows, so each new token overwrites one that has long left the window.
"""

RING_SLACK = 512
"""A ring has at least this many rows beyond its window. Attention stores a call's keys before it reads any,
so a call may have this many tokens. A sequence can also go back by this many for free."""

_ROW_MULTIPLE = 256  # The kernels read the positions in segments of up to this many, none of which may wrap.


def ring_positions(window: int, capacity: int) -> int:
    """Return the rows of a layer's KV cache. With `capacity` of them it is no ring, and never wraps.

    A ring may get a snapshot of its own size. So a window of half the capacity or more would save nothing.
    """
    rounded_window = window + -window % _ROW_MULTIPLE
    if not window or 2 * rounded_window >= capacity:
        return capacity
    return min(capacity, rounded_window + RING_SLACK)
