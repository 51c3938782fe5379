"""The ops between a decoder's matrix products on a GPU, as launches of Triton kernels.

`Ops`, in kernels/interface.py, says what each computes. None of them waits for the device or does arithmetic
in torch, so a whole step can be captured as a CUDA graph, or recorded for an artifact.
"""

from collections.abc import Sequence
from typing import get_args

import torch
from torch import Tensor

from qtool.kernels.gpu import attention_ops, expert_ops, recurrent_ops
from qtool.kernels.gpu.launch import Launch, next_power_of_two
from qtool.kernels.interface import Feature, GatedActivation, uses_gelu
from qtool.kernels.sizes import ceil_div

NAME = "triton-ops"
FEATURES: frozenset[Feature] = frozenset(get_args(Feature))

new_cache = attention_ops.new_cache
attention = attention_ops.attention
route = expert_ops.route
combine = expert_ops.combine
new_delta_net_state = recurrent_ops.new_delta_net_state
gated_delta_net = recurrent_ops.gated_delta_net
new_convolution_state = recurrent_ops.new_convolution_state
short_convolution = recurrent_ops.short_convolution

_BLOCK = 1024  # One program of a pointwise kernel takes this many columns.
_NORM_COLUMNS_PER_WARP = 512
_NORM_MAX_WARPS = 16


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    tokens, width = x.shape
    y = x.new_empty(tokens, width)
    block = next_power_of_two(width)
    Launch(
        "pointwise.rms_norm",
        grid=(tokens,),
        arguments=(x.contiguous(), weight, y, float(eps)),
        constants={"WIDTH": width, "BLOCK": block},
        warps=min(ceil_div(block, _NORM_COLUMNS_PER_WARP), _NORM_MAX_WARPS),
    ).run()
    return y


def gated_activation(x: Tensor, activation: GatedActivation) -> Tensor:
    width = x.shape[1] // 2
    y = x.new_empty(len(x), width)
    Launch(
        "pointwise.gated_activation",
        grid=(len(x), ceil_div(width, _BLOCK)),
        arguments=(x.contiguous(), y),
        constants={"WIDTH": width, "GELU": uses_gelu(activation), "BLOCK": _BLOCK},
    ).run()
    return y


def clamped_swiglu(x: Tensor, alpha: float, limit: float) -> Tensor:
    width = x.shape[1] // 2
    y = x.new_empty(len(x), width)
    Launch(
        "pointwise.clamped_swiglu",
        grid=(len(x), ceil_div(width, _BLOCK)),
        arguments=(x.contiguous(), y, float(alpha), float(limit)),
        constants={"WIDTH": width, "BLOCK": _BLOCK},
    ).run()
    return y


def _elementwise(
    x: Tensor,
    *,
    order: Tensor | None = None,
    scale: float = 1.0,
    softcap: float = 0.0,
    addend: Tensor | None = None,
) -> Tensor:
    tokens, input_width = x.shape
    width = input_width if order is None else len(order)
    y = x.new_empty(tokens, width)
    Launch(
        "pointwise.elementwise",
        grid=(tokens, ceil_div(width, _BLOCK)),
        arguments=(x.contiguous(), order, addend, y, float(scale)),
        constants={
            "INPUT_WIDTH": input_width,
            "WIDTH": width,
            "SOFTCAP": softcap,
            "BLOCK": _BLOCK,
        },
    ).run()
    return y


def add(x: Tensor, y: Tensor) -> Tensor:
    return _elementwise(x, addend=y.contiguous())


def rescale(x: Tensor, scale: float, softcap: float) -> Tensor:
    return _elementwise(x, scale=scale, softcap=softcap)


def reorder(x: Tensor, order: Tensor) -> Tensor:
    return _elementwise(x, order=order)


def _copy_rows(x: Tensor, y: Tensor, *, rows: Tensor | None = None, first_column: int = 0) -> None:
    width = x.shape[1]
    Launch(
        "pointwise.copy_rows",
        grid=(len(y), ceil_div(width, _BLOCK)),
        arguments=(x.contiguous(), rows, y),
        constants={"WIDTH": width, "OUTPUT_WIDTH": y.shape[1], "FIRST_COLUMN": first_column, "BLOCK": _BLOCK},
    ).run()


def take_rows(x: Tensor, rows: Tensor) -> Tensor:
    """Return x[rows], for int64 `rows` on the device, none of which is negative."""
    y = x.new_empty(len(rows), x.shape[1])
    _copy_rows(x, y, rows=rows)
    return y


def to_float32(x: Tensor) -> Tensor:
    if x.dtype == torch.float32:
        return x
    y = x.new_empty(x.shape, dtype=torch.float32)
    _copy_rows(x, y)
    return y


def join(parts: Sequence[Tensor]) -> Tensor:
    y = parts[0].new_empty(len(parts[0]), sum(part.shape[1] for part in parts))
    first_column = 0
    for part in parts:
        _copy_rows(part, y, first_column=first_column)
        first_column += part.shape[1]
    return y
