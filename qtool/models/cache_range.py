"""Whether a block's keys and values suit an fp16 cache, judged from its weights alone."""

import math
from collections.abc import Mapping
from functools import partial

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
    input_norm = attention.input_norm
    if input_norm is None:
        return False  # Nothing bounds the residual stream itself.
    key_module, value_module = (rows.module for rows in attention.product_rows(attention.in_proj)[1:3])
    output_sizes = partial(_output_sizes, weights=weights, input_norm=input_norm, bias=attention.qkv_bias)
    if attention.value_norm:
        typical_values = torch.ones(1)
        largest_value = math.sqrt(attention.head_dim)
    else:
        typical_values, largest_value = output_sizes(value_module)
    if attention.k_norm:
        typical_keys = _norm_weight(attention.k_norm, weights).abs()
        largest_key = float(typical_keys.max()) * math.sqrt(attention.k_norm.width)
    else:
        typical_keys, largest_key = output_sizes(key_module)

    # The rotation can move the whole length of a pair into one of its elements.
    largest = max(largest_key * key_scale * math.sqrt(2), largest_value)
    typical = min(float(typical_keys.median()) * key_scale, float(typical_values.median()))
    return largest * _ROUNDING_MARGIN <= _FP16.max and typical >= _FP16.smallest_normal


def _norm_weight(norm: Norm, weights: Mapping[str, Weight]) -> Tensor:
    return dense(weights[f"{norm.name}.weight"]) + norm.offset


def _output_sizes(
    module: str, *, weights: Mapping[str, Weight], input_norm: Norm, bias: bool
) -> tuple[Tensor, float]:
    """Return the typical size of each output of k or v, and the most that any of them can reach."""
    norm_weight = _norm_weight(input_norm, weights)
    weight = weights[f"{module}.weight"]
    lengths = torch.cat(
        [(dense(weight[rows]) * norm_weight).norm(dim=1) for rows in row_chunks(weight.shape)]
    )
    offsets = dense(weights[f"{module}.bias"]).abs() if bias else 0
    largest = (lengths * math.sqrt(len(norm_weight)) + offsets).max()
    return lengths + offsets, float(largest)
