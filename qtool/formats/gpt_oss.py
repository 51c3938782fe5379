"""Reading `quant_method: mxfp4`, in which gpt-oss's experts are published.

`NAME_blocks` is uint8 [experts, outputs, groups, 16], with two E2M1 codes in a byte. `NAME_scales` is uint8
[experts, outputs, groups], in E8M0. The outputs of `gate_up_proj` are the gate's and the up's in turn.
Each expert's linears come out apart, as in qtool's own folder.
"""

from functools import partial
from typing import Any

import torch

from qtool.formats.block_floats import MXFP4_WEIGHTS, unpack_fp4
from qtool.formats.packed import misfit
from qtool.formats.stored import Quantized, Stored
from qtool.numerics.weight import QuantizedWeight

NAME = "mxfp4"

_LINEARS = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}
_BYTES_PER_GROUP = 16


def find(settings: Any, stored: dict[str, Stored], source: object) -> tuple[dict[str, Quantized], bool]:
    weights = {}
    for name, blocks in stored.items():
        if not name.endswith("_proj_blocks"):
            continue
        fused = name.removesuffix("_blocks")
        module, _, leaf = fused.rpartition(".")
        linears = _LINEARS.get(leaf)
        scales = stored.get(f"{fused}_scales")
        if linears is None or scales is None or blocks.shape != (*scales.shape, _BYTES_PER_GROUP):
            raise misfit(fused, source)
        if len(scales.shape) != 3 or scales.shape[1] % len(linears):
            raise misfit(fused, source)
        experts, outputs, groups = scales.shape
        for expert in range(experts):
            for first_row, linear in enumerate(linears):
                rows = slice(first_row, None, len(linears))
                weights[f"{module}.{expert}.{linear}.weight"] = Quantized(
                    shape=(outputs // len(linears), groups * 2 * _BYTES_PER_GROUP),
                    scheme=MXFP4_WEIGHTS,
                    tensors=(scales, blocks),
                    read=partial(_decode, blocks, scales, expert=expert, rows=rows),
                )
    return weights, False


def _decode(blocks: Stored, scales: Stored, *, expert: int, rows: slice) -> QuantizedWeight:
    own = slice(expert, expert + 1)
    return QuantizedWeight(
        codes=unpack_fp4(blocks.read(rows=own)[0, rows].flatten(1)),
        scales=scales.read(rows=own).view(torch.uint8)[0, rows].contiguous(),
        zeros=None,
        scheme=MXFP4_WEIGHTS,
    )
