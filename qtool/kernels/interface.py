"""What a kernel is, and what lies between a decoder's matrix products.

`Kernel` and `Ops` are protocols that a module fulfils with its functions and constants.
"""

from collections.abc import Collection, Hashable, Sequence
from typing import Any, Literal, NamedTuple, Protocol, assert_never

import torch
from torch import Tensor

from qtool.kernels.packed import Packed, PackedExperts
from qtool.numerics.weight import Weight
from qtool.spec import Scheme

GatedActivation = Literal["swiglu", "geglu"]

Feature = Literal[
    "ring",
    "attention gate",
    "attention sinks",
    "wide norms",
    "value norm",
    "borrowed cache",
    "query growth",
    "experts",
    "clamped gate",
    "delta net",
    "short convolution",
]
"""What a set of ops may lack. `Ops` and `AttentionExtras` say what each is."""

L2_NORM_EPS = 1e-6  # Gated DeltaNet adds this to the squared length of a query or a key.


def uses_gelu(activation: GatedActivation) -> bool:
    """Return the flag by which the kernels tell GELU from SiLU. They have no third function."""
    match activation:
        case "swiglu":
            return False
        case "geglu":
            return True
        case unreachable:
            assert_never(unreachable)


class Routing(NamedTuple):
    """How `Ops.route` chooses a token's experts."""

    top_k: int
    sigmoid: bool = False
    """Whether an expert's score is the sigmoid of its logit. Otherwise the scores are the logits' softmax."""
    normalize: bool = True
    groups: int = 1
    top_groups: int = 1
    scale: float = 1.0


class Routes(NamedTuple):
    """Each token's experts. The tensors are contiguous, and stay on the device."""

    ids: Tensor
    """int32 [tokens, top_k], from the best choice to the worst."""
    gates: Tensor
    """float32 [tokens, top_k]."""
    grouping: Any = None
    """What `route` leaves for its own backend's products, such as the choices sorted by expert.

    It is None if another backend's ops chose the experts.
    """


class AttentionExtras(NamedTuple):
    """The ways in which attention may differ from Llama's and Gemma 3's. Each is a `Feature`."""

    gated: bool = False
    """Whether `qkv` ends with heads * dim more columns, by whose sigmoid the output is multiplied."""
    sinks: Tensor | None = None
    """float32 [heads]. Each joins its head's softmax as one more score, unscaled, whose value is zero."""
    wide_norms: bool = False
    """Whether one norm spans all of q's heads and one all of k's, with weights that are as wide."""
    value_norm: bool = False
    """Whether each head of v passes an RMS norm without a weight."""
    borrows: bool = False
    """Whether `qkv` lacks k and v. `cache` is then an earlier block's, which has stored this step's tokens.

    Nothing is stored, and `k_norm` is None even where there is a `q_norm`.
    """
    query_growth: tuple[float, int] | None = None
    """(beta, length): the rotated query at position p is multiplied by 1 + beta * ln(1 + p // length)."""

    def features(self) -> set[Feature]:
        used: dict[Feature, bool] = {
            "attention gate": self.gated,
            "attention sinks": self.sinks is not None,
            "wide norms": self.wide_norms,
            "value norm": self.value_norm,
            "borrowed cache": self.borrows,
            "query growth": self.query_growth is not None,
        }
        return {feature for feature, is_used in used.items() if is_used}


PLAIN_ATTENTION = AttentionExtras()


class DeltaNetWeights(NamedTuple):
    """What `Ops.gated_delta_net` needs beside its input. The tensors are float32 and contiguous."""

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    taps: Tensor
    """The convolution's weight, [taps, channels of q, k and v]. The last tap is for the token itself."""
    decay_rates: Tensor
    """exp(A_log), [value_heads]."""
    dt_bias: Tensor
    """[value_heads]."""
    norm: Tensor
    """The output norm's weight, [value_dim]."""
    eps: float


class InputNorm(NamedTuple):
    """An RMS norm that a product applies to its input. Its weight is contiguous, in the input's dtype."""

    weight: Tensor
    eps: float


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


def check_fusions(
    x: Tensor, w: Packed, *, residual: Tensor | None, norm: InputNorm | None, gate: GatedActivation | None
) -> None:
    """Check the further operands of a `FusingKernel`'s product."""
    if norm and (norm.weight.shape, norm.weight.dtype, norm.weight.stride()) != ((w.columns,), x.dtype, (1,)):
        raise ValueError(f"expected a norm's weight that is contiguous {x.dtype}, of shape {(w.columns,)}")
    if gate and (residual is not None or w.rows % 2):
        raise ValueError("a product with a gate needs an even number of rows, and takes no residual")


def output_width(w: Packed | PackedExperts, gate: GatedActivation | None) -> int:
    return w.rows // 2 if gate else w.rows


def interleaved_rows(count: int) -> Tensor:
    """Return the order that turns [gate | up] into gate 0, up 0, gate 1, up 1 and so on."""
    return torch.arange(count).view(2, -1).T.flatten()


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


