"""The Triton kernel, for integer and FP8 schemes on any maker's GPU: packs weights, and multiplies by them.

It launches the kernels of matmul.py and expert_matmul.py.

A row's columns are cut into slabs, each of which fills 16 words, and the weight is stored as int32
[slabs, rows, 16]. Plane p of a slab is the p-th code of each of its words, and holds 16 neighbouring columns.
So one mask turns the words into a tensor core's operand, and nothing is shuffled. With 4-bit codes:

    word 0 holds columns 0, 16, 32, ..., 112
    word 1 holds columns 1, 17, 33, ..., 113

A float weight is [slabs, rows, 64], as if each slab had one plane. Scales and zeros are [groups, rows]. All
are padded to whole tiles, so that loading them needs no mask.
"""

import importlib.util
import math
import os
import shutil
from collections.abc import Collection
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from qtool.kernels.gpu import expert_ops, tuning
from qtool.kernels.gpu.launch import (
    MAX_REGISTERS,
    Launch,
    count_tiles,
    is_nvidia,
    multiprocessors_to_fill,
    next_power_of_two,
)
from qtool.kernels.interface import Packed, PackedExperts, Routes, check_shapes
from qtool.kernels.sizes import ceil_div, round_up
from qtool.numerics.weight import Weight
from qtool.spec.grids import FLOAT8, INTEGER
from qtool.spec.scheme import FP8_ACTIVATIONS, Scheme

NAME = "triton"
GRIDS = (INTEGER, FLOAT8)


class Tile(NamedTuple):
    """The tokens and rows that one program computes. `depth` is how many slabs the GEMV reads at once."""

    tokens: int
    rows: int
    depth: int
    warps: int
    stages: int


# The first tile for each count of tokens is its default.
TILES = (
    Tile(tokens=1, rows=8, depth=16, warps=4, stages=1),
    Tile(tokens=1, rows=16, depth=16, warps=8, stages=1),
    Tile(tokens=1, rows=16, depth=8, warps=4, stages=1),
    Tile(tokens=16, rows=64, depth=1, warps=4, stages=4),
    Tile(tokens=16, rows=128, depth=1, warps=4, stages=3),
    Tile(tokens=64, rows=64, depth=1, warps=4, stages=3),
    Tile(tokens=64, rows=128, depth=1, warps=8, stages=2),
    Tile(tokens=128, rows=128, depth=1, warps=8, stages=3),
    Tile(tokens=128, rows=64, depth=1, warps=4, stages=2),
)
REGIMES = tuple(sorted({tile.tokens for tile in TILES}))

_ROW_MULTIPLE = max(tile.rows for tile in TILES)
_WORDS_PER_SLAB = 16
_FLOATS_PER_SLAB = 64
_MIN_GEMM_TOKENS = 16  # A tensor core takes no fewer.
_SHARED_BYTES = 96 << 10  # Most GPUs give a program a little more shared memory than this.
_ROUNDING_BLOCK = 2048
_ADD_SPLITS_BLOCK = 512


class Layout(NamedTuple):
    """A packed weight's sizes, which the kernels are compiled for."""

    rows: int
    columns: int
    padded_rows: int
    slabs: int
    planes: int  # A slab has this many.
    plane_width: int
    slab_width: int
    bits: int  # This is 0 for floats.
    fp8: bool
    group_size: int
    span_width: int  # A span is a run of columns that is sure to lie in one slab and in one group.


def _layout(scheme: Scheme | None, rows: int, columns: int) -> Layout:
    planes = 32 // scheme.bits if scheme else 1
    plane_width = _WORDS_PER_SLAB if scheme else _FLOATS_PER_SLAB
    slab_width = planes * plane_width
    slabs = ceil_div(columns, slab_width)
    group_size = scheme.group(columns) if scheme else columns
    if group_size == columns:  # A row's only group takes in its padding too.
        group_size = slabs * slab_width
    return Layout(
        rows=rows,
        columns=columns,
        padded_rows=round_up(rows, _ROW_MULTIPLE),
        slabs=slabs,
        planes=planes,
        plane_width=plane_width,
        slab_width=slab_width,
        bits=scheme.bits if scheme else 0,
        fp8=_is_fp8(scheme),
        group_size=group_size,
        span_width=math.gcd(group_size, slab_width),
    )


