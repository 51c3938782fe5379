"""The CUDA kernel, for 4-bit weights on NVIDIA's GPUs: launches the programs of csrc/int4/.

cuda_layout.py packs the weights, and cuda_tiles.py chooses the tiles.
"""

from collections.abc import Collection

import torch
from torch import Tensor

from qtool.kernels.gpu import cuda_layout, cuda_tiles, driver, expert_ops, triton_kernel
from qtool.kernels.gpu.activation_ops import quantize_activations
from qtool.kernels.gpu.cuda_layout import CHUNK_COLUMNS, GRIDS, LANE_ROWS
from qtool.kernels.gpu.cuda_tiles import SHORT_STEP, TILES, WARPS, Tile
from qtool.kernels.gpu.launch import (
    WARP_SIZE,
    Launch,
    is_aligned,
    is_nvidia,
    new_arrivals,
    starts_early,
)
from qtool.kernels.interface import (
    GatedActivation,
    InputNorm,
    Routes,
    check_fusions,
    check_shapes,
    output_width,
    uses_gelu,
)
from qtool.kernels.packed import Packed, PackedExperts
from qtool.kernels.sizes import ceil_div
from qtool.numerics.weight import QuantizedWeight, Weight
from qtool.spec import Scheme

NAME = "cuda"
REGIMES = tuple(tile.tokens for tile in TILES)


def missing(device: torch.device) -> str | None:
    """Say why the kernel cannot run on a device, if it cannot."""
    if not is_nvidia(device):
        return "The CUDA kernel needs an NVIDIA GPU."
    capability = driver.capability(device)
    if capability < 80:
        return f"The CUDA kernel needs compute capability 8.0, and this GPU has {capability / 10}."
    return None


def is_for(scheme: Scheme | None) -> bool:
    """Say whether this is the kernel of choice for a scheme, so that using another is worth a notice."""
    if scheme is None or scheme.type not in GRIDS:
        return False
    return scheme.bits == 4 and not torch.version.hip


def supports(
    scheme: Scheme | None, columns: int, device: torch.device, dtypes: Collection[torch.dtype] = ()
) -> str | None:
    if scheme is None or not is_for(scheme):
        return "The CUDA kernel multiplies only int4, IQ4 and FP4 weights, on NVIDIA's GPUs."
    if scheme.grid_info.has_float_scales and scheme.group(columns) % CHUNK_COLUMNS:
        return f"The CUDA kernel needs groups of a multiple of {CHUNK_COLUMNS}, not {scheme.group(columns)}."
    wider_than_bytes = {dtype for dtype in dtypes if dtype.itemsize > 1}
    if len(wider_than_bytes) > 1 or torch.float32 in dtypes:
        return "The CUDA kernel needs scales and activations that are both fp16 or both bf16."
    # A Triton kernel rounds the activations.
    return missing(device) or (triton_kernel.missing(device) if scheme.activations else None)


def pack(weight: Weight) -> Packed:
    assert isinstance(weight, QuantizedWeight)
    packed = cuda_layout.pack(weight)
    # As the last launch of packing, this ends the others before a dependent launch can fetch the weights.
    packed.arrivals = new_arrivals(packed.data.device)
    return packed


def fuses_norm(w: Packed, tokens: int) -> bool:
    return tokens <= SHORT_STEP and not (w.scheme and w.scheme.activations)


def fuses_gate(scheme: Scheme | None) -> bool:
    return True


def _aligned(tensor: Tensor | None) -> Tensor | None:
    return tensor if tensor is None or is_aligned(tensor) else tensor.clone()


def _product_macros(
    w: Packed | PackedExperts,
    tile: Tile,
    *,
    x: Tensor,
    y: Tensor,
    has_norm: bool,
    gate: GatedActivation | None,
) -> dict[str, int]:
    device = w.data.device
    return {
        **cuda_layout.macros_of(w, x.dtype),
        **cuda_tiles.macros_of(tile, device),
        "EXPERTS": isinstance(w, PackedExperts),
        "NORM": has_norm,
        "GATE": 0 if gate is None else 1 + uses_gelu(gate),
        "FLOAT_OUTPUT": y.dtype == torch.float32,
        "WHOLE_QUADS": w.rows % LANE_ROWS == 0,
        "DEPENDENT": starts_early(device),
    }


