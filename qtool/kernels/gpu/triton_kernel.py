"""The Triton products, for every integer or FP8 scheme and any maker's GPU. gpu/matmul.py has their source.

A weight is [slabs, rows, 16] words. Plane p of a slab is the p-th code of each of its words, and holds 16
neighbouring columns, so a mask makes it a tensor core's operand and nothing is shuffled. int8 codes are
signed. Floats are [slabs, rows, 64], and scales and zeros [groups, rows]. All are padded to whole tiles.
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

from qtool.kernels.gpu import tuning
from qtool.kernels.gpu.launch import Launch, ceil_div, processors
from qtool.kernels.interface import Packed, check_shapes
from qtool.numerics.weight import Weight
from qtool.spec.grids import FLOAT8, INTEGER
from qtool.spec.scheme import FP8_ACTIVATIONS, Scheme

NAME = "triton"
GRIDS = (INTEGER, FLOAT8)
REGIMES = (1, 16, 64, 128)  # the most tokens of each but the last
PADDING = 128  # rows


class Tile(NamedTuple):
    """What one program computes, and how it is launched. One token reads `depth` slabs at once."""

    tokens: int
    rows: int
    depth: int
    warps: int
    stages: int


# A regime's first tile is its default. 16 tokens are the least that a tensor core takes.
TILES = (
    *(Tile(1, 8, 16, 4, 1), Tile(1, 16, 16, 8, 1), Tile(1, 16, 8, 4, 1)),
    *(Tile(16, 64, 1, 4, 4), Tile(16, 128, 1, 4, 3)),
    *(Tile(64, 64, 1, 4, 3), Tile(64, 128, 1, 8, 2)),
    *(Tile(128, 128, 1, 8, 3), Tile(128, 64, 1, 4, 2)),
)
_SHARED = 96 << 10  # most GPUs give a program a little more


class Layout(NamedTuple):
    rows: int
    columns: int
    padded: int  # rows
    slabs: int
    planes: int
    width: int  # of a plane
    bits: int  # 0 for floats
    fp8: bool
    group: int
    run: int  # the columns of a slab that are sure to share a group


def _layout(scheme: Scheme | None, rows: int, columns: int) -> Layout:
    bits = scheme.bits if scheme else 0
    planes, width = (32 // bits, 16) if bits else (1, 64)
    slabs = ceil_div(columns, planes * width)
    group = scheme.group(columns) if scheme else columns
    group = slabs * planes * width if group == columns else group
    sizes = rows, columns, rows + -rows % PADDING, slabs, planes, width
    return Layout(
        *sizes, bits, bool(scheme and scheme.type == FLOAT8), group, math.gcd(group, planes * width)
    )


def missing(device: torch.device) -> str | None:
    """Why Triton cannot run here."""
    if importlib.util.find_spec("triton") is None:
        return "Triton is not installed. Run: pip install triton"
    if device.type == "cpu":
        return None if os.environ.get("TRITON_INTERPRET") == "1" else "The Triton kernel needs a GPU."
    if device.type == "cuda" and (found := torch.cuda.get_device_capability(device)) < (8, 0):
        return f"Triton needs compute capability 8.0, and this GPU has {found[0]}.{found[1]}."
    if not any(map(shutil.which, [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"])):
        return "Triton needs a C compiler for its launcher. Install gcc or clang, or set CC to one."
    return None


def supports(
    scheme: Scheme | None, columns: int, device: torch.device, dtypes: Collection[torch.dtype] = ()
) -> str | None:
    return missing(device)


def has_fp8(device: torch.device) -> bool:
    return (
        device.type == "cuda" and not torch.version.hip and torch.cuda.get_device_capability(device) >= (8, 9)
    )


def multiplies_bytes(scheme: Scheme | None) -> bool:
    """Whether both sides of the product are 8-bit codes, with no scale that changes along a row."""
    if scheme is None or scheme.bits != 8 or scheme.groupsize or not scheme.symmetric:
        return False
    return scheme.activations in (FP8_ACTIVATIONS if scheme.type == FLOAT8 else ("int8",))


def pack(weight: Weight) -> Packed:
    scheme = None if isinstance(weight, Tensor) else weight.scheme
    shape = _layout(scheme, *weight.shape)
    length = shape.slabs * shape.planes * shape.width

    def padded(matrix: Tensor, width: int) -> Tensor:
        return F.pad(matrix, (0, width - matrix.shape[1], 0, shape.padded - shape.rows))

    def by_group(matrix: Tensor | None) -> Tensor | None:
        return None if matrix is None else padded(matrix, ceil_div(length, shape.group)).T.contiguous()

    if isinstance(weight, Tensor):
        return Packed(weight, padded(weight, length).unflatten(1, (-1, 64)).transpose(0, 1).contiguous())
    codes = weight.codes ^ 128 if shape.bits == 8 and not shape.fp8 else weight.codes
    planes = padded(codes, length).unflatten(1, (-1, shape.planes, 16)).permute(2, 1, 0, 3)
    words = codes.new_zeros(planes.shape[1:], dtype=torch.int32)
    for index, plane in enumerate(planes):
        words |= plane.int() << index * shape.bits
    zeros = (
        None if weight.zeros is None else weight.zeros.to(weight.scales.dtype)
    )  # exact, and quicker to read
    return Packed(weight, words, by_group(weight.scales), by_group(zeros))


def choose_tile(tokens: int) -> Tile:
    """The regime's default."""
    return next(tile for tile in TILES if min(tokens, REGIMES[-1]) <= tile.tokens)


