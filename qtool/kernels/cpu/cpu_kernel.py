"""The C++ kernels behind the `Kernel` and `Ops` interfaces. csrc/kernels.h describes the packed layouts."""

from collections.abc import Collection
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from qtool.kernels import reference
from qtool.kernels.cpu import arena, experts_ops, mixer_ops, native
from qtool.kernels.cpu.mixer_ops import PANEL
from qtool.kernels.interface import GatedActivation, Packed, PackedExperts, Routes, uses_gelu
from qtool.kernels.sizes import round_up
from qtool.numerics.grids.integer import symmetric_zero
from qtool.numerics.weight import QuantizedWeight, Weight
from qtool.spec import Scheme
from qtool.spec.grids import FLOAT8, INTEGER

NAME = "cpu"
GRIDS = (INTEGER, FLOAT8)
REGIMES = (1, 8)  # One token and several take different code, so the self-test tries both.
FEATURES = experts_ops.FEATURES | mixer_ops.FEATURES

# csrc/ has the same numbers.
PACK_COLUMNS = 8  # A group of integer codes is padded to a multiple of this.
STUB_BYTES = 64
FLOAT_TYPES = {torch.float32: 0, torch.float16: 1, torch.bfloat16: 2}
ROUNDINGS = (None, "int8", "int8-asym", "fp8", "fp8-static")


def supports(
    scheme: Scheme | None, columns: int, device: torch.device, dtypes: Collection[torch.dtype] = ()
) -> str | None:
    if scheme is not None and scheme.type == FLOAT8 and scheme.group(columns) != columns:
        return f"The CPU kernels multiply FP8 weights only with a scale for each row, not {scheme}."
    return native.load_or_reason()


def _to_panels(matrix: Tensor) -> Tensor:
    """Turn [rows, columns] into [panels, columns, PANEL]. The last panel is padded with zeros."""
    rows = round_up(len(matrix), PANEL)
    if rows > len(matrix):
        matrix = F.pad(matrix, (0, 0, 0, rows - len(matrix)))
    return arena.contiguous(matrix.reshape(rows // PANEL, PANEL, -1).transpose(1, 2))


def _pack_integer_codes(weight: QuantizedWeight) -> Tensor:
    """The codes are moved as whole words, which is faster than moving their bytes one at a time."""
    bits = weight.scheme.bits
    groups = weight.codes.reshape(*weight.scales.shape, -1)
    if bits < 4:
        # This shifts 2- and 3-bit codes so that their middle is 8, as int4's is. code - middle is unchanged.
        groups = groups + (symmetric_zero(4) - symmetric_zero(bits))
    if padding := -groups.shape[-1] % PACK_COLUMNS:
        groups = F.pad(groups, (0, padding))
    if bits <= 4:
        # A word holds four columns. Each pack's second word goes into the high nibbles of its first.
        words = groups.contiguous().view(torch.int32).flatten(1)
        return _to_panels(words[:, 0::2] | (words[:, 1::2] << 4))
    # Flipping the top bit turns a code from 0 to 255 into the signed byte code - 128.
    signed = groups ^ symmetric_zero(8)
    return _to_panels(signed.contiguous().view(torch.int16).flatten(1))


def pack(weight: Weight) -> Packed:
    if isinstance(weight, Tensor):
        return Packed(weight, _to_panels(weight))
    assert weight.scheme.type in GRIDS
    if weight.scheme.type == FLOAT8:
        return Packed(weight, _to_panels(weight.codes), _to_panels(weight.scales))
    codes = _pack_integer_codes(weight)
    zeros = None
    if weight.zeros is not None:
        from_middle = weight.zeros.short() - symmetric_zero(weight.scheme.bits)
        zeros = _to_panels(from_middle.to(torch.int8))
    return Packed(weight, codes, _to_panels(weight.scales), zeros)


class WeightFormat(NamedTuple):
    """The numbers that the ops take with a packed weight."""

    rounding: int
    """How the input is rounded, as an index into ROUNDINGS."""
    bits: int
    """The width of a packed integer code, or 0 for floats of any width."""
    rows: int


def format_of(w: Packed | PackedExperts) -> WeightFormat:
    if w.scheme is None:
        return WeightFormat(rounding=0, bits=0, rows=w.rows)
    bits = 0 if w.scheme.type == FLOAT8 else round_up(w.bits, 4)
    return WeightFormat(rounding=ROUNDINGS.index(w.scheme.activations), bits=bits, rows=w.rows)


def matmul(x: Tensor, w: Packed, bias: Tensor | None, residual: Tensor | None) -> Tensor:
    if residual is not None:
        residual = residual.contiguous()
    rounding, bits, rows = format_of(w)
    return native.packed_linear(
        x.contiguous(), w.data, w.scales, w.zeros, bias, residual, w.input_scale, rounding, bits, rows
    )


def matmul_experts(x: Tensor, w: PackedExperts, bias: Tensor | None, routes: Routes) -> Tensor:
    weights = (w.data, w.scales, w.zeros, bias, w.input_scale)
    return native.packed_experts(x.contiguous(), routes.ids.long(), *weights, w.count, *format_of(w))


def read_rows(ids: Tensor, w: Packed, dtype: torch.dtype) -> Tensor:
    """The result is float32, as all the activations are on a CPU."""
    return native.packed_rows(ids, w.data, w.scales, w.zeros, format_of(w).bits, w.rows, w.columns)


def new_cache(
    kv_heads: int, capacity: int, dim: int, dtype: torch.dtype, device: torch.device, fp8: bool = False
) -> Tensor:
    """Return memory that is not initialized, so that a page costs nothing until a position reaches it."""
    if fp8:
        dtype = torch.uint8
    elif dtype != torch.float32:
        # Keys with large biases need fp16's three extra bits more than they need bf16's range. A block that
        # could leave fp16's range asks for float32 (models/cache_range.py).
        dtype = torch.float16
    key_and_value = dim + round_up(dim, PANEL)
    return torch.empty(kv_heads * round_up(capacity, PANEL) * key_and_value, dtype=dtype)


def stub(dtype: torch.dtype = torch.uint8) -> Tensor:
    """Return what an artifact stores in the place of a cache. csrc/attached_memory.h explains it."""
    return torch.zeros(STUB_BYTES // dtype.itemsize, dtype=dtype)


def gated_activation(x: Tensor, activation: GatedActivation) -> Tensor:
    return native.gated_activation(x, gelu=int(uses_gelu(activation)))


attention = mixer_ops.attention
gated_delta_net = mixer_ops.gated_delta_net
new_convolution_state = mixer_ops.new_convolution_state
new_delta_net_state = mixer_ops.new_delta_net_state
short_convolution = mixer_ops.short_convolution
rescale = native.rescale
rms_norm = native.rms_norm

clamped_swiglu = experts_ops.clamped_swiglu
combine = experts_ops.combine
route = experts_ops.route

# Torch's own ops serve for these. They run only where the branches are not fused.
add = reference.add
join = reference.join
reorder = reference.reorder
