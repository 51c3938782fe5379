"""FP8 with a scale for each block of a matrix, as DeepSeek, Qwen and compressed-tensors write it.

A value is its code times its block's scale. The last blocks of a row or a column may be partial. Fused
experts are a stack of such matrices. qtool's schemes describe only single matrices, so FP8 that has fused
experts is read here too, even where a scale serves a whole row or a whole expert.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from qtool.checkpoint.dequantized.microscaling import CODES_PER_BYTE, GROUP, e2m1_values
from qtool.checkpoint.dequantized.tensor import (
    DOWNLOAD_AGAIN,
    Encoded,
    Found,
    checked_scales,
    lacking,
    misshapen,
)
from qtool.errors import InputError
from qtool.formats import block_floats, compressed_tensors, fp8
from qtool.formats.block_floats import E8M0, FP8_BLOCK_WEIGHTS, e8m0_values
from qtool.formats.stored import FLOATS, Stored
from qtool.spec.grids import FP8_BLOCK_SIZE

Block = tuple[int, int]
"""The rows and the columns that share a scale."""

_FP8 = ("F8_E4M3", "F8_E5M2")
_PACKED_FP4 = "I8"  # DeepSeek V4's experts have two E2M1 codes in each of these bytes.

# These follow the name of the codes. `_scale_inv` multiplies, despite its name.
_SCALE_SUFFIXES = ("_scale_inv", "_scale")
_IDLE_SUFFIXES = ("_activation_scale", "_input_scale", "_zero_point")
# These take the place of "weight" in that name. DeepSeek V4 has the first, and Mistral the second.
_SCALE_LEAVES = ("scale", "qscale_weight")
_IDLE_LEAVES = ("activation_scale", "input_scale", "qscale_act", "input_zero_point")


@dataclass(frozen=True)
class _Layout:
    """What the settings say of the scales."""

    method: str
    block: Block | None
    has_row_scales: bool
    """Whether some weights may have a scale for each row or matrix instead."""


def find(settings: Mapping[str, Any], tensors: Mapping[str, Stored], source: Path) -> Found | None:
    layout = _read_layout(settings, source)
    has_fused_experts = any(stored.dtype in _FP8 and len(stored.shape) == 3 for stored in tensors.values())
    if layout is None or not (layout.block or has_fused_experts):
        return None

    weights = {}
    for name, codes in tensors.items():
        if name.endswith(("_zero_point", *_SCALE_SUFFIXES)):
            continue
        scales = _beside(name, tensors, _SCALE_SUFFIXES, _SCALE_LEAVES)
        if codes.dtype in _FP8 and not scales:
            suffix = "_scale" if layout.method == compressed_tensors.NAME else "_scale_inv"
            raise lacking(codes, layout.method, name + suffix)
        if scales and codes.dtype in (*_FP8, _PACKED_FP4):
            # The float model rounds no activations, so their scales are not read.
            idle = _beside(name, tensors, _IDLE_SUFFIXES, _IDLE_LEAVES)
            weights[name] = _encoded(codes, scales[0], layout, idle=idle)
        elif name.endswith((".weight", "_proj")):
            _check_unscaled(name, tensors)

    kind = "block FP8" if layout.block else "FP8"
    if any(weight.parts[0].dtype == _PACKED_FP4 for weight in weights.values()):
        kind += " and FP4"
    dropped = tuple(stored for name, stored in tensors.items() if fp8.is_for_attention(name))
    return Found(
        name=kind,
        method=layout.method,
        weights=weights,
        dropped=dropped,
        may_be_rescaled=layout.method == compressed_tensors.NAME,  # Its tools smooth as they quantize.
        has_grid=_has_grid(settings, layout, weights, dropped=dropped),
    )


def _has_grid(
    settings: Mapping[str, Any],
    layout: _Layout,
    weights: Mapping[str, Encoded],
    *,
    dropped: tuple[Stored, ...],
) -> bool:
    """Return whether a codec reads all of these tensors. That of compressed-tensors takes more than `fp8`."""
    if layout.block != (FP8_BLOCK_SIZE, FP8_BLOCK_SIZE):
        return False
    if layout.method == compressed_tensors.NAME:
        read_too = compressed_tensors.KV_SCALES if settings.get("kv_cache_scheme") else ()
        if not all(stored.name.endswith(read_too) for stored in dropped):
            return False
    else:
        is_static = settings.get("activation_scheme") not in (None, "dynamic")
        has_idle = any(len(weight.parts) > 2 for weight in weights.values())
        if layout.method != fp8.NAME or is_static or has_idle or dropped:
            return False
    return all(name.endswith(".weight") and _is_on_grid(weight, layout) for name, weight in weights.items())


def _is_on_grid(weight: Encoded, layout: _Layout) -> bool:
    codes, scales, *_ = weight.parts
    if len(codes.shape) != 2 or not scales.name.endswith(_SCALE_SUFFIXES):
        return False
    if layout.has_row_scales and scales.shape in ((), (1,), (codes.shape[0], 1)):
        return True
    return (
        block_floats.find_weight(FP8_BLOCK_WEIGHTS, block_floats.Parts(codes=codes, scales=scales))
        is not None
    )


def _read_layout(settings: Mapping[str, Any], source: Path) -> _Layout | None:
    """Return None unless all that the settings describe is FP8."""
    method = str(settings.get("quant_method")).lower()
    if method in (fp8.NAME, "mxfp8"):
        block = settings.get("weight_block_size")
        return _Layout(method, _checked_block(block, source) if block else None, has_row_scales=not block)
    if method != compressed_tensors.NAME or not isinstance(settings.get("config_groups"), dict):
        return None
    if settings.get("transform_config") or "dense" not in str(settings.get("sparsity_config") or "dense"):
        return None

    blocks = set()
    has_row_scales = False
    for group in settings["config_groups"].values():
        match group:
            case {"weights": {"symmetric": False}}:
                return None
            case {"weights": {"type": "float", "num_bits": 8, "strategy": "channel" | "tensor"}}:
                has_row_scales = True
            case {"weights": {"type": "float", "num_bits": 8, "block_structure": list(block)}}:
                blocks.add(_checked_block(block, source))
            case _:
                return None
    return _Layout(method, next(iter(blocks), None), has_row_scales) if len(blocks) <= 1 else None


def _checked_block(block: object, source: Path) -> Block:
    match block:
        case [int(rows), int(columns)] if rows > 0 and columns > 0:
            return rows, columns
    raise InputError(
        f"{source} gives FP8 blocks of the size {block}, which is not two positive numbers. {DOWNLOAD_AGAIN}"
    )


def _beside(
    name: str, tensors: Mapping[str, Stored], suffixes: tuple[str, ...], leaves: tuple[str, ...] = ()
) -> list[Stored]:
    """Return the tensors that are named after this one in any of these ways."""
    names = [name + suffix for suffix in suffixes]
    if name.endswith(".weight"):
        names += [name.removesuffix("weight") + leaf for leaf in leaves]
    return [tensors[each] for each in names if each in tensors]


def _check_unscaled(name: str, tensors: Mapping[str, Stored]) -> None:
    """Refuse a float weight that has scales. Nothing shows whether they have been applied to it."""
    weight = tensors[name]
    scales = _beside(name, tensors, _SCALE_SUFFIXES)
    if scales and weight.dtype not in FLOATS:
        raise misshapen(weight, "the FP8 that config.json describes")
    if scales:
        raise InputError(
            f"{weight.name} in {weight.file} is {weight.dtype}, not FP8, and yet has the scales "
            f"{scales[0].name}. Remove them if they have been applied, or else download the model again."
        )


def _encoded(codes: Stored, scales: Stored, layout: _Layout, *, idle: list[Stored]) -> Encoded:
    if len(codes.shape) not in (2, 3) or 0 in codes.shape:
        raise misshapen(codes, "a matrix or a stack of matrices")
    is_fp4 = codes.dtype == _PACKED_FP4
    *stack, rows, stored_columns = codes.shape
    columns = stored_columns * CODES_PER_BYTE if is_fp4 else stored_columns
    shape = (*stack, rows, columns)
    grids = [_Grid((1, GROUP), rows, columns)] if is_fp4 else _possible_grids(codes, layout)
    grid = next((grid for grid in grids if grid.fits(scales.shape, tuple(stack))), None)
    if grid is None or scales.dtype not in (*FLOATS, *E8M0):
        expected = f"the {[*stack, *grids[0].shape]} scales that {list(shape)} weights have"
        raise misshapen(scales, f"{expected} in blocks of {list(grids[0].block)}")
    has_scale_rows = scales.shape == (*stack, *grid.shape)

    def read_scales(start: int, stop: int) -> Tensor:
        if has_scale_rows:
            stored = scales.read(rows=slice(start, stop))
        else:
            stored = scales.read().reshape(-1, *grid.shape) if stack else scales.read().reshape(grid.shape)
            stored = stored.expand(*stack, *grid.shape)[start:stop]
        return checked_scales(e8m0_values(stored) if scales.dtype in E8M0 else stored.float(), scales)

    def decode(start: int, stop: int) -> Tensor:
        stored = codes.read(rows=slice(start, stop))
        values = e2m1_values(stored) if is_fp4 else stored.float()
        if stack:
            factors = read_scales(start, stop)[:, grid.scale_rows(0, rows)]
        else:
            scale_rows = grid.scale_rows(start, stop)
            first = int(scale_rows[0])
            factors = read_scales(first, int(scale_rows[-1]) + 1)[scale_rows - first]
        whole_blocks = columns // grid.block[1]
        edge = whole_blocks * grid.block[1]
        values[..., :edge].unflatten(-1, (whole_blocks, grid.block[1])).mul_(
            factors[..., :whole_blocks, None]
        )
        values[..., edge:].mul_(factors[..., -1:])
        return values

    return Encoded(shape, parts=(codes, scales, *idle), decoder=lambda: decode)


@dataclass(frozen=True)
class _Grid:
    """How scales cover a matrix. Each of its `sections`, which are equal runs of rows, starts a new block."""

    block: Block
    rows: int
    columns: int
    sections: int = 1

    @property
    def shape(self) -> tuple[int, int]:
        blocks_in_section = math.ceil(self.rows // self.sections / self.block[0])
        return self.sections * blocks_in_section, math.ceil(self.columns / self.block[1])

    def fits(self, scales: tuple[int, ...], stack: tuple[int, ...]) -> bool:
        """Return whether scales of this shape are the grid's. `stack` has the number of experts, if any."""
        allowed = [(*stack, *self.shape)]
        if self.block[1] == self.columns and self.shape[0] == self.rows:
            allowed.append((*stack, self.rows))
        if self.shape == (1, 1):
            allowed += [(), (1,), stack]
        return scales in allowed

    def scale_rows(self, start: int, stop: int) -> Tensor:
        """Return the row of scales for each of these rows of the matrix."""
        rows = torch.arange(start, stop)
        section_rows = self.rows // self.sections
        blocks_in_section = self.shape[0] // self.sections
        return rows // section_rows * blocks_in_section + rows % section_rows // self.block[0]


def _possible_grids(codes: Stored, layout: _Layout) -> list[_Grid]:
    """Return the grids that these codes may have, the likeliest first."""
    rows, columns = codes.shape[-2:]
    blocks = [layout.block] if layout.block else []
    # transformers gives an embedding one scale, whatever the linears have.
    if layout.has_row_scales or "embed" in codes.name:
        blocks += [(rows, columns), (1, columns)]
    grids = [_Grid(block, rows, columns) for block in blocks]
    if codes.name.endswith("gate_up_proj") and rows % 2 == 0:
        # The gate and the up projection may have been quantized apart, and joined with their scales.
        grids += [_Grid(block, rows, columns, sections=2) for block in blocks]
    return grids