def _is_fp8(scheme: Scheme | None) -> bool:
    return scheme is not None and scheme.type == FLOAT8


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


def multiplies_bytes(scheme: Scheme | None) -> bool:
    """Say whether both sides of the product are 8-bit codes, with no scale that changes along a row."""
    if scheme is None or scheme.bits != 8 or scheme.groupsize or not scheme.symmetric:
        return False
    if _is_fp8(scheme):
        return scheme.activations in FP8_ACTIVATIONS
    return scheme.activations == "int8"


def _pad(matrix: Tensor, layout: Layout, width: int) -> Tensor:
    return F.pad(matrix, (0, width - matrix.shape[1], 0, layout.padded_rows - layout.rows))


def _split_into_slabs(matrix: Tensor, layout: Layout) -> Tensor:
    """Turn [rows, columns] into [slabs, padded rows, slab width]."""
    padded = _pad(matrix, layout, layout.slabs * layout.slab_width)
    return padded.unflatten(1, (layout.slabs, layout.slab_width)).transpose(0, 1)


def _arrange_by_group(scales_or_zeros: Tensor, layout: Layout) -> Tensor:
    groups = ceil_div(layout.slabs * layout.slab_width, layout.group_size)
    return _pad(scales_or_zeros, layout, groups).T.contiguous()


def pack(weight: Weight) -> Packed:
    if isinstance(weight, Tensor):
        layout = _layout(None, *weight.shape)
        return Packed(weight, _split_into_slabs(weight, layout).contiguous())

    layout = _layout(weight.scheme, *weight.shape)
    codes = weight.codes
    if layout.bits == 8 and not layout.fp8:
        codes = codes ^ 128  # This makes them signed bytes, which a tensor core multiplies as they are.
    planes = _split_into_slabs(codes, layout).split(layout.plane_width, dim=-1)
    words = codes.new_zeros(planes[0].shape, dtype=torch.int32)
    for index, plane in enumerate(planes):
        words |= plane.int() << (index * layout.bits)

    zeros = None
    if weight.zeros is not None:
        # The scales' dtype holds a zero point exactly, and a GPU widens it faster than it converts integers.
        zeros = _arrange_by_group(weight.zeros.to(weight.scales.dtype), layout)
    return Packed(weight, words, scales=_arrange_by_group(weight.scales, layout), zeros=zeros)


def regime_for(tokens: int) -> int:
    """Return the tokens of the smallest tile that holds this many, or else of the largest."""
    return next((regime for regime in REGIMES if tokens <= regime), REGIMES[-1])


def _tiles_of(regime: int) -> list[Tile]:
    return [tile for tile in TILES if tile.tokens == regime]


