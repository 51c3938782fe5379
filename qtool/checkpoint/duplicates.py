"""Telling a second copy of some weights from the weights of another save."""

from collections.abc import Mapping

import torch
from torch import Tensor

from qtool.checkpoint import previews
from qtool.formats.stored import FLOATS, Stored


def same_weights(first: Mapping[str, Stored], second: Mapping[str, Stored]) -> bool:
    """Return whether the tensors that both have agree. One save may leave out a tied head, or buffers."""
    # In this order, each file is opened once.
    shared = sorted(first.keys() & second.keys(), key=lambda name: second[name].file)
    return bool(shared) and all(same_tensor(first[name], second[name]) for name in shared)


def same_tensor(first: Stored, second: Stored) -> bool:
    """Compare the first, middle and last rows, at the precision of the narrower tensor."""
    if first.shape != second.shape:
        return False
    if previews.is_placeholder(first.file):  # The real files are opened and compared later.
        return True
    if len(first.shape) < 2:
        spans = [slice(None)]
    else:
        height = first.shape[0]
        spans = [slice(row, row + 1) for row in (0, height // 2, height - 1)]
    narrow_dtypes = [FLOATS[stored.dtype] for stored in (first, second) if stored.dtype in ("F16", "BF16")]

    def rounded(stored: Stored, rows: slice) -> Tensor:
        values = stored.read(torch.float32, rows)
        for dtype in narrow_dtypes:
            values = values.to(dtype)
        return values

    return all(rounded(first, rows).equal(rounded(second, rows)) for rows in spans)
