"""The tensor-wide scales that linears must share, because a server multiplies them as one matrix."""

from collections.abc import MutableMapping

import torch
from torch import Tensor

_FUSED = (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"))
_SHARED = ("weight_scale_2", "input_scale")


def share_fused_scales(tensors: MutableMapping[str, Tensor]) -> None:
    """Give each fused group among a block's encoded tensors the largest of its members' scales.

    Both kinds of scale only bound a range that is rounded to FP8 at run time, so no weight changes.
    """
    groups: dict[tuple[str, tuple[str, ...], str], list[str]] = {}
    for name in tensors:
        module, _, kind = name.rpartition(".")
        parent, _, linear = module.rpartition(".")
        for members in _FUSED:
            if kind in _SHARED and linear in members:
                groups.setdefault((parent, members, kind), []).append(name)
    for names in groups.values():
        largest = torch.stack([tensors[name] for name in names]).amax(dim=0)
        for name in names:
            tensors[name] = largest.clone()  # safetensors refuses tensors that share memory.