def _fit_shared_memory(tile: Tile, layout: Layout, *, input_size: int, word_size: int) -> Tile:
    """Shorten a tile's pipeline until it fits. Each stage holds a slab of activations and of weights."""
    stage_bytes = tile.tokens * layout.slab_width * input_size + tile.rows * layout.plane_width * word_size
    return tile._replace(stages=max(1, min(tile.stages, _SHARED_BYTES // stage_bytes)))


def tiles_for(tokens: int, w: Packed | PackedExperts, dtype: torch.dtype) -> list[Tile]:
    """Return the tiles that suit a product, with the default first."""
    regime = regime_for(tokens)
    if dtype == torch.float32:  # Without tensor cores, a larger tile would only take more registers.
        regime = min(regime, _MIN_GEMM_TOKENS)
    if multiplies_bytes(w.scheme):  # With nothing to unpack, a tensor core is the faster for one token too.
        return _tiles_of(max(regime, _MIN_GEMM_TOKENS))

    layout = _layout(w.scheme, w.rows, w.columns)
    if layout.span_width % layout.plane_width:
        # A plane crosses groups, so each weight loads its own scale, which only the GEMM can do.
        return [_tiles_of(_MIN_GEMM_TOKENS)[0]._replace(stages=1)]
    if layout.planes > 8:  # The wide slabs of 2-bit and 3-bit codes leave room for fewer tokens.
        regime = min(regime, 64)
    return [
        _fit_shared_memory(tile, layout, input_size=dtype.itemsize, word_size=w.data.itemsize)
        for tile in _tiles_of(regime)
    ]


def _byte_dtype(layout: Layout) -> torch.dtype:
    return torch.uint8 if layout.fp8 else torch.int8


def _quantize_activations(
    x: Tensor, w: Packed | PackedExperts, ids: Tensor | None = None
) -> tuple[Tensor, Tensor | None]:
    """Round x as the scheme says: to codes and their scales if the product takes those, else to values.

    With the `ids` of experts that have static scales, the result has a row for each id.
    """
    if w.scheme is None or w.scheme.activations is None:
        return x, None
    count = len(x) if ids is None else ids.numel()
    if multiplies_bytes(w.scheme):
        layout = _layout(w.scheme, w.rows, w.columns)
        y = x.new_empty(count, layout.slabs * layout.slab_width, dtype=_byte_dtype(layout))
        y_scales = x.new_empty(count, dtype=torch.float32)
    else:
        y = x.new_empty(count, w.columns)
        y_scales = None
    Launch(
        "activations.round_tokens",
        grid=(count,),
        arguments=(x, w.input_scale, ids, y, y_scales),
        constants={
            "WIDTH": w.columns,
            "OUTPUT_WIDTH": y.shape[1],
            "FORMAT": w.scheme.activations,
            "COPIES": count // len(x),
            "BLOCK": _ROUNDING_BLOCK,
        },
        warps=8,
    ).run()
    return y, y_scales


def _split_count(tile_count: int, tile: Tile, *, layout: Layout, device: torch.device) -> int:
    """Return into how many parts the columns are split (split-K), where the tiles alone are too few."""
    programs_wanted = multiprocessors_to_fill(device)
    if tile.tokens == _MIN_GEMM_TOKENS:  # Memory limits so few tokens, and more programs hide its latency.
        programs_wanted *= 4
    most_splits = layout.slabs // 2  # A split needs two slabs to overlap a load with a product.
    return max(1, min(ceil_div(programs_wanted, tile_count), most_splits))


def matmul_with_tile(
    x: Tensor, w: Packed, tile: Tile, *, bias: Tensor | None = None, residual: Tensor | None = None
) -> Tensor:
    tokens = len(x)
    device = w.data.device
    layout = _layout(w.scheme, w.rows, w.columns)
    tile_count = ceil_div(tokens, tile.tokens) * ceil_div(w.rows, tile.rows)
    y = x.new_empty(tokens, w.rows)
    x, x_scales = _quantize_activations(x, w)

    if tile.tokens == 1:
        Launch(
            "matmul.gemv",
            grid=(tile_count,),
            arguments=(x, w.data, w.scales, w.zeros, bias, residual, y),
            constants={"LAYOUT": layout, "BLOCK_ROWS": tile.rows, "BLOCK_SLABS": tile.depth},
            warps=tile.warps,
        ).run()
        return y

    constants = {"LAYOUT": layout, "BLOCK_TOKENS": tile.tokens, "BLOCK_ROWS": tile.rows}
    operands: tuple[Tensor | None, ...]
    if x_scales is None:
        kernel = "matmul.gemm"
        operands = (x, w.data, w.scales, w.zeros)
    else:
        kernel = "matmul.byte_gemm"
        operands = (x, x_scales, w.data.view(_byte_dtype(layout)), w.scales)
        constants["HAS_FP8"] = has_fp8(device)

    split_count = _split_count(tile_count, tile, layout=layout, device=device)
    if split_count == 1:
        partials = None
        arguments = (*operands, bias, residual, y, tokens)
    else:  # The bias and the residual wait for `add_splits`.
        partials = y.new_empty(split_count, tokens, w.rows, dtype=torch.float32)
        arguments = (*operands, None, None, partials, tokens)
    Launch(
        kernel,
        grid=(tile_count, split_count),
        arguments=arguments,
        constants=constants,
        warps=tile.warps,
        stages=tile.stages,
        max_registers=MAX_REGISTERS,
    ).run()

    if partials is not None:
        Launch(
            "matmul.add_splits",
            grid=(tokens, ceil_div(w.rows, _ADD_SPLITS_BLOCK)),
            arguments=(partials, bias, residual, y, tokens, split_count),
            constants={"ROW_COUNT": w.rows, "BLOCK_ROWS": _ADD_SPLITS_BLOCK},
        ).run()
    return y


def matmul(x: Tensor, w: Packed, bias: Tensor | None, residual: Tensor | None) -> Tensor:
    x, bias, residual = check_shapes(x, w, bias, residual)

    def run(tile: Tile) -> Tensor:
        return matmul_with_tile(x, w, tile, bias=bias, residual=residual)

    problem = f"{w.scheme} {w.rows}x{w.columns} {x.dtype}, {regime_for(len(x))} tokens"
    tile = tuning.choose(problem, tiles_for(len(x), w, x.dtype), run=run, device=w.data.device)
    return run(tile)


def _experts_tile(routes: Routes, w: PackedExperts, dtype: torch.dtype) -> Tile:
    """Return the default tile for the tokens that an expert gets on average."""
    if not expert_ops.is_worth_grouping(routes.ids, w.count):
        return tiles_for(1, w, dtype)[0]
    return tiles_for(max(routes.ids.numel() // w.count, _MIN_GEMM_TOKENS), w, dtype)[0]


def matmul_experts(x: Tensor, w: PackedExperts, bias: Tensor | None, routes: Routes) -> Tensor:
    choice_count = routes.ids.numel()
    # A kernel gets bare pointers, so it would read a tensor of the wrong shape out of bounds.
    if x.shape not in ((len(routes.ids), w.columns), (choice_count, w.columns)):
        raise ValueError(f"x has the shape {tuple(x.shape)}, which its routes or experts do not fit")
    if bias is not None and (bias.shape != (w.count, w.rows) or not bias.is_contiguous()):
        raise ValueError(f"expected a contiguous bias of shape {(w.count, w.rows)}, not {tuple(bias.shape)}")
    layout = _layout(w.scheme, w.rows, w.columns)
    tile = _experts_tile(routes, w, x.dtype)
    row_tiles = ceil_div(w.rows, tile.rows)
    y = x.new_empty(choice_count, w.rows)
    x, x_scales = _quantize_activations(x.contiguous(), w, None if w.input_scale is None else routes.ids)
    constants = {"LAYOUT": layout, "CHOICES_PER_INPUT": choice_count // len(x), "BLOCK_ROWS": tile.rows}

    if tile.tokens == 1:
        Launch(
            "expert_matmul.gemv",
            grid=(row_tiles, choice_count),
            arguments=(x, w.data, w.scales, w.zeros, bias, routes.ids, y),
            # An expert's rows are short, and a deeper tile would only read their last slab again.
            constants={**constants, "BLOCK_SLABS": min(tile.depth, next_power_of_two(layout.slabs))},
            warps=tile.warps,
        ).run()
        return y

    order, starts = routes.grouping or expert_ops.group_choices(routes.ids, w.count)
    data = w.data if x_scales is None else w.data.view(_byte_dtype(layout))
    Launch(
        "expert_matmul.gemm",
        grid=(count_tiles(choice_count, tile.tokens, w.count), row_tiles),
        arguments=(x, x_scales, data, w.scales, w.zeros, bias, order, starts, y, choice_count),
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
    layout = _layout(w.scheme, w.rows, w.columns)
    y = ids.new_empty(ids.numel(), w.columns, dtype=dtype)
    Launch(
        "matmul.read_rows",
        grid=(len(y), layout.slabs),
        arguments=(ids.contiguous(), w.data, w.scales, w.zeros, y),
        constants={"LAYOUT": layout},
        warps=1,
    ).run()
    return y
