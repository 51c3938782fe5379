"""Whether a block's keys and values suit an fp16 cache, judged from its weights alone."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from qtool.models.branch import Norm
from qtool.models.mixers import Attention
from qtool.numerics.weight import Weight, dense, row_chunks

_FP16 = torch.finfo(torch.float16)
_ROUNDING_MARGIN = 2  # Rounding an activation to a grid that holds zero at most doubles it.


def fits_fp16(attention: Attention, weights: Mapping[str, Weight], key_scale: float) -> bool:
    """Return whether no input can make a key or a value overflow fp16, and typical ones are not subnormal.

    An RMS norm of width n and weight g gives g * u, where |u| <= sqrt(n). By the Cauchy-Schwarz inequality,
    a row w with the bias b gives at most |w * g| sqrt(n) + |b|, and for a random u about |w * g| + |b|.
    The rotary table multiplies the keys by `key_scale`.
    """
    _, key_module, value_module = attention.in_proj.rows_by_module
    typical_values, largest_value = _output_sizes(attention, value_module, weights)
    if attention.k_norm:
        typical_keys = _norm_weight(attention.k_norm, weights).abs()
        largest_key = float(typical_keys.max()) * math.sqrt(attention.head_dim)
    else:
        typical_keys, largest_key = _output_sizes(attention, key_module, weights)

    # The rotation can move the whole length of a pair into one of its elements.
    largest = max(largest_key * key_scale * math.sqrt(2), largest_value)
    typical = min(float(typical_keys.median()) * key_scale, float(typical_values.median()))
    return largest * _ROUNDING_MARGIN <= _FP16.max and typical >= _FP16.smallest_normal


def _norm_weight(norm: Norm, weights: Mapping[str, Weight]) -> Tensor:
    return dense(weights[f"{norm.name}.weight"]) + norm.offset


def _output_sizes(attention: Attention, module: str, weights: Mapping[str, Weight]) -> tuple[Tensor, float]:
    """Return the typical size of each output of k or v, and the most that any of them can reach."""
    norm_weight = _norm_weight(attention.input_norm, weights)
    weight = weights[f"{module}.weight"]
    lengths = torch.cat(
        [(dense(weight[rows]) * norm_weight).norm(dim=1) for rows in row_chunks(weight.shape)]
    )
    bias = dense(weights[f"{module}.bias"]).abs() if attention.qkv_bias else 0
    largest = (lengths * math.sqrt(len(norm_weight)) + bias).max()
    return lengths + bias, float(largest)
