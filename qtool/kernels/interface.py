"""What a kernel is. Each is a module that has these functions."""

from collections.abc import Collection, Hashable, Sequence
from typing import Protocol

import torch
from torch import Tensor, nn

from qtool.numerics.weight import QuantizedWeight, Weight, scheme_of
from qtool.spec import Scheme


class Packed(nn.Module):
    """A weight in the layout of the kernel that packed it. It lives only in memory and in artifacts."""

    data: Tensor
    scales: Tensor | None
    zeros: Tensor | None
    input_scale: Tensor | None

    def __init__(
        self, weight: Weight, data: Tensor, scales: Tensor | None = None, zeros: Tensor | None = None
    ) -> None:
        super().__init__()
        self.rows, self.columns = weight.shape
        self.scheme = scheme_of(weight)
        self.bits = weight.scheme.bits if isinstance(weight, QuantizedWeight) else 0
        self.input_scale = weight.input_scale if isinstance(weight, QuantizedWeight) else None
        self.data, self.scales, self.zeros = data, scales, zeros


def check_shapes(
    x: Tensor, w: Packed, bias: Tensor | None, residual: Tensor | None
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """A product's operands, contiguous. On bare pointers, a wrong shape would be read out of bounds."""
    for given, shape in ((x, (len(x), w.columns)), (bias, (w.rows,)), (residual, (len(x), w.rows))):
        if given is not None and (given.shape != shape or given.dtype != x.dtype):
            raise ValueError(f"expected {x.dtype} of shape {shape}, not {given.dtype} {tuple(given.shape)}")
    bias, residual = (None if each is None else each.contiguous() for each in (bias, residual))
    return x.contiguous(), bias, residual


class Kernel(Hashable, Protocol):
    """Multiplies by packed weights. A scheme of None is a float weight."""

    NAME: str

    @property
    def REGIMES(self) -> Sequence[int]:
        """A count of tokens for each of its ways to multiply."""

    def supports(
        self, scheme: Scheme | None, columns: int, device: torch.device, dtypes: Collection[torch.dtype] = ()
    ) -> str | None:
        """None if it can run such a weight, else the reason why not. `dtypes` are its scales' and x's."""

    def pack(self, weight: Weight) -> Packed: ...

    def matmul(self, x: Tensor, w: Packed, bias: Tensor | None, residual: Tensor | None) -> Tensor:
        """x [S, K] W' + bias + residual, with x first rounded as the weight's scheme says."""

    def rows(self, ids: Tensor, w: Packed, dtype: torch.dtype) -> Tensor:
        """Rows ids [1, S] of the weight, as [S, K]. A tied embedding shares the head's packing."""


class Ops(Hashable, Protocol):
    """All that lies between a decoder's matrix products. Activations are [S, width]."""

    NAME: str

    def join(self, parts: Sequence[Tensor]) -> Tensor:
        """Side by side."""

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor: ...

    def swiglu(self, x: Tensor) -> Tensor:
        """silu(gate) * up, where x holds the two side by side."""

    def geglu(self, x: Tensor) -> Tensor:
        """The same with GELU, in its tanh form."""

    def add(self, x: Tensor, y: Tensor) -> Tensor: ...

    def rescale(self, x: Tensor, gain: float, cap: float) -> Tensor:
        """x * gain, and then, unless `cap` is 0, cap * tanh(that / cap)."""

    def reorder(self, x: Tensor, order: Tensor) -> Tensor:
        """x[:, order], for int32 `order`."""

    def new_cache(
        self,
        kv_heads: int,
        capacity: int,
        dim: int,
        dtype: torch.dtype,
        device: torch.device,
        fp8: bool = False,
    ) -> Tensor:
        """One layer's empty KV cache, for a model of this dtype, in a layout that only `attention` knows.

        `fp8` says that `attention` will be given `kv_scales`.
        """

    def attention(
        self,
        qkv: Tensor,
        input_pos: Tensor,
        rope: Tensor,
        cache: Tensor,
        q_norm: Tensor | None,
        k_norm: Tensor | None,
        heads: int,
        kv_heads: int,
        window: int,
        eps: float,
        kv_scales: Tensor | None = None,
        cap: float = 0.0,
        bias: Tensor | None = None,
    ) -> Tensor:
        """Normalise and rotate q and k, store k and v at consecutive `input_pos`, and attend.

        `rope` is [capacity, dim], cosines then sines. A `window` of 0 is no window.
        With `kv_scales` (float32 [2]), k and v are rounded to E4M3 on those scales. `cap` is for the
        scores, as in `rescale`. A float32 `bias`, which is given only with 16-bit activations, is first added
        to `qkv`, with no rounding to 16 bits.
        """
