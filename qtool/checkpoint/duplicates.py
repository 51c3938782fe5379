"""Telling a second copy of some weights from the weights of another save."""

from collections.abc import Mapping

import torch

from qtool.checkpoint import previews
from qtool.formats.stored import FLOATS, Stored


def same_weights(first: Mapping[str, Stored], second: Mapping[str, Stored]) -> bool:
    """Whether the tensors that both have agree. One format may leave out a tied head, or some buffers."""
    shared = sorted(first.keys() & second.keys(), key=lambda name: second[name].file)
    return bool(shared) and all(same_tensor(first[name], second[name]) for name in shared)


def same_tensor(first: Stored, second: Stored) -> bool:
    """Compares three rows, at the precision of the narrower one."""
    if first.shape != second.shape:
        return False
    if previews.is_placeholder(first.file):  # The real files are opened and compared later.
        return True
    if len(first.shape) < 2:
        spans = [slice(None)]
    else:
        height = first.shape[0]
        spans = [slice(row, row + 1) for row in (0, height // 2, height - 1)]
    narrow = [FLOATS[each.dtype] for each in (first, second) if each.dtype in ("F16", "BF16")]
    for rows in spans:
        values = [first.read(torch.float32, rows), second.read(torch.float32, rows)]
        for dtype in narrow:
            values = [each.to(dtype) for each in values]
        if not values[0].equal(values[1]):
            return False
    return True
