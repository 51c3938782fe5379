"""The CUDA int4 product. gpu/csrc/layout.h describes what is packed here."""

from collections.abc import Collection

import torch
from torch import Tensor
from torch.nn import functional as F

from qtool.kernels.gpu import nvcc
from qtool.kernels.gpu.launch import Launch, ceil_div, processors
from qtool.kernels.interface import Packed, check_shapes
from qtool.numerics.weight import QuantizedWeight, Weight
from qtool.spec import Scheme
from qtool.spec.grids import INTEGER

NAME = "cuda"
GRIDS = (INTEGER,)
STRIP, UNIT, WARPS = 64, 32, 4
# By a tile's tokens: its strips, and the blocks that a multiprocessor's registers hold, as in int4.cu.
SHAPES = {8: (1, 4), 16: (1, 4), 32: (2, 3), 64: (4, 2)}
REGIMES = (1, *SHAPES)
_LEAST_STEPS = 4  # of a stripe, which with fewer would not fill its pipeline


def missing(device: torch.device) -> str | None:
    if device.type != "cuda" or torch.version.hip:
        return "The CUDA kernel needs an NVIDIA GPU."
    if (found := nvcc.capability(device)) < 80:
        return f"The CUDA kernel needs compute capability 8.0, and this GPU has {found / 10}."
    return None


def is_for(scheme: Scheme | None) -> bool:
    """Whether it is the kernel of choice, so that using another is worth a notice."""
    if scheme is None or scheme.type not in GRIDS:
        return False
    return scheme.bits == 4 and not scheme.activations and not torch.version.hip


def supports(
    scheme: Scheme | None, columns: int, device: torch.device, dtypes: Collection[torch.dtype] = ()
) -> str | None:
    if scheme is None or not is_for(scheme):
        return "The CUDA kernel multiplies only int4 weights by floats, on NVIDIA's GPUs."
    if scheme.group(columns) % UNIT:
        return f"The CUDA kernel needs groups of a multiple of {UNIT}, not {scheme.group(columns)}."
    if len(set(dtypes)) > 1 or torch.float32 in dtypes:
        return "The CUDA kernel needs scales and activations that are both fp16 or both bf16."
    return missing(device)


def _nibbles(values: Tensor) -> Tensor:
    pairs = values.reshape(-1, 2)
    return (pairs[:, 0] | pairs[:, 1] << 4).view(torch.int32)


def pack(weight: Weight) -> Packed:
    assert isinstance(weight, QuantizedWeight)

    def strips(matrix: Tensor) -> Tensor:
        """[strip, tile, upper, lane / 4, column]"""
        return F.pad(matrix, (0, 0, 0, -len(matrix) % STRIP)).unflatten(0, (-1, 4, 2, 8))

    def by_group(matrix: Tensor) -> Tensor:
        return strips(matrix).permute(0, 4, 3, 1, 2).contiguous()

    codes = strips(weight.codes).unflatten(4, (-1, 4, 2, 2, 2))  # unit, lane % 4, half, pair, element
    data = _nibbles(codes.permute(0, 4, 6, 3, 5, 1, 8, 7, 2))
    zeros = None if weight.zeros is None else _nibbles(by_group(weight.zeros))
    packed = Packed(weight, data, by_group(weight.scales), zeros)
    packed.counters = data.new_zeros(
        _most_blocks(data.device, min(SHAPES))
    )  # each launch leaves them at zero
    return packed


def _most_blocks(device: torch.device, tokens: int) -> int:
    """As many as run at once. A second wave would leave part of the GPU idle."""
    strips, resident = SHAPES[tokens]
    if device.type == "cuda":  # sm_86 and sm_89 run out of shared memory first
        used = (
            4 * (WARPS * 1184 + WARPS // strips * tokens * 64) + 1024
        )  # four stages, and the driver's share
        resident = min(
            resident, torch.cuda.get_device_properties(device).shared_memory_per_multiprocessor // used
        )
    return max(1, processors(device) * resident)


def _constants(w: Packed, tokens: int, dtype: torch.dtype) -> dict[str, int]:
    assert w.scheme is not None and w.scales is not None
    if w.scales.dtype != dtype:
        raise ValueError(f"expected activations in {w.scales.dtype}, not {dtype}")
    form = {"BF16": dtype == torch.bfloat16, "ZEROS": w.zeros is not None, "GROUP": w.scheme.groupsize or 0}
    return {"TOKENS": tokens, **form}


def matmul(x: Tensor, w: Packed, bias: Tensor | None, residual: Tensor | None) -> Tensor:
    x, bias, residual = check_shapes(x, w, bias, residual)
    if x.storage_offset() * x.itemsize % 16:
        x = x.clone()
    tokens = next((size for size in SHAPES if len(x) <= size), max(SHAPES))
    strips = SHAPES[tokens][0]
    tiles = ceil_div(len(x), tokens) * ceil_div(w.rows, strips * STRIP)
    steps = tiles * ceil_div(w.columns, UNIT * WARPS // strips)
    blocks = min(_most_blocks(w.data.device, tokens), ceil_div(steps, _LEAST_STEPS))
    counters = w.counters
    assert isinstance(counters, Tensor)
    y, parts = (
        x.new_empty(len(x), w.rows),
        x.new_empty(blocks, 2, tokens, strips * STRIP, dtype=torch.float32),
    )
    arguments = x, w.data, w.scales, w.zeros, bias, residual, y, parts, counters, len(x), w.rows, w.columns
    Launch("cuda.int4_matmul", (blocks,), arguments, _constants(w, tokens, x.dtype), WARPS)()
    return y


def rows(ids: Tensor, w: Packed, dtype: torch.dtype) -> Tensor:
    y = ids.new_empty(ids.numel(), w.columns, dtype=dtype)
    arguments = ids.contiguous(), w.data, w.scales, w.zeros, y, w.rows, w.columns
    grid = len(y), ceil_div(w.columns, 32 * WARPS)
    Launch("cuda.int4_rows", grid, arguments, _constants(w, min(SHAPES), dtype), WARPS)()
    return y
