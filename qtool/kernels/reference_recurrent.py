"""The ops of recurrent mixers in plain torch. `ExtendedOps` says what each computes."""

from collections.abc import Iterator, Sequence
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn import functional as F

from qtool.kernels.interface import L2_NORM_EPS, DeltaNetWeights

_CHUNK = 64  # The delta rule takes this many tokens at once.


def _sequences(
    positions: Tensor, state: Sequence[Tensor], sequence_starts: Tensor | None, slots: Tensor | None
) -> Iterator[tuple[slice, list[Tensor]]]:
    """Yield each sequence's rows and its slot of the state, which is emptied if the sequence starts here."""
    starts = [0, len(positions)] if sequence_starts is None else sequence_starts.tolist()
    for (start, stop), slot in zip(pairwise(starts), [0] if slots is None else slots.tolist(), strict=True):
        own = [tensor[slot] for tensor in state]
        if positions[start] == 0:
            for tensor in own:
                tensor.zero_()
        yield slice(start, stop), own


def _convolve(x: Tensor, taps: Tensor, history: Tensor) -> Tensor:
    """Convolve each channel of x. `history` holds the rows before it, and moves on past it."""
    extended = torch.cat([history, x])
    history.copy_(extended[len(x) :])
    y = torch.zeros_like(x)
    for index, tap in enumerate(taps):
        y.addcmul_(extended[index : index + len(x)], tap)
    return y


def new_convolution_state(taps: Tensor, slots: int) -> tuple[Tensor, ...]:
    """Return the last inputs, [slots, taps - 1, channels], with the oldest first."""
    return (taps.new_zeros(slots, len(taps) - 1, taps.shape[1]),)


def short_convolution(
    x: Tensor,
    positions: Tensor,
    taps: Tensor,
    bias: Tensor | None,
    state: Sequence[Tensor],
    sequence_starts: Tensor | None,
    slots: Tensor | None,
) -> Tensor:
    input_gate, output_gate, inputs = x.float().chunk(3, -1)
    gated = input_gate * inputs
    sequences = _sequences(positions, state, sequence_starts=sequence_starts, slots=slots)
    y = torch.cat([_convolve(gated[rows], taps, history) for rows, (history,) in sequences])
    if bias is not None:
        y += bias
    return (output_gate * y).to(x.dtype)


def new_delta_net_state(weights: DeltaNetWeights, slots: int) -> tuple[Tensor, ...]:
    """Return the convolution's state, and the matrices [slots, value_heads, key_dim, value_dim]."""
    matrices = weights.taps.new_zeros(slots, weights.value_heads, weights.key_dim, weights.value_dim)
    return *new_convolution_state(weights.taps, slots), matrices


def gated_delta_net(
    x: Tensor,
    positions: Tensor,
    weights: DeltaNetWeights,
    state: Sequence[Tensor],
    sequence_starts: Tensor | None,
    slots: Tensor | None,
) -> Tensor:
    sequences = _sequences(positions, state, sequence_starts=sequence_starts, slots=slots)
    outputs = [
        _delta_net_of_sequence(x[rows].float(), weights, history=history, matrices=matrices)
        for rows, (history, matrices) in sequences
    ]
    return torch.cat(outputs).to(x.dtype)


def _unit_length(x: Tensor) -> Tensor:
    return x * torch.rsqrt(x.square().sum(-1, keepdim=True) + L2_NORM_EPS)


def _delta_net_of_sequence(x: Tensor, weights: DeltaNetWeights, history: Tensor, matrices: Tensor) -> Tensor:
    heads = weights.value_heads
    key_width = weights.key_heads * weights.key_dim
    value_width = heads * weights.value_dim
    qkv, z, b, a = x.split([2 * key_width + value_width, value_width, heads, heads], -1)
    q, k, v = F.silu(_convolve(qkv, weights.taps, history)).split([key_width, key_width, value_width], -1)

    def by_value_head(columns: Tensor, dim: int) -> Tensor:
        by_head = columns.unflatten(-1, (-1, dim)).transpose(0, 1)
        return by_head.repeat_interleave(heads // len(by_head), 0)

    q = _unit_length(by_value_head(q, weights.key_dim)) / weights.key_dim**0.5
    k = _unit_length(by_value_head(k, weights.key_dim))
    v = by_value_head(v, weights.value_dim)
    beta = by_value_head(b.sigmoid(), 1)
    log_decay = by_value_head(-weights.decay_rates * F.softplus(a + weights.dt_bias), 1)

    chunks = [slice(start, start + _CHUNK) for start in range(0, len(x), _CHUNK)]
    outputs = [
        _delta_rule(
            matrices,
            q=q[:, rows],
            k=k[:, rows],
            v=v[:, rows],
            beta=beta[:, rows],
            log_decay=log_decay[:, rows],
        )
        for rows in chunks
    ]
    y = F.rms_norm(torch.cat(outputs, 1), (weights.value_dim,), weights.norm, eps=weights.eps)
    return y.transpose(0, 1).flatten(1) * F.silu(z)


def _delta_rule(
    matrices: Tensor, *, q: Tensor, k: Tensor, v: Tensor, beta: Tensor, log_decay: Tensor
) -> Tensor:
    """Move the matrices S past a chunk of tokens, and return its outputs (Yang et al., 2024).

    The arguments are [heads, tokens, ...]. Let g_i be the decay from the chunk's start to token i, and D_ij
    that from token j to token i. Token i adds k_i u_i' to S, and the corrections u solve a triangular system:

        u_i + beta_i sum_{j < i} D_ij (k_i . k_j) u_j = beta_i (v_i - g_i S'k_i)
        output_i = g_i S'q_i + sum_{j <= i} D_ij (q_i . k_j) u_j
    """
    tokens = q.shape[1]
    from_start = log_decay.cumsum(1).exp()
    # Each exponent is summed by itself. As a difference of two long sums, a small one would lose its digits.
    between = log_decay.expand(-1, -1, tokens).tril(-1).cumsum(1).exp().tril()
    corrections = torch.linalg.solve_triangular(
        beta * between * (k @ k.mT), beta * (v - from_start * (k @ matrices)), upper=False, unitriangular=True
    )
    outputs = from_start * (q @ matrices) + (between * (q @ k.mT)) @ corrections
    matrices.mul_(from_start[:, -1:]).baddbmm_(k.mT * between[:, -1:], corrections)
    return outputs
