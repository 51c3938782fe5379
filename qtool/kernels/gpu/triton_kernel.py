"""The Triton kernel, for every grid on any maker's GPU: multiplies by packed weights.

It launches the kernels of matmul.py and expert_matmul.py. layout.py packs the weights, and tile_sizes.py
chooses the tiles.
"""

import importlib.util
import os
import shutil
from collections.abc import Collection

import torch
from torch import Tensor

from qtool.kernels.gpu import expert_ops, tuning
from qtool.kernels.gpu.activation_ops import quantize_activations
from qtool.kernels.gpu.driver import Argument
from qtool.kernels.gpu.launch import (
    MAX_REGISTERS,
    MIN_TILE,
    Launch,
    count_tiles,
    is_nvidia,
    new_arrivals,
    next_power_of_two,
    usable_arrivals,
)
from qtool.kernels.gpu.layout import GRIDS, byte_dtype, layout_of, multiplies_bytes
from qtool.kernels.gpu.layout import pack as pack_layout
from qtool.kernels.gpu.tile_sizes import REGIMES, Tile, count_splits, regime_for, tiles_for
from qtool.kernels.interface import (
    GatedActivation,
    InputNorm,
    Routes,
    check_fusions,
    check_shapes,
    output_width,
)
from qtool.kernels.packed import Packed, PackedExperts
from qtool.kernels.sizes import ceil_div
from qtool.numerics.weight import Weight
from qtool.spec.scheme import Scheme

__all__ = [
    "GRIDS",
    "NAME",
    "REGIMES",
    "fuses_gate",
    "fuses_norm",
    "has_fp8",
    "matmul",
    "matmul_experts",
    "matmul_with_tile",
    "missing",
    "multiplies_bytes",
    "pack",
    "read_rows",
    "supports",
]

NAME = "triton"

_ADD_SPLITS_BLOCK = 512


def missing(device: torch.device) -> str | None:
    """Say why Triton cannot run on a device, if it cannot."""
    if importlib.util.find_spec("triton") is None:
        return "Triton is not installed. Run: pip install triton"
    if device.type == "cpu":
        return None if os.environ.get("TRITON_INTERPRET") == "1" else "The Triton kernel needs a GPU."
    if device.type == "cuda":
        major, minor = torch.cuda.get_device_capability(device)
        if major < 8:
            return f"Triton needs compute capability 8.0, and this GPU has {major}.{minor}."
    compilers = [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]
    if not any(shutil.which(compiler) for compiler in compilers):
        return "Triton needs a C compiler for its launcher. Install gcc or clang, or set CC to one."
    return None


def supports(
    scheme: Scheme | None, columns: int, device: torch.device, dtypes: Collection[torch.dtype] = ()
) -> str | None:
    return missing(device)


def has_fp8(device: torch.device) -> bool:
    """Say whether the device's tensor cores multiply E4M3."""
    return is_nvidia(device) and torch.cuda.get_device_capability(device) >= (8, 9)


def _scale_tensors(w: Packed | PackedExperts) -> tuple[Tensor | None, ...]:
    """Return the tensors that follow `data` among a kernel's arguments."""
    return w.scales, w.zeros, w.offsets, w.super_scales, w.super_offsets


def pack(weight: Weight) -> Packed:
    packed = pack_layout(weight)
    packed.arrivals = new_arrivals(packed.data.device)
    return packed


def fuses_norm(w: Packed, tokens: int) -> bool:
    """Each tile of rows measures the norm again, so that suits few tokens. A rounded input needs it first."""
    return tokens <= MIN_TILE and not (w.scheme and w.scheme.activations)


def fuses_gate(scheme: Scheme | None) -> bool:
    return True


