"""The tensor-wide scales that linears must share, because a server multiplies them as one matrix."""

from collections.abc import Collection, Iterable, MutableMapping

import torch
from torch import Tensor

_SHARED = ("weight_scale_2", "input_scale")


def share_fused_scales(tensors: MutableMapping[str, Tensor], fused: Iterable[Collection[str]]) -> None:
    """Give each group of modules in `fused` the largest of its members' scales among these encoded tensors.

    Both kinds of scale only bound a range that is rounded to FP8 at run time, so no weight changes.
    """
    for modules in fused:
        for kind in _SHARED:
            names = [f"{module}.{kind}" for module in modules if f"{module}.{kind}" in tensors]
            if len(names) < 2:
                continue
            largest = torch.stack([tensors[name] for name in names]).amax(dim=0)
            for name in names:
                tensors[name] = largest.clone()  # safetensors refuses tensors that share memory.
