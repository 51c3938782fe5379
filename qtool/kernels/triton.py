"""The fused int4 product for GPUs. Triton is imported only when a product runs."""

import importlib.util
import os
import shutil
from typing import NamedTuple

import torch
from torch import Tensor

from qtool.kernels import reference
from qtool.kernels.base import Packed
from qtool.spec import Scheme
from qtool.weight import Weight

NAME = "triton"
WORD = 8  # codes in an int32


class Tile(NamedTuple):
    """What one program computes, and how it is launched."""

    tokens: int
    rows: int
    depth: int
    warps: int
    stages: int


# Few tokens are bound by reading the weights, and want many narrow programs. Many tokens want to
# reuse each unpacked tile. 16 tokens are the least that a tensor core takes.
TILES = (Tile(16, 32, 128, 4, 3), Tile(64, 64, 64, 4, 3), Tile(128, 64, 32, 8, 3))


def supports(scheme: Scheme | None, columns: int, device: torch.device) -> str | None:
    if scheme is None or scheme.bits != 4:
        return f"The Triton kernel multiplies only int4 weights, not {scheme or 'float'}."
    if scheme.activations:
        return f"The Triton kernel does not round activations, which {scheme} asks for."
    group = scheme.group(columns)
    if group % WORD and group != columns:
        return f"The Triton kernel needs a group size that is a multiple of {WORD}, not {group}."
    if importlib.util.find_spec("triton") is None:
        return "Triton is not installed. Run: pip install triton"
    if device.type == "cpu":
        return None if os.environ.get("TRITON_INTERPRET") == "1" else "The Triton kernel needs a GPU."
    if device.type == "cuda" and (found := torch.cuda.get_device_capability(device)) < (8, 0):
        return f"Triton needs compute capability 8.0, and this GPU has {found[0]}.{found[1]}."
    if not any(map(shutil.which, [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"])):
        return "Triton needs a C compiler for its launcher. Install gcc or clang, or set CC to one."
    return None


def pack(weight: Weight) -> Packed:
    w = reference.pack(weight)
    w.scales, w.zeros = _contiguous(w.scales), _contiguous(w.zeros)
    return w


def _contiguous(x: Tensor | None) -> Tensor | None:
    return None if x is None else x.contiguous()


def choose_tile(tokens: int) -> Tile:
    return next((tile for tile in TILES if tokens <= tile.tokens), TILES[-1])


def matmul(x: Tensor, w: Packed, bias: Tensor | None, residual: Tensor | None) -> Tensor:
    from qtool.kernels.triton_int4 import int4_matmul

    tokens = len(x)
    # The kernel takes bare pointers, so a wrong shape would be read out of bounds.
    for given, shape in ((x, (tokens, w.columns)), (bias, (w.rows,)), (residual, (tokens, w.rows))):
        if given is not None and given.shape != shape:
            raise ValueError(f"expected a tensor of shape {shape}, not {tuple(given.shape)}")
    assert w.scheme is not None
    y = x.new_empty(tokens, w.rows)
    tile = choose_tile(tokens)
    programs = -(-tokens // tile.tokens) * -(-w.rows // tile.rows)
    with torch.accelerator.device_index(x.device.index):  # Triton launches on the current device
        int4_matmul[(programs,)](
            *(x.contiguous(), w.data, w.scales, w.zeros, _contiguous(bias), _contiguous(residual), y),
            *(tokens, w.rows, w.columns, w.scheme.group(w.columns), tile.tokens, tile.rows, tile.depth),
            num_warps=tile.warps,
            num_stages=tile.stages,
        )
    return y


rows = reference.rows
