"""The self-tests of a `FusingKernel`'s norm and gate. If one fails, it runs as a launch of its own."""

import functools
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from qtool.kernels import reference, selftest
from qtool.kernels.gpu import launch
from qtool.kernels.interface import FusingKernel, GatedActivation, InputNorm, interleaved_rows
from qtool.kernels.selftest import (
    Pairs,
    product_rows,
    remembered,
    seeded_noise,
    token_counts,
    uneven_weight,
)
from qtool.spec import Scheme

_EPS = 0.5  # This is large enough to be missed.


def _in_each_division(multiply: Callable[[], Tensor]) -> Iterator[Tensor]:
    """A case this small is divided among the processors, where a large one is not."""
    yield multiply()
    with launch.undivided():
        undivided = multiply()
    yield undivided


@remembered
def check_fusion(
    kernel: FusingKernel,
    scheme: Scheme | None,
    *,
    norm: bool,
    gate: GatedActivation | None,
    stored: torch.dtype,
    dtype: torch.dtype,
    device: torch.device,
) -> str | None:
    """Return what is wrong with a kernel's products that take a norm, a gate or both, if anything.

    `stored` is the dtype of the weight's scales or floats, and `dtype` is that of the activations.
    """

    def pairs() -> Pairs:
        noise = seeded_noise()
        weight = uneven_weight(noise, product_rows(device), scheme, stored, gated=gate is not None)
        rows, columns = weight.shape
        order = interleaved_rows(rows) if gate else torch.arange(rows)
        packed = kernel.pack(weight[order].to(device))
        plain = reference.pack(weight)
        bias = noise(rows).to(dtype)
        gains = (1 + noise(columns) / 2).to(dtype)
        multiply = functools.partial(
            kernel.matmul,
            w=packed,
            bias=bias[order].to(device),
            residual=None,
            norm=InputNorm(gains.to(device), _EPS) if norm else None,
            gate=gate,
        )

        for tokens in token_counts(kernel, device):
            if norm and not kernel.fuses_norm(packed, tokens):
                continue
            # The tokens differ in size, so that none can pass with another's norm.
            x = (noise(tokens, columns) * torch.linspace(0.5, 1.5, tokens)[:, None]).to(dtype)
            inputs = reference.rms_norm(x.float(), gains.float(), _EPS) if norm else x.float()
            right = reference.matmul(inputs, plain, bias.float(), None)
            if gate:
                right = reference.gated_activation(right, gate)
            for found in _in_each_division(functools.partial(multiply, x.to(device))):
                yield found, right
            if not gate:
                with launch.undivided():
                    logits = multiply(x.to(device), out_dtype=torch.float32)
                yield logits, right

    return selftest.verdict(kernel.NAME, device, pairs)
