"""What a kernel is, and what lies between a decoder's matrix products.

`Kernel` and `Ops` are protocols that a module fulfils with its functions and constants.
"""

from collections.abc import Collection, Hashable, Sequence
from typing import Literal, Protocol, assert_never

import torch
from torch import Tensor, nn

from qtool.numerics.weight import QuantizedWeight, Weight, scheme_of
from qtool.spec import Scheme

GatedActivation = Literal["swiglu", "geglu"]


def uses_gelu(activation: GatedActivation) -> bool:
    """Return the flag by which the kernels tell GELU from SiLU. They have no third function."""
    match activation:
        case "swiglu":
            return False
        case "geglu":
            return True
        case unreachable:
            assert_never(unreachable)


class Packed(nn.Module):
    """A weight in the layout of the kernel that packed it. It lives only in memory and in artifacts.

    A float weight has no scheme, and its `bits` are 0.
    """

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
        self.bits = self.scheme.bits if self.scheme else 0
        self.input_scale = weight.input_scale if isinstance(weight, QuantizedWeight) else None
        self.data = data
        self.scales = scales
        self.zeros = zeros


def check_shapes(
    x: Tensor, w: Packed, bias: Tensor | None, residual: Tensor | None
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """Check a product's operands, and return them contiguous.

    A kernel works on bare pointers, so it would read a tensor of the wrong shape out of bounds.
    """
    tokens = len(x)
    for given, shape in ((x, (tokens, w.columns)), (bias, (w.rows,)), (residual, (tokens, w.rows))):
        if given is not None and (given.shape != shape or given.dtype != x.dtype):
            raise ValueError(f"expected {x.dtype} of shape {shape}, not {given.dtype} {tuple(given.shape)}")
    bias = None if bias is None else bias.contiguous()
    residual = None if residual is None else residual.contiguous()
    return x.contiguous(), bias, residual


class Kernel(Hashable, Protocol):
    """Multiplies by packed weights. A scheme of None stands for a float weight."""

    NAME: str

    @property
    def GRIDS(self) -> Collection[str]:
        """The names of the grids whose codes it understands. It is never given a weight on another."""

    @property
    def REGIMES(self) -> Sequence[int]:
        """A number of tokens for each of its ways to multiply. The self-test tries them all."""

    def supports(
        self, scheme: Scheme | None, columns: int, device: torch.device, dtypes: Collection[torch.dtype] = ()
    ) -> str | None:
        """Return why it cannot run such a weight, or None if it can.

        `dtypes` holds the dtypes of the weight's scales and of the activations.
        """

    def pack(self, weight: Weight) -> Packed: ...

    def matmul(self, x: Tensor, w: Packed, bias: Tensor | None, residual: Tensor | None) -> Tensor:
        """Return x W' + bias + residual, where x [tokens, columns] is first rounded as the scheme says."""

    def read_rows(self, ids: Tensor, w: Packed, dtype: torch.dtype) -> Tensor:
        """Look up the rows `ids` as [tokens, columns], so that a tied embedding can share the head's data."""


class Ops(Hashable, Protocol):
    """All that lies between a decoder's matrix products. Activations are [tokens, width]."""

    NAME: str

    def join(self, parts: Sequence[Tensor]) -> Tensor:
        """Concatenate activations along their width."""

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor: ...

    def gated_activation(self, x: Tensor, activation: GatedActivation) -> Tensor:
        """Return silu(gate) * up for SwiGLU, or gelu(gate) * up for GeGLU, with GELU in its tanh form.

        x holds gate and up side by side.
        """

    def add(self, x: Tensor, y: Tensor) -> Tensor: ...

    def rescale(self, x: Tensor, scale: float, softcap: float) -> Tensor:
        """Return y = x * scale, or softcap * tanh(y / softcap) if `softcap` is not 0."""

    def reorder(self, x: Tensor, order: Tensor) -> Tensor:
        """Return x[:, order], for an int32 `order`."""

    def new_cache(
        self,
        kv_heads: int,
        capacity: int,
        dim: int,
        dtype: torch.dtype,
        device: torch.device,
        fp8: bool = False,
    ) -> Tensor:
        """One block's empty KV cache, for a model of this dtype, in a layout that only `attention` knows.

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
        softcap: float = 0.0,
        bias: Tensor | None = None,
    ) -> Tensor:
        """Normalise and rotate q and k, store k and v at consecutive `input_pos`, and attend.

        `rope` is [capacity, dim], cosines then sines. A `window` of 0 is no window.
        With `kv_scales` (float32 [2]), k and v are rounded to E4M3 on those scales. `softcap` is for the
        scores, as in `rescale`. A float32 `bias`, which is given only with 16-bit activations, is first added
        to `qkv`, with no rounding to 16 bits.
        """
