"""Takes a run of a quantized weight's columns, exactly, for one rank of tensor parallelism."""

import math
from dataclasses import replace
from typing import Any

from qtool.formats.group_index import Grouping, plain_g_idx
from qtool.numerics.weight import QuantizedWeight
from qtool.spec import Scheme
from qtool.spec.grids import AFFINE, FLOAT8, INTEGER, IQ4_NL, IQ4_XS, K_QUANTS, NVFP4


def part_scheme(scheme: Scheme, width: int) -> Scheme | None:
    """Return the scheme of parts this wide, or None if there is none.

    Where a cut falls inside a group, or inside a block with two levels of scales, the parts take float
    scales, in groups that divide their width.
    """
    if scheme.fits(width):
        return scheme
    groupsize = math.gcd(scheme.group(width), width)
    if scheme.type in (INTEGER, FLOAT8):
        grid = scheme.type
    elif scheme.type in (AFFINE, *K_QUANTS):
        grid = AFFINE if scheme.grid_info.has_offsets else INTEGER
    elif scheme.type in (IQ4_NL, IQ4_XS) and Scheme.on(IQ4_NL).fits(groupsize):
        grid = IQ4_NL
    else:
        return None
    return scheme.model_copy(update={"type": grid, "groupsize": groupsize})


def quantized_columns(weight: QuantizedWeight, columns: slice, name: str) -> QuantizedWeight:
    """Return one of several equal runs of columns, which must have a `part_scheme`."""
    codes = weight.by_input(weight.codes)[:, columns].contiguous()
    if weight.scheme.groupsize is None:
        return replace(weight, codes=codes)
    g_idx = weight.by_input(plain_g_idx(weight.shape[1], weight.scheme.groupsize))[columns]
    if weight.scheme.type in (INTEGER, FLOAT8):  # In activation order, the columns may lie in any groups.
        grouping = Grouping.of(g_idx, weight.scales.shape[1], name)
        part = grouping.weight(codes, weight.scales, weight.zeros, grouping.regrouped(weight.scheme))
        return replace(part, input_scale=weight.input_scale)

    scheme = part_scheme(weight.scheme, codes.shape[1])
    assert scheme is not None
    if scheme == weight.scheme:
        return _whole_blocks(weight, columns)
    if not weight.scheme.grid_info.has_float_scales:
        weight = _with_one_level_of_scales(weight)
    groups = g_idx[:: scheme.groupsize].long()
    offsets = None if weight.offsets is None else weight.offsets[:, groups]
    return replace(weight, codes=codes, scales=weight.scales[:, groups], offsets=offsets, scheme=scheme)


def _whole_blocks(weight: QuantizedWeight, columns: slice) -> QuantizedWeight:
    taken: dict[str, Any] = {}
    for name, field in weight.row_tensors().items():
        if weight.scheme.type == NVFP4 and name == "super_scales":  # This one is for the whole row.
            continue
        step = weight.shape[1] // field.shape[1]
        taken[name] = field[:, columns.start // step : columns.stop // step].contiguous()
    return replace(weight, **taken)


def _with_one_level_of_scales(weight: QuantizedWeight) -> QuantizedWeight:
    """Multiply the two levels out, into float32. The caller must replace the scheme."""
    params = weight.params()
    offsets = None if params.offsets is None else params.offsets.squeeze(-1)
    scales = params.scales.squeeze(-1)
    return replace(weight, scales=scales, offsets=offsets, super_scales=None, super_offsets=None)