def matmul(
    x: Tensor,
    w: Packed,
    bias: Tensor | None,
    residual: Tensor | None,
    *,
    norm: InputNorm | None = None,
    gate: GatedActivation | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    x, bias, residual = check_shapes(x, w, bias, residual)
    check_fusions(x, w, residual=residual, norm=norm, gate=gate)
    tokens = len(x)
    if norm and not fuses_norm(w, tokens):
        raise ValueError(f"a norm cannot be fused for {tokens} tokens of {w.scheme}")
    if out_dtype not in (None, x.dtype) and (out_dtype != torch.float32 or gate):
        raise ValueError(f"a product of {x.dtype} cannot give {out_dtype}")
    x, _ = quantize_activations(x, w)
    device = w.data.device
    tile = cuda_tiles.tile_for(tokens, w.rows, device)
    division = cuda_tiles.divide(tile, tokens=tokens, rows=w.rows, columns=w.columns, device=device)

    y = x.new_empty(tokens, output_width(w, gate), dtype=out_dtype)
    partials = None
    if division.shares_tiles:
        partials = x.new_empty(division.blocks, 2, tile.padded_tokens, tile.rows, dtype=torch.float32)
    macros = _product_macros(w, tile, x=x, y=y, has_norm=norm is not None, gate=gate)
    Launch(
        "cuda.matmul",
        grid=(division.blocks,),
        arguments=(
            _aligned(x),
            *cuda_layout.tensors_of(w),
            _aligned(norm.weight) if norm else None,
            _aligned(bias),
            _aligned(residual),
            y,
            partials,
            w.arrivals if division.shares_tiles else None,
            tokens,
            w.rows,
            w.columns,
            float(norm.eps) if norm else 0.0,
        ),
        constants=macros,
        warps=WARPS,
        dependent=bool(macros["DEPENDENT"]),
    ).run()
    return y


def matmul_experts(
    x: Tensor, w: PackedExperts, bias: Tensor | None, routes: Routes, *, gate: GatedActivation | None = None
) -> Tensor:
    choices = routes.ids.numel()
    # A kernel gets bare pointers, so it would read a tensor of the wrong shape out of bounds.
    if x.shape not in ((len(routes.ids), w.columns), (choices, w.columns)):
        raise ValueError(f"x has the shape {tuple(x.shape)}, which its routes or experts do not fit")
    if bias is not None and (bias.shape != (w.count, w.rows) or bias.dtype != x.dtype):
        raise ValueError(f"expected a bias in {x.dtype} of shape {(w.count, w.rows)}")
    if gate and w.rows % 2:
        raise ValueError(f"a gate needs an even number of rows, not {w.rows}")

    x, _ = quantize_activations(x.contiguous(), w, None if w.input_scale is None else routes.ids)
    order = None
    starts = None
    if expert_ops.is_worth_grouping(routes.ids, w.count):
        order, starts = routes.grouping or expert_ops.group_choices(routes.ids, w.count)
        tile = cuda_tiles.tile_for_grouped_choices(choices, w.count)
        choice_tiles = choices // tile.tokens + w.count
    else:
        tile = cuda_tiles.tile_for_lone_choices(choices, w.rows, w.data.device)
        choice_tiles = choices
    y = x.new_empty(choices, output_width(w, gate))
    macros = _product_macros(w, tile, x=x, y=y, has_norm=False, gate=gate)
    Launch(
        "cuda.matmul_experts",
        grid=(ceil_div(w.rows, tile.rows), choice_tiles),
        arguments=(
            _aligned(x),
            *cuda_layout.tensors_of(w),
            None if bias is None else _aligned(bias.contiguous()),
            routes.ids,
            order,
            starts,
            y,
            w.count,
            choices // len(x),
            w.rows,
            w.columns,
        ),
        constants=macros,
        warps=WARPS,
        dependent=bool(macros["DEPENDENT"]),
    ).run()
    return y


def read_rows(ids: Tensor, w: Packed, dtype: torch.dtype) -> Tensor:
    y = ids.new_empty(ids.numel(), w.columns, dtype=dtype)
    dependent = starts_early(w.data.device)
    Launch(
        "cuda.read_rows",
        grid=(len(y), ceil_div(w.columns, WARP_SIZE * WARPS)),
        arguments=(ids.contiguous(), *cuda_layout.tensors_of(w), y, w.rows, w.columns),
        constants={**cuda_layout.macros_of(w, dtype), "DEPENDENT": dependent},
        warps=WARPS,
        dependent=dependent,
    ).run()
    return y
