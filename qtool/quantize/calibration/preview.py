"""A preview: a group's inputs in the float model, on the first few sequences, before its producer is solved.

A row on some grids, such as FP4, cannot be divided once it is rounded. So the channel scales that such a
linear is to absorb are chosen from a preview, and folded while it is still float.
"""

from bisect import bisect_left
from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor

_TOKENS = 8192  # Channel scales need little more than each channel's mean square.
_LARGEST_NORM_OVER_MEDIAN = 8


def previewed(sequences: Sequence[list[int]], ranks: int) -> int:
    """Return how many of this rank's sequences a preview runs, from the first."""
    ends = list(accumulate(map(len, sequences)))
    return min(bisect_left(ends, _TOKENS / ranks) + 1, len(sequences))


def capped_importance(x: Tensor) -> Tensor:
    """Return an `importance` [tokens, 1] under which no massive activation outweighs all the rest."""
    norms = torch.linalg.vector_norm(x, dim=1, keepdim=True)
    largest = _LARGEST_NORM_OVER_MEDIAN * norms.median()
    return (largest / norms).where((norms > largest) & (largest > 0), 1)
