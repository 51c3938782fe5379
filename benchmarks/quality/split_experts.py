"""Reads a compressed-tensors folder whose experts are separate linears, where transformers cannot.

The `compressed_tensors` library unpacks the codes, and the experts are then fused as transformers holds them.
"""

import re
from pathlib import Path

import torch
from compressed_tensors.compressors.pack_quantized.helpers import unpack_from_int32
from safetensors.torch import load_file
from torch import Tensor

FAMILIES = {"granitemoe"}
BITS = 4


def _dequantize(tensors: dict[str, Tensor], module: str) -> Tensor:
    """Take a packed module's tensors out of `tensors`, and return its weight in float32."""
    shape = torch.Size(tensors.pop(f"{module}.weight_shape").tolist())
    packed = tensors.pop(f"{module}.weight_packed")
    if packed.shape[1] * 32 != shape[1] * BITS:
        raise ValueError(f"{module} does not have {BITS} bits a weight.")
    scales = tensors.pop(f"{module}.weight_scale").float()
    groups = unpack_from_int32(packed, BITS, shape).float().unflatten(1, (scales.shape[1], -1))
    zeros = tensors.pop(f"{module}.weight_zero_point", None)
    if zeros is not None:
        groups -= unpack_from_int32(zeros, BITS, scales.shape, packed_dim=0).unsqueeze(-1)
    return groups.mul_(scales.unsqueeze(-1)).flatten(1)


def _fuse(tensors: dict[str, Tensor], experts: str, linears: list[str]) -> Tensor:
    """Take these linears of every expert out of `tensors`, and return them as [experts, outputs, inputs]."""
    matrices: list[Tensor] = []
    while f"{experts}.{len(matrices)}.{linears[0]}.weight" in tensors:
        parts = [tensors.pop(f"{experts}.{len(matrices)}.{linear}.weight") for linear in linears]
        matrices.append(torch.cat(parts))
    return torch.stack(matrices)


def float_tensors(folder: Path) -> dict[str, Tensor]:
    """Return a state dict. Whatever is not understood stays in it, so that loading reports it."""
    tensors = {}
    for file in sorted(folder.glob("model*.safetensors")):
        tensors |= load_file(file)
    for name in list(tensors):
        if match := re.fullmatch(r"(.+)\.weight_packed", name):
            tensors[f"{match[1]}.weight"] = _dequantize(tensors, match[1])
    for name in list(tensors):
        if match := re.fullmatch(r"(.+\.experts)\.0\.down_proj\.weight", name):
            experts = match[1]
            tensors[f"{experts}.gate_up_proj"] = _fuse(tensors, experts, ["gate_proj", "up_proj"])
            tensors[f"{experts}.down_proj"] = _fuse(tensors, experts, ["down_proj"])
    return tensors