def matmul_with_tile(
    x: Tensor,
    w: Packed,
    tile: Tile,
    *,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    norm: InputNorm | None = None,
    gate: GatedActivation | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    tokens = len(x)
    device = w.data.device
    layout = layout_of(w)
    row_tiles = ceil_div(w.rows, tile.rows)
    tile_count = ceil_div(tokens, tile.tokens) * row_tiles
    y = x.new_empty(tokens, output_width(w, gate), dtype=out_dtype)
    x, x_scales = quantize_activations(x, w)
    gains, eps = (norm.weight, float(norm.eps)) if norm else (None, 0.0)

    if tile.tokens == 1:
        Launch(
            "matmul.gemv",
            grid=(tile_count,),
            arguments=(x, gains, w.data, *_scale_tensors(w), bias, residual, y, eps),
            constants={"LAYOUT": layout, "GATE": gate, "BLOCK_ROWS": tile.rows, "BLOCK_SLABS": tile.depth},
            warps=tile.warps,
        ).run()
        return y

    split_count = count_splits(tile_count, tile, layout=layout, device=device)
    partials = squares = arrivals = None
    if split_count > 1:
        partials = y.new_empty(split_count, tokens, w.rows, dtype=torch.float32)
        squares = y.new_empty(row_tiles, split_count, tokens, dtype=torch.float32) if norm else None
        if tile.tokens == MIN_TILE:  # One program would take long to add up a larger tile.
            arrivals = usable_arrivals(w.arrivals, tile_count)

    constants = {"LAYOUT": layout, "GATE": gate, "BLOCK_TOKENS": tile.tokens, "BLOCK_ROWS": tile.rows}
    outputs = (bias, residual, y, partials, arrivals, tokens)
    arguments: tuple[Argument, ...]
    if x_scales is None:
        kernel = "matmul.gemm"
        arguments = (x, gains, w.data, *_scale_tensors(w), squares, *outputs, eps)
    else:
        kernel = "matmul.byte_gemm"
        arguments = (x, x_scales, w.data.view(byte_dtype(layout)), w.scales, *outputs)
        constants["HAS_FP8"] = has_fp8(device)
    Launch(
        kernel,
        grid=(tile_count, split_count),
        arguments=arguments,
        constants=constants,
        warps=tile.warps,
        stages=tile.stages,
        max_registers=MAX_REGISTERS,
    ).run()

    if partials is not None and arrivals is None:
        Launch(
            "matmul.add_splits",
            grid=(tokens, ceil_div(w.rows, _ADD_SPLITS_BLOCK)),
            arguments=(partials, squares, bias, residual, y, tokens, split_count, eps),
            constants={"LAYOUT": layout, "GATE": gate, "BLOCK_ROWS": _ADD_SPLITS_BLOCK},
        ).run()
    return y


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
    if norm and not fuses_norm(w, len(x)):
        raise ValueError(f"a product of {len(x)} tokens by {w.scheme} weights takes no norm")

    def run(tile: Tile) -> Tensor:
        return matmul_with_tile(
            x, w, tile, bias=bias, residual=residual, norm=norm, gate=gate, out_dtype=out_dtype
        )

    problem = f"{w.scheme} {w.rows}x{w.columns} {x.dtype}, {regime_for(len(x))} tokens"
    tile = tuning.choose(problem, tiles_for(len(x), w, x.dtype), run=run, device=w.data.device)
    return run(tile)


def _experts_tile(routes: Routes, w: PackedExperts, dtype: torch.dtype) -> Tile:
    """Return the default tile for the tokens that an expert gets on average."""
    if not expert_ops.is_worth_grouping(routes.ids, w.count):
        return tiles_for(1, w, dtype)[0]
    return tiles_for(max(routes.ids.numel() // w.count, MIN_TILE), w, dtype)[0]


def matmul_experts(
    x: Tensor, w: PackedExperts, bias: Tensor | None, routes: Routes, *, gate: GatedActivation | None = None
) -> Tensor:
    choice_count = routes.ids.numel()
    # A kernel gets bare pointers, so it would read a tensor of the wrong shape out of bounds.
    if x.shape not in ((len(routes.ids), w.columns), (choice_count, w.columns)):
        raise ValueError(f"x has the shape {tuple(x.shape)}, which its routes or experts do not fit")
    if bias is not None and (bias.shape != (w.count, w.rows) or not bias.is_contiguous()):
        raise ValueError(f"expected a contiguous bias of shape {(w.count, w.rows)}, not {tuple(bias.shape)}")
    layout = layout_of(w)
    tile = _experts_tile(routes, w, x.dtype)
    row_tiles = ceil_div(w.rows, tile.rows)
    y = x.new_empty(choice_count, output_width(w, gate))
    x, x_scales = quantize_activations(x.contiguous(), w, None if w.input_scale is None else routes.ids)
    constants = {
        "LAYOUT": layout,
        "GATE": gate,
        "CHOICES_PER_INPUT": choice_count // len(x),
        "BLOCK_ROWS": tile.rows,
    }

    if tile.tokens == 1:
        Launch(
            "expert_matmul.gemv",
            grid=(row_tiles, choice_count),
            arguments=(x, w.data, *_scale_tensors(w), bias, routes.ids, y),
            # An expert's rows are short, and a deeper tile would only read their last slab again.
            constants={**constants, "BLOCK_SLABS": min(tile.depth, next_power_of_two(layout.slabs))},
            warps=tile.warps,
        ).run()
        return y

    order, starts = routes.grouping or expert_ops.group_choices(routes.ids, w.count)
    data = w.data if x_scales is None else w.data.view(byte_dtype(layout))
    Launch(
        "expert_matmul.gemm",
        grid=(count_tiles(choice_count, tile.tokens, w.count), row_tiles),
        arguments=(x, x_scales, data, *_scale_tensors(w), bias, order, starts, y, choice_count),
        constants={
            **constants,
            "EXPERTS": w.count,
            "BLOCK_TOKENS": tile.tokens,
            "HAS_FP8": x_scales is not None and has_fp8(w.data.device),
        },
        warps=tile.warps,
        stages=tile.stages,
        max_registers=MAX_REGISTERS,
    ).run()
    return y


def read_rows(ids: Tensor, w: Packed, dtype: torch.dtype) -> Tensor:
    layout = layout_of(w)
    y = ids.new_empty(ids.numel(), w.columns, dtype=dtype)
    Launch(
        "matmul.read_rows",
        grid=(len(y), layout.slabs),
        arguments=(ids.contiguous(), w.data, *_scale_tensors(w), y),
        constants={"LAYOUT": layout},
        warps=1,
    ).run()
    return y
