"""Whether a layer's keys and values suit an fp16 cache, judged from its weights alone."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from qtool.models.config import DecoderConfig
from qtool.models.layout import BranchLayout
from qtool.numerics.weight import Weight, dense, row_chunks

_FP16 = torch.finfo(torch.float16)
_ROUNDING_MARGIN = 2  # Rounding an activation to a grid that holds zero at most doubles it.


def fits_fp16(config: DecoderConfig, layout: BranchLayout, weights: Mapping[str, Weight]) -> bool:
    """Whether no input can make a key or a value overflow fp16, and typical ones are not subnormal in it.

    An RMS norm of width n gives g * u, where |u| <= sqrt(n). So by the Cauchy-Schwarz inequality, a row w
    with the bias b gives at most |w * g| sqrt(n) + |b|, and for a random u about |w * g| + |b|.
    """
    _, key_module, value_module = layout.in_proj.rows
    gains = _gains(config, layout.norm, weights)
    values, largest_value = _output_sizes(value_module, gains, layout.in_proj.bias, weights)
    if layout.head_norms:
        keys = _gains(config, layout.head_norms[1], weights).abs()
        largest_key = float(keys.max()) * math.sqrt(config.head_dim)
    else:
        keys, largest_key = _output_sizes(key_module, gains, layout.in_proj.bias, weights)

    # The rotary table scales the keys, and its rotation can move a whole pair into one element.
    rope = config.second_rope if layout.rope and config.second_rope else config.rope
    key_scale = rope.attention_factor * math.sqrt(config.attention_gain)
    largest = max(largest_key * key_scale * math.sqrt(2), largest_value)
    typical = min(float(keys.median()) * key_scale, float(values.median()))
    return largest * _ROUNDING_MARGIN <= _FP16.max and typical >= _FP16.smallest_normal


def _gains(config: DecoderConfig, norm: str, weights: Mapping[str, Weight]) -> Tensor:
    return dense(weights[f"{norm}.weight"]) + config.norm_offset


def _output_sizes(
    module: str, gains: Tensor, has_bias: bool, weights: Mapping[str, Weight]
) -> tuple[Tensor, float]:
    """The typical size of each output of a linear after a norm, and the most that any of them can reach."""
    weight = weights[f"{module}.weight"]
    lengths = torch.cat([(dense(weight[rows]) * gains).norm(dim=1) for rows in row_chunks(weight.shape)])
    bias = dense(weights[f"{module}.bias"]).abs() if has_bias else 0
    largest = (lengths * math.sqrt(len(gains)) + bias).max()
    return lengths + bias, float(largest)
