"""The C++ kernels. csrc/kernels.h describes the layouts that are packed here."""

from collections.abc import Collection

import torch
from torch import Tensor
from torch.nn import functional as F

from qtool.kernels import reference
from qtool.kernels.cpu import arena, native
from qtool.kernels.interface import Packed
from qtool.numerics.grids.integer import symmetric_zero
from qtool.numerics.weight import Weight
from qtool.spec import Scheme
from qtool.spec.grids import FLOAT8, INTEGER

NAME = "cpu"
GRIDS = (INTEGER, FLOAT8)
REGIMES = (1, 8)
PANEL = 16
CACHE_HEADER = 64  # bytes
# As csrc/kernels.h numbers them.
FLOATS = {torch.float32: 0, torch.float16: 1, torch.bfloat16: 2}
ROUNDINGS = (None, "int8", "int8-asym", "fp8", "fp8-static")


def supports(
    scheme: Scheme | None, columns: int, device: torch.device, dtypes: Collection[torch.dtype] = ()
) -> str | None:
    if scheme is not None and scheme.type == FLOAT8 and scheme.group(columns) != columns:
        return f"The CPU kernels multiply FP8 weights only with a scale for each row, not {scheme}."
    return native.missing()


def _panels(matrix: Tensor) -> Tensor:
    """[N, C] -> [N / 16, C, 16]."""
    if len(matrix) % PANEL:
        matrix = F.pad(matrix, (0, 0, 0, -len(matrix) % PANEL))
    return arena.contiguous(matrix.reshape(len(matrix) // PANEL, PANEL, -1).transpose(1, 2))


def pack(weight: Weight) -> Packed:
    if isinstance(weight, Tensor):
        return Packed(weight, _panels(weight))
    assert weight.scheme.type in GRIDS
    if weight.scheme.type == FLOAT8:
        return Packed(weight, _panels(weight.codes), _panels(weight.scales))
    groups = weight.codes.reshape(*weight.scales.shape, -1)
    if weight.scheme.bits < 4:
        groups = groups + (
            8 - symmetric_zero(weight.scheme.bits)
        )  # the same values, in the middle of the int4 grid
    if groups.shape[-1] % 8:
        groups = F.pad(groups, (0, -groups.shape[-1] % 8))
    # Whole words move faster than their bytes would, one at a time.
    if weight.scheme.bits <= 4:
        words = groups.contiguous().view(torch.int32).flatten(1)
        data = _panels(words[:, 0::2] | words[:, 1::2] << 4)
    else:
        data = _panels((groups ^ 128).contiguous().view(torch.int16).flatten(1))
    zeros = None
    if weight.zeros is not None:
        zeros = _panels((weight.zeros.short() - symmetric_zero(weight.scheme.bits)).to(torch.int8))
    return Packed(weight, data, _panels(weight.scales), zeros)


def _bits(w: Packed) -> int:
    """The width of a packed integer code, or 0 for floats of any width."""
    return 0 if w.scheme is None or w.scheme.type == FLOAT8 else 4 if w.bits <= 4 else 8


def format_of(w: Packed) -> tuple[int, int, int]:
    """The numbers that the ops take with a weight: its input's rounding, its bits and its rows."""
    return ROUNDINGS.index(w.scheme.activations if w.scheme else None), _bits(w), w.rows


def matmul(x: Tensor, w: Packed, bias: Tensor | None, residual: Tensor | None) -> Tensor:
    residual = None if residual is None else residual.contiguous()
    return native.linear(
        x.contiguous(), w.data, w.scales, w.zeros, bias, residual, w.input_scale, *format_of(w)
    )


def rows(ids: Tensor, w: Packed, dtype: torch.dtype) -> Tensor:
    return native.rows(ids, w.data, w.scales, w.zeros, _bits(w), w.rows, w.columns)


def new_cache(
    kv_heads: int, capacity: int, dim: int, dtype: torch.dtype, device: torch.device, fp8: bool = False
) -> Tensor:
    # Keys with large biases need fp16's three extra bits more than they need bf16's range. A layer that
    # could leave fp16's range asks for float32 (models/cache_range.py).
    dtype = torch.uint8 if fp8 else torch.float32 if dtype == torch.float32 else torch.float16
    header = CACHE_HEADER // dtype.itemsize
    elements = kv_heads * (capacity + -capacity % PANEL) * (2 * dim + -dim % PANEL)
    cache = torch.empty(header + elements, dtype=dtype)  # untouched pages cost no memory
    cache[:header] = 0
    return cache


def cache_stub(cache: Tensor) -> Tensor:
    """What an artifact stores in place of a cache. The attention op allocates the rest on first use."""
    return cache.new_zeros(CACHE_HEADER // cache.itemsize)


def geglu(x: Tensor) -> Tensor:
    return native.swiglu(x, 1)


join, add, reorder = reference.join, reference.add, reference.reorder
rescale = native.rescale
rms_norm = native.normalize
swiglu = native.swiglu
attention = native.attention
