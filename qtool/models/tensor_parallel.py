"""Tensor parallelism: which part of each weight a rank holds.

A rank has a share of the heads and of the feed-forward's channels. So in_proj linears are cut by rows, and
out_proj ones by columns, whose products the ranks add. Only rank 0 has the embedding and the head.
"""

import math
from dataclasses import replace

import torch
from torch import Tensor

from qtool.errors import InputError
from qtool.formats.group_index import Grouping, plain_g_idx
from qtool.models.config import DecoderConfig
from qtool.models.layout import branch_layouts, matrix_shapes
from qtool.numerics.weight import QuantizedWeight, Weight
from qtool.spec import Scheme
from qtool.spec.constraints import FormatConstraints, Shape
from qtool.spec.options import SMALLEST_GROUP


def _divides(c: DecoderConfig, ranks: int) -> bool:
    return c.heads % ranks == c.intermediate % ranks == 0 and 0 in (c.kv_heads % ranks, ranks % c.kv_heads)


def rank_config(c: DecoderConfig, ranks: int) -> DecoderConfig:
    """Ranks that outnumber the KV heads each have a copy of one."""
    if not _divides(c, ranks):
        counts = ", ".join(str(count) for count in range(1, c.heads + 1) if _divides(c, count))
        raise InputError(
            f"This model's {c.heads} heads, {c.kv_heads} KV heads and {c.intermediate} feed-forward channels "
            f"cannot be split among {ranks} ranks. Give --tensor-parallel one of: {counts}."
        )
    shares = {"heads": c.heads, "kv_heads": max(c.kv_heads, ranks), "intermediate": c.intermediate}
    return replace(c, **{name: count // ranks for name, count in shares.items()})  # type: ignore[arg-type]


def split_limits(limits: FormatConstraints, config: DecoderConfig, ranks: int) -> FormatConstraints:
    """What a format holds when each rank has its own part."""
    if ranks == 1:
        return limits
    shapes = matrix_shapes(rank_config(config, ranks))

    def lacks(module: str, scheme: Scheme, shape: Shape) -> str | None:
        if (width := shapes[module][1]) % scheme.group(width):
            return f"groups that do not divide a rank's {width} columns"
        return limits.lacks(module, scheme, shapes[module])

    size = math.gcd(32, *(width for _, width in shapes.values()))
    example = limits.example and limits.example.replace("32", str(size if size >= SMALLEST_GROUP else 0))
    return replace(limits, name=f"{limits.name or 'A model'} on {ranks} ranks", lacks=lacks, example=example)


class Cut:
    """From a tensor of the whole model to one rank's part of it."""

    def __init__(self, config: DecoderConfig, rank: int, ranks: int) -> None:
        self.rank, self._rows, self._columns = rank, dict[str, slice](), dict[str, slice]()
        local = branch_layouts(rank_config(config, ranks))
        for whole, own in zip(branch_layouts(config), local, strict=True):
            for module, count in own.in_proj.rows.items():
                place = rank * whole.in_proj.rows[module] // count // ranks
                self._rows[module] = slice(place * count, (place + 1) * count)
            width = own.out_proj.width
            self._columns |= dict.fromkeys(own.out_proj.rows, slice(rank * width, (rank + 1) * width))

    def __call__(self, name: str, weight: Weight) -> Weight:
        module, _, kind = name.rpartition(".")
        if rows := self._rows.get(module):
            return weight[torch.arange(rows.start, rows.stop)]  # a copy, which lets the rest go
        if not (columns := self._columns.get(module)):
            return weight
        if not isinstance(weight, Tensor):
            return _columns(weight, columns, name)
        if kind == "bias":  # it must be added once
            return weight if self.rank == 0 else torch.zeros_like(weight)
        return weight[:, columns].clone(memory_format=torch.contiguous_format)


def _columns(weight: QuantizedWeight, columns: slice, name: str) -> QuantizedWeight:
    """The columns' own groups decide which scales go with them: a run, or in activation order, any."""
    codes, scheme = weight.by_input(weight.codes)[:, columns], weight.scheme
    if scheme.groupsize is None:
        return replace(weight, codes=codes.contiguous())
    g_idx = weight.by_input(plain_g_idx(weight.shape[1], scheme.groupsize))[columns]
    grouping = Grouping.of(g_idx, weight.scales.shape[1], name)
    scheme = grouping.regrouped(scheme)
    return replace(
        grouping.weight(codes, weight.scales, weight.zeros, scheme), input_scale=weight.input_scale
    )
