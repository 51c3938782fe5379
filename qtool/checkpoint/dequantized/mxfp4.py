"""gpt-oss's experts in MXFP4.

`NAME_blocks` is uint8 [experts, outputs, groups, 16], with two E2M1 codes in a byte. `NAME_scales` is uint8
[experts, outputs, groups], in E8M0. The float tensor `NAME` is [experts, inputs, outputs].
"""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from qtool.checkpoint.dequantized.microscaling import CODES_PER_BYTE, GROUP, e2m1_values
from qtool.checkpoint.dequantized.tensor import Encoded, Found, checked_scales, lacking, misshapen
from qtool.formats.block_floats import E8M0, e8m0_values
from qtool.formats.stored import Stored

_METHOD = "mxfp4"
_BYTES_PER_GROUP = GROUP // CODES_PER_BYTE


def find(settings: Mapping[str, Any], tensors: Mapping[str, Stored], family: object) -> Found | None:
    if str(settings.get("quant_method")).lower() != _METHOD:
        return None
    weights = {}
    for name, stored in tensors.items():
        if name.endswith("_proj_blocks"):
            weight_name = name.removesuffix("_blocks")
            scales = tensors.get(f"{weight_name}_scales")
            if scales is None:
                raise lacking(stored, _METHOD, f"{weight_name}_scales")
            weights[weight_name] = _encoded(stored, scales)
    return Found("MXFP4", _METHOD, weights, has_grid=family == "gpt_oss")


def _encoded(blocks: Stored, scales: Stored) -> Encoded:
    if blocks.dtype != "U8" or blocks.shape[3:] != (_BYTES_PER_GROUP,) or 0 in blocks.shape:
        raise misshapen(blocks, f"U8 [experts, outputs, groups, {_BYTES_PER_GROUP}]")
    experts, outputs, groups, _ = blocks.shape
    if scales.dtype not in E8M0 or scales.shape != (experts, outputs, groups):
        raise misshapen(scales, f"U8 {[experts, outputs, groups]}")

    def decode(start: int, stop: int) -> Tensor:
        rows = slice(start, stop)
        factors = checked_scales(e8m0_values(scales.read(rows=rows)), scales)
        values = e2m1_values(blocks.read(rows=rows)).mul_(factors.unsqueeze(-1))
        return values.flatten(2).transpose(1, 2)

    return Encoded((experts, groups * GROUP, outputs), parts=(blocks, scales), decoder=lambda: decode)
