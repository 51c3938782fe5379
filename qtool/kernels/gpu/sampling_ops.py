"""Drawing tokens on a GPU, as three launches of the Triton kernels in sampling.py.

The launches are the same for all settings, which they read on the device. So one graph serves every request.
"""

import struct
from typing import NamedTuple

import torch
from torch import Tensor

from qtool.kernels.gpu.launch import MAX_REGISTERS, Launch, next_power_of_two
from qtool.kernels.sizes import ceil_div

NOT_FINITE = -1
"""This stands in the place of a token whose logits were not finite."""

_SEGMENT_SIZE = 1024
_BINS = 1 << 16
_SUMS = 3


class Draw(NamedTuple):
    """How one row's token is drawn. The defaults take the likeliest."""

    candidates: int = 1
    """Only the ids below this are drawn."""
    top_k: int = 0
    temperature: float = 0.0
    top_p: float = 1.0
    min_p: float = 0.0
    uniform: float = 0.0
    """The random number, from 0 up to 1."""

    @property
    def is_ranked(self) -> bool:
        return self.temperature > 0 and (self.top_k > 0 or self.top_p < 1)

    def encode(self) -> tuple[int, ...]:
        """Return the fields as int64, with each float as its bits. There, a top-k of 0 means no ranking."""
        top_k = min(self.top_k or self.candidates, self.candidates) if self.is_ranked else 0
        floats = struct.pack("<4d", self.temperature, self.top_p, self.min_p, self.uniform)
        return self.candidates, top_k, *struct.unpack("<4q", floats)


DRAW_FIELDS = len(Draw._fields)


def can_rank(dtype: torch.dtype) -> bool:
    """Say whether top-k and top-p can be applied to such logits. A float32 has too many values to count."""
    return dtype.itemsize == 2


def new_histogram(rows: int, dtype: torch.dtype, device: torch.device) -> Tensor | None:
    """Return the counters that `draw_tokens` needs for logits of this dtype. It leaves them at zero."""
    return torch.zeros(rows, _BINS, dtype=torch.int32, device=device) if can_rank(dtype) else None


def draw_tokens(logits: Tensor, draws: Tensor, *, histogram: Tensor | None, next_ids: Tensor) -> Tensor:
    """Return a token for each row of logits, or NOT_FINITE. `draws` holds each row's encoded `Draw`.

    `next_ids` gets the tokens too, but always valid ones, so that a step can run on them unchecked.
    """
    rows, width = logits.shape
    # A kernel gets bare pointers, so it would read a tensor of the wrong shape out of bounds.
    if draws.shape != (rows * DRAW_FIELDS,) or next_ids.shape != (rows,) or not logits.is_contiguous():
        raise ValueError(f"expected contiguous logits, and a draw and a next id for each of {rows} rows")
    chunks = ceil_div(width, _SEGMENT_SIZE)
    bin_segments = 0 if histogram is None else _BINS // _SEGMENT_SIZE
    segments = next_power_of_two(max(chunks, bin_segments, 2))
    maxima = logits.new_empty(rows, chunks, dtype=torch.float32)
    best_ids = logits.new_empty(rows, chunks, dtype=torch.int32)
    bin_counts = None if histogram is None else logits.new_empty(rows, _BINS, dtype=torch.int32)
    sums = logits.new_empty(rows, _SUMS, segments, dtype=torch.float64)
    tokens = logits.new_empty(rows, dtype=torch.int64)
    sizes = {"WIDTH": width, "SIZE": _SEGMENT_SIZE}
    counts = {"CHUNKS": chunks, "SEGMENTS": segments}

    Launch(
        "sampling.scan_chunks",
        grid=(chunks, rows),
        arguments=(logits, draws, maxima, best_ids, histogram),
        constants=sizes,
    ).run()
    Launch(
        "sampling.sum_segments",
        grid=(segments, rows),
        arguments=(logits, draws, maxima, histogram, bin_counts, sums),
        constants=sizes | counts,
    ).run()
    Launch(
        "sampling.choose",
        grid=(rows,),
        arguments=(logits, draws, maxima, best_ids, bin_counts, sums, tokens, next_ids),
        constants=sizes | counts,
        warps=8,
        max_registers=MAX_REGISTERS,
    ).run()
    return tokens
