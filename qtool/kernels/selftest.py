"""Before a kernel first serves on a device, it must agree with the reference on a small case.

A driver, a compiler or a GPU that nobody has tried can give wrong numbers without any error.
"""

import functools
import os
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from qtool.errors import UnavailableError, cause_in
from qtool.kernels import reference
from qtool.kernels.gpu import launch
from qtool.kernels.interface import Kernel, Ops
from qtool.numerics.weight import Weight, dense, rounded
from qtool.spec import Scheme

LIMIT = 0.03  # of a token's relative distance. bf16 and the CPU's int8 activations stay under a third of it
_DEPTH = 1280  # enough for every pipeline to use its stages twice
_ROWS = 328  # more than the widest tile
_CPU = torch.device("cpu")

Pairs = Iterator[tuple[Tensor, Tensor]]  # a kernel's results, beside the right ones


class AttentionForm(NamedTuple):
    """What the attention kernels are compiled for."""

    share: int = 2  # query heads to a KV head
    dim: int = 64
    norms: bool = False
    window: bool = False
    fp8: bool = False
    cap: float = 0.0
    extras: bool = False  # whether the model needs GeGLU, `add`, `rescale` or `reorder`
    bias: bool = False  # whether q, k and v have biases


USUAL = AttentionForm()


def skipped(name: str) -> str | None:
    if name in os.environ.get("QTOOL_SKIP_KERNELS", "").replace(",", " ").lower().split():
        return f"QTOOL_SKIP_KERNELS names the {name} kernel."
    return None


def _verdict(name: str, device: torch.device, pairs: Callable[[], Pairs]) -> str | None:
    if reason := skipped(name):
        return reason
    try:
        for found, right in pairs():
            distance = float(((found.float().cpu() - right).norm(dim=1) / right.norm(dim=1)).max())
            if not distance <= LIMIT:
                return (
                    f"The {name} kernel is wrong here: on a test case it is {distance:.0%} off the reference."
                )
    except (MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:  # a compiler's or a driver's, of any type
        failure = f"The {name} kernel failed here: {cause_in(str(error)) or type(error).__name__}"
        _check_usable(device, f"{failure}. Run again with QTOOL_SKIP_KERNELS={name}.")
        return failure
    return None


def _check_usable(device: torch.device, message: str) -> None:
    """After a bad address, a process can run nothing more on that GPU."""
    try:
        torch.ones(1, device=device).item()
    except RuntimeError as error:
        raise UnavailableError(message) from error


def _noise() -> Callable[..., Tensor]:
    return functools.partial(torch.randn, generator=torch.Generator().manual_seed(0))


def _weight(matrix: Tensor, scheme: Scheme | None, dtype: torch.dtype) -> Weight:
    if scheme is None:
        return matrix.to(dtype)
    return replace(
        rounded(matrix, scheme, dtype), input_scale=torch.tensor([0.01]) if scheme.static else None
    )


@functools.cache
def check_kernel(
    kernel: Kernel, scheme: Scheme | None, stored: torch.dtype, dtype: torch.dtype, device: torch.device
) -> str | None:
    """What is wrong with its products of such weights, if anything. Each of its regimes is tried."""
    on_gpu = device.type != "cpu"  # an interpreter would take minutes over the larger cases

    def pairs() -> Pairs:
        noise, rows, group = _noise(), _ROWS if on_gpu else 72, scheme.group(_DEPTH) if scheme else _DEPTH
        columns = group * max(_DEPTH // group, 1 + bool(scheme and scheme.groupsize))
        weight = _weight(noise(rows, columns) * noise(rows, 1).exp() / columns**0.5, scheme, stored)
        packed, plain, ids = kernel.pack(weight.to(device)), reference.pack(weight), torch.tensor([[70, 3]])
        yield kernel.rows(ids.to(device), packed, dtype), dense(weight[ids[0]])
        for tokens in (*kernel.REGIMES, *[2 * kernel.REGIMES[-1] + 4] * on_gpu):
            tokens -= tokens > 1
            x, bias, residual = (
                noise(shape).to(dtype) for shape in ((tokens, columns), rows, (tokens, rows))
            )
            right = reference.matmul(x.float(), plain, bias.float(), residual.float())
            given = x.to(device), packed, bias.to(device), residual.to(device)
            yield kernel.matmul(*given), right
            if tokens > 1:  # a case this small is divided among the processors, where a large one is not
                with launch.undivided():
                    whole = kernel.matmul(*given)
                yield whole, right

    return _verdict(kernel.NAME, device, pairs)


@functools.cache
def check_ops(ops: Ops, dtype: torch.dtype, device: torch.device, form: AttentionForm = USUAL) -> str | None:
    """The same for the norm, SwiGLU and attention: a prompt, a short chunk, and then one token."""

    def results(ops: Ops, wide: torch.dtype, device: torch.device) -> Iterator[Tensor]:
        noise, width = _noise(), (form.share + 2) * form.dim
        x, gains = (noise(shape).to(dtype).to(device, wide) for shape in ((136, width), width))
        yield ops.rms_norm(x[:3], gains, 1e-5)
        yield ops.swiglu(x[:3])
        if form.extras:
            order = torch.arange(width, dtype=torch.int32, device=device).flip(0)
            yield from (ops.geglu(x[:3]), ops.add(x[:3], ops.rescale(ops.reorder(x[3:6], order), 2.0, 1.5)))
        angles, positions = noise(160, form.dim // 2).to(device), torch.arange(len(x), device=device)
        q_norm, k_norm = (1 + part / 4 if form.norms else None for part in gains.split(form.dim)[:2])
        rope = torch.cat([angles.cos(), angles.sin()], 1)
        cache = ops.new_cache(1, len(rope), form.dim, wide, device, form.fp8)
        scales = rope.new_tensor([0.04, 0.01]) if form.fp8 else None
        attention = ops.attention
        if form.bias and dtype != torch.float32:  # Only 16-bit activations leave their bias to attention.
            attention = functools.partial(attention, bias=noise(width).to(device) / 2)
        for at in (slice(0, 132), slice(132, 135), slice(135, 136)):
            sizes = form.share, 1, 100 * form.window
            yield attention(x[at], positions[at], rope, cache, q_norm, k_norm, *sizes, 1e-5, scales, form.cap)

    def pairs() -> Pairs:
        return zip(results(ops, dtype, device), results(reference, torch.float32, _CPU), strict=True)

    return _verdict(ops.NAME, device, pairs)