class FusingKernel(Kernel, Protocol):
    """A kernel whose product can take in the norm before it and the gated activation after it."""

    def fuses_norm(self, w: Packed, tokens: int) -> bool: ...

    def fuses_gate(self, scheme: Scheme | None) -> bool:
        """This is asked before a weight is packed, and holds for any number of tokens.

        If the kernel has `matmul_experts`, that then takes the keyword `gate` too.
        """

    def matmul(
        self,
        x: Tensor,
        w: Packed,
        bias: Tensor | None,
        residual: Tensor | None,
        *,
        norm: InputNorm | None = None,
        gate: GatedActivation | None = None,
        out_dtype: torch.dtype | None = None,
    ) -> Tensor:
        """With a `norm`, x stands for its RMS norm. That may round otherwise than `Ops.rms_norm` does, but
        stays within fp16's range wherever that does.

        With a `gate`, the caller has packed the rows of w, and ordered the bias, by `interleaved_rows`. The
        result is their gated activation [tokens, rows / 2], made from the float32 sums. There is no residual.

        `out_dtype` is None for x's dtype, or float32 for logits. It is given only beside a norm and no gate.
        """


class ExpertsKernel(Kernel, Protocol):
    """A kernel that also multiplies by stacked experts."""

    def matmul_experts(self, x: Tensor, w: PackedExperts, bias: Tensor | None, routes: Routes) -> Tensor:
        """Return [tokens * top_k, rows], whose row t * top_k + j is x W' + bias of the expert ids[t, j].

        x has a row for each token, which all of its choices read, or else a row for each choice, in the
        result's order. It is rounded as in `matmul`. `bias` is [experts, rows]. The gates are not applied.
        """


class Ops(Hashable, Protocol):
    """All that lies between a decoder's matrix products. Activations are [tokens, width].

    A set of ops names the `Feature`s that it has in `FEATURES`. Those of `ExtendedOps` are features too.
    """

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

        Ops that have the features of `AttentionExtras` take one as the keyword `extras`, which is given only
        where it is not plain. Ops with the feature "ring" accept, for a window, a cache of fewer positions
        than `rope` has, as models/ring.py describes.
        """


class ExtendedOps(Ops, Protocol):
    """The ops of experts and of recurrent mixers. Only those of a backend's `FEATURES` are ever called.

    A recurrent op runs all of a step's sequences, which lie end to end as in a `Step`. If `sequence_starts`
    and `slots` are None, there is one sequence, in slot 0. The op continues each slot's state in place, and
    computes in float32. The caller has emptied the slot of a sequence that starts at position 0.
    """

    def route(self, logits: Tensor, routing: Routing, choice_bias: Tensor | None) -> Routes:
        """Choose each token's experts from its logits [tokens, experts], in float32. It is part of "experts".

        The experts are ranked by their scores plus `choice_bias` (float32 [experts]), and of two equal ones
        the earlier wins. With several `groups` of neighbouring experts, only those in the `top_groups` best
        compete, where a group is ranked by the sum of its two best. The gates are the chosen experts'
        scores without that bias, divided by their sum plus 1e-20 if `normalize`, and multiplied by `scale`.
        """

    def combine(self, y: Tensor, routes: Routes, shared: Tensor | None, shared_gate: Tensor | None) -> Tensor:
        """Return [tokens, width]: the sum of a token's rows of y [tokens * top_k, width] times their gates.

        `shared` [tokens, width] is added last, times the sigmoid of `shared_gate` [tokens, 1] if that is
        given. The sum is made in float32. It is part of "experts".
        """

    def clamped_swiglu(self, x: Tensor, alpha: float, limit: float) -> Tensor:
        """Return (u + 1) * g * sigmoid(alpha * g), where g = min(gate, limit) and u = clamp(up, ±limit).

        x holds gate and up side by side. This is the feature "clamped gate".
        """

    def new_delta_net_state(self, weights: DeltaNetWeights, slots: int) -> tuple[Tensor, ...]:
        """Return tensors [slots, ...] of zeros, in a layout that only `gated_delta_net` knows."""

    def gated_delta_net(
        self,
        x: Tensor,
        positions: Tensor,
        weights: DeltaNetWeights,
        state: Sequence[Tensor],
        sequence_starts: Tensor | None,
        slots: Tensor | None,
    ) -> Tensor:
        """Return [tokens, value_heads * value_dim], for x = [q | k | v | z | b | a]. This is "delta net".

        q and k have `key_heads` heads of `key_dim`, v and z have `value_heads` of `value_dim`, and b and a
        have a column for each value head. Value head h uses key head h // (value_heads / key_heads).

        q, k and v pass a causal convolution of each channel, and then SiLU. Each head of q and of k is
        divided by sqrt(its squared length + L2_NORM_EPS), and q also by sqrt(key_dim). A value head has a
        matrix S [key_dim, value_dim], and for each token:

            S = S * exp(-decay_rate * softplus(a + dt_bias))
            S = S + k (sigmoid(b) * (v - S'k))'
            output = rms_norm(S'q, norm, eps) * silu(z)
        """

    def new_convolution_state(self, taps: Tensor, slots: int) -> tuple[Tensor, ...]:
        """Return tensors [slots, ...] of zeros, in a layout that only `short_convolution` knows."""

    def short_convolution(
        self,
        x: Tensor,
        positions: Tensor,
        taps: Tensor,
        bias: Tensor | None,
        state: Sequence[Tensor],
        sequence_starts: Tensor | None,
        slots: Tensor | None,
    ) -> Tensor:
        """Return C * (convolution(B * u) + bias), for x = [B | C | u]. This is "short convolution".

        The convolution is causal, and of each channel alone. `taps` is float32 [taps, channels], and its last
        row is for the token itself. `bias` is float32 [channels].
        """


def features_of(ops: Ops) -> frozenset[Feature]:
    return frozenset(getattr(ops, "FEATURES", ()))