def tiles_for(tokens: int, w: Packed, dtype: torch.dtype) -> list[Tile]:
    """The tiles that suit, with the default first."""
    size = 16 if dtype == torch.float32 and tokens > 1 else choose_tile(tokens).tokens  # no tensor cores
    if multiplies_bytes(w.scheme):  # with nothing to unpack, a tensor core is the faster for one token too
        return [tile for tile in TILES if tile.tokens == max(size, 16)]
    shape = _layout(w.scheme, w.rows, w.columns)
    if shape.run % shape.width:  # each weight loads its own scale
        return [choose_tile(16)._replace(stages=1)]
    size, fitting = min(size, 64) if shape.planes > 8 else size, []  # long slabs leave room for fewer tokens
    for tile in (tile for tile in TILES if tile.tokens == size):
        stage = shape.width * (tile.tokens * shape.planes * dtype.itemsize + tile.rows * w.data.itemsize)
        fitting.append(tile._replace(stages=max(1, min(tile.stages, _SHARED // stage))))
    return fitting


def _rounded(x: Tensor, w: Packed) -> tuple[Tensor, Tensor | None]:
    """x on its scheme's grid: as codes and their scales if the product takes those, else as values."""
    if w.scheme is None or w.scheme.activations is None:
        return x, None
    y, scales = x.new_empty(x.shape), None
    if multiplies_bytes(w.scheme):
        y = x.new_empty(len(x), w.columns + -w.columns % 64, dtype=_byte(w))
        scales = x.new_empty(len(x), dtype=torch.float32)
    constants = {"K": w.columns, "STRIDE": y.shape[1], "GRID": w.scheme.activations, "BLOCK": 2048}
    Launch("pointwise.round_tokens", (len(x),), (x, w.input_scale, y, scales), constants, warps=8)()
    return y, scales


def _byte(w: Packed) -> torch.dtype:
    return torch.uint8 if w.scheme and w.scheme.type == FLOAT8 else torch.int8


def product(x: Tensor, w: Packed, bias: Tensor | None, residual: Tensor | None, tile: Tile) -> Tensor:
    tokens, shape, device = len(x), _layout(w.scheme, w.rows, w.columns), w.data.device
    y, (x, x_scales) = x.new_empty(tokens, w.rows), _rounded(x, w)
    programs = ceil_div(tokens, tile.tokens) * ceil_div(w.rows, tile.rows)
    constants: dict[str, object] = {"W": shape, "ROWS": tile.rows}
    name, operands = "gemm", (x, w.data, w.scales, w.zeros)
    if tile.tokens == 1:
        constants["DEPTH"] = tile.depth
        Launch("matmul.gemv", (programs,), (*operands, bias, residual, y), constants, tile.warps)()
        return y
    constants["TOKENS"] = tile.tokens
    if x_scales is not None:
        name, operands = "byte_gemm", (x, x_scales, w.data.view(_byte(w)), w.scales)
        constants["HAS_FP8"] = has_fp8(device)
    # Few tokens give too few programs to keep the memory busy, so the depth is split as well.
    wanted = processors(device) * (4 if tile.tokens == 16 else 1)
    splits = max(1, min(ceil_div(wanted, programs), shape.slabs // 2))
    parts = y.new_empty(splits, *y.shape, dtype=torch.float32) if splits > 1 else None
    outputs = (bias, residual, y) if parts is None else (None, None, parts)
    arguments = *operands, *outputs, tokens
    sizes = tile.warps, tile.stages, 255
    Launch(f"matmul.{name}", (programs, splits), arguments, constants, *sizes)()
    if parts is not None:
        grid, sums = (tokens, ceil_div(w.rows, 512)), (parts, bias, residual, y, tokens, splits)
        Launch("matmul.add_splits", grid, sums, {"N": w.rows, "BLOCK": 512})()
    return y


def matmul(x: Tensor, w: Packed, bias: Tensor | None, residual: Tensor | None) -> Tensor:
    x, bias, residual = check_shapes(x, w, bias, residual)

    def run(tile: Tile) -> Tensor:
        return product(x, w, bias, residual, tile)

    problem = f"{w.scheme} {w.rows}x{w.columns} {x.dtype}, {choose_tile(len(x)).tokens} tokens"
    return run(tuning.choose(problem, tiles_for(len(x), w, x.dtype), run, w.data.device))


def rows(ids: Tensor, w: Packed, dtype: torch.dtype) -> Tensor:
    y, shape = ids.new_empty(ids.numel(), w.columns, dtype=dtype), _layout(w.scheme, w.rows, w.columns)
    arguments = ids.contiguous(), w.data, w.scales, w.zeros, y
    Launch("matmul.read_rows", (len(y), shape.slabs), arguments, {"W": shape}, warps=1)()
    return y
