"""Before a kernel first serves on a device, it must agree with the reference on a small case.

A driver, a compiler or a GPU that nobody has tried can give wrong numbers without any error.
"""

import functools
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, ParamSpec

import torch
from torch import Tensor

from qtool.errors import UnavailableError, cause_in
from qtool.kernels import reference
from qtool.kernels.cpu import build, cpu_kernel, native
from qtool.kernels.gpu import launch, optimizations
from qtool.kernels.gpu import ops as gpu_ops
from qtool.kernels.interface import Kernel, Ops
from qtool.numerics.weight import Weight, dense, rounded
from qtool.spec import Scheme
from qtool.system.programs import environment

LIMIT = 0.03
"""The largest relative error of a token's result. bf16 and int8 activations stay under a third of it."""

_COLUMNS = 1280  # This is enough for every pipeline to use its stages twice.
_ROWS_ON_GPU = 328  # This is more than the widest tile.
_ROWS_ON_CPU = 72  # An interpreter of GPU code would take minutes over the larger case.
_ATTENTION_STEPS = (slice(0, 132), slice(132, 135), slice(135, 136))  # A prompt, a chunk, and one token.
_CACHE_CAPACITY = 160
_WINDOW = 100
_EPS = 1e-5
_CPU = torch.device("cpu")
# If a GPU's kernel fails only with these optimizations, it goes on without them.
_SUSPECTS_IN_PRODUCTS = ("dependent-launch", "fused-merge", "whole-depth", "warpgroup-mma")
_SUSPECTS_IN_OPS = ("dependent-launch", "fused-merge", "fused-rope")
_CONFIRMATIONS = 3

Arguments = ParamSpec("Arguments")

Pairs = Iterator[tuple[Tensor, Tensor]]
"""Each of a kernel's results, beside the right one."""


class AttentionForm(NamedTuple):
    """What the attention kernels are compiled for."""

    heads_per_kv_head: int = 2
    dim: int = 64
    norms: bool = False
    window: bool = False
    fp8: bool = False
    softcap: float = 0.0
    needs_extra_ops: bool = False  # Those are GeGLU, `add`, `rescale`, `reorder` and `join`.
    bias: bool = False  # This is true if q, k and v have biases.
    lone_sequences: bool = True  # This is false if every call on a GPU names its slots.


USUAL = AttentionForm()


def skipped(name: str) -> str | None:
    """Return the reason if the user has turned this kernel off."""
    if name in os.environ.get("QTOOL_SKIP_KERNELS", "").replace(",", " ").lower().split():
        return f"QTOOL_SKIP_KERNELS names the {name} kernel."
    return None


def verdict(name: str, device: torch.device, pairs: Callable[[], Pairs]) -> str | None:
    """Run a kernel's test cases, and return what is wrong with it, if anything."""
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
    except Exception as error:  # A compiler or a driver may raise an error of any type.
        failure = f"The {name} kernel failed here: {cause_in(str(error)) or type(error).__name__}"
        _check_usable(device, f"{failure}. Run again with QTOOL_SKIP_KERNELS={name}.")
        return failure
    return None


def _verdict_on_gpu(
    name: str, device: torch.device, pairs: Callable[[], Pairs], suspects: Sequence[str]
) -> str | None:
    """Return the `verdict` on a GPU's kernel, after giving up any optimizations that it is right without."""
    reason = verdict(name, device, pairs)
    if not reason:
        return None

    def is_right_without(*names: str) -> bool:
        with optimizations.disabled(*names):
            return verdict(name, device, pairs) is None

    in_use = [suspect for suspect in suspects if optimizations.enabled(suspect)]
    if not in_use or not is_right_without(*in_use):
        return reason
    culprits = next(([suspect] for suspect in in_use if is_right_without(suspect)), in_use)
    # A fault that comes and goes is a race, which may only have been missed without the optimizations.
    for _ in range(_CONFIRMATIONS):
        if verdict(name, device, pairs) is None or not is_right_without(*culprits):
            return reason
    for culprit in culprits:
        optimizations.give_up(culprit, f"With {culprit}: {reason}")
    return None


def verdict_on_ops(ops: Ops, device: torch.device, pairs: Callable[[], Pairs]) -> str | None:
    if ops is gpu_ops:
        return _verdict_on_gpu(ops.NAME, device, pairs, _SUSPECTS_IN_OPS)
    return verdict(ops.NAME, device, pairs)


def verdict_on_products(kernel: Kernel, device: torch.device, pairs: Callable[[], Pairs]) -> str | None:
    """Return the `verdict` on a kernel. If only a CPU's matrix path fails, its base takes over."""
    if kernel is not cpu_kernel:
        return _verdict_on_gpu(kernel.NAME, device, pairs, _SUSPECTS_IN_PRODUCTS)
    reason = verdict(kernel.NAME, device, pairs)
    if not reason or skipped(kernel.NAME) or native.load_or_reason():
        return reason
    base = build.MATRIX_PATHS.get(native.path())
    if base is None:
        return reason
    with environment(QTOOL_CPU_PATH=base):
        if reason_on_base := verdict(kernel.NAME, device, pairs):
            return reason_on_base
    native.give_up_matrix_path()
    native.path()  # This warns, or raises if QTOOL_CPU_PATH insists on that path.
    return None


def _check_usable(device: torch.device, message: str) -> None:
    """Raise if the failure was a bad address, after which a process can run nothing more on that GPU."""
    try:
        torch.ones(1, device=device).item()
    except RuntimeError as error:
        raise UnavailableError(message) from error


def remembered(check: Callable[Arguments, str | None]) -> Callable[Arguments, str | None]:
    """Run a check once for the same arguments and the same optimizations, which choose what it runs."""
    verdicts: dict[object, str | None] = {}

    @functools.wraps(check)
    def remembering(*arguments: Arguments.args, **keywords: Arguments.kwargs) -> str | None:
        key = (arguments, tuple(keywords.items()), optimizations.switched_off())
        if key not in verdicts:
            verdicts[key] = check(*arguments, **keywords)
        return verdicts[key]

    return remembering


def seeded_noise() -> Callable[..., Tensor]:
    """Return a `torch.randn` that always gives the same sequence."""
    return functools.partial(torch.randn, generator=torch.Generator().manual_seed(0))


def uneven_weight(
    noise: Callable[..., Tensor], rows: int, scheme: Scheme | None, dtype: torch.dtype, *, gated: bool = False
) -> Weight:
    """Return a weight whose rows differ in size, with at least two groups a row if it has groups.

    A gate multiplies two rows' results, so those of a `gated` weight differ less. A few outputs would
    otherwise hide all the rest.
    """
    spread = 0.25 if gated else 1.0
    columns = _COLUMNS
    if scheme and scheme.groupsize:
        columns = scheme.groupsize * max(_COLUMNS // scheme.groupsize, 2)
    matrix = noise(rows, columns) * (spread * noise(rows, 1)).exp() / columns**0.5
    if scheme is None:
        return matrix.to(dtype)
    input_scale = torch.tensor([0.01]) if scheme.static else None
    weight = rounded(matrix, scheme, dtype)
    # GPTQ may give such a weight negative scales.
    if scheme.symmetric and not scheme.activations and scheme.grid_info.has_float_scales:
        weight.scales[::3, ::2].neg_()
    return replace(weight, input_scale=input_scale)


def product_rows(device: torch.device) -> int:
    return _ROWS_ON_CPU if device.type == "cpu" else _ROWS_ON_GPU


def token_counts(kernel: Kernel, device: torch.device) -> list[int]:
    """Return a count for each regime, one short of filling its tile; and on a GPU, one of several tiles."""
    counts = [max(tokens - 1, 1) for tokens in kernel.REGIMES]
    if device.type != "cpu":
        counts.append(2 * kernel.REGIMES[-1] + 3)
    return counts


@remembered
def check_kernel(
    kernel: Kernel, scheme: Scheme | None, stored: torch.dtype, dtype: torch.dtype, device: torch.device
) -> str | None:
    """Return what is wrong with a kernel's products of such weights, if anything.

    `stored` is the dtype of the weight's scales or floats, and `dtype` is that of the activations.
    """

    def pairs() -> Pairs:
        noise = seeded_noise()
        weight = uneven_weight(noise, product_rows(device), scheme, stored)
        rows, columns = weight.shape
        packed = kernel.pack(weight.to(device))
        plain = reference.pack(weight)
        ids = torch.tensor([[70, 3]])
        yield kernel.read_rows(ids.to(device), packed, dtype), dense(weight[ids[0]])

        for tokens in token_counts(kernel, device):
            x = noise(tokens, columns).to(dtype)
            bias = noise(rows).to(dtype)
            residual = noise(tokens, rows).to(dtype)
            right = reference.matmul(x.float(), plain, bias.float(), residual.float())
            multiply = functools.partial(
                kernel.matmul, x.to(device), packed, bias.to(device), residual.to(device)
            )
            yield multiply(), right
            # A case this small is divided among the processors, where a large one is not.
            with launch.undivided():
                undivided = multiply()
            yield undivided, right

    return verdict_on_products(kernel, device, pairs)


@remembered
def check_ops(ops: Ops, dtype: torch.dtype, device: torch.device, form: AttentionForm = USUAL) -> str | None:
    """Return what is wrong with the ops between the products, if anything."""
    # The GPU's attention is compiled once for a lone sequence, and once for a step of several.
    if ops is not gpu_ops:
        batching = [False]
    elif device.type == "cpu" or not form.lone_sequences:  # An interpreter is slow, and compiles nothing.
        batching = [True]
    else:
        batching = [False, True]

    def pairs() -> Pairs:
        right = list(_ops_results(reference, form, rounded_to=dtype, dtype=torch.float32, device=_CPU))
        for batched in batching:
            found = _ops_results(ops, form, rounded_to=dtype, dtype=dtype, device=device, batched=batched)
            yield from zip(found, right, strict=True)

    return verdict_on_ops(ops, device, pairs)


def _attention_after_another_sequence(
    qkv: Tensor, positions: Tensor, rope: Tensor, cache: Tensor, **settings: Any
) -> Tensor:
    """Attend in slot 0 of two, as the second sequence of a step. The first is one token, in slot 1."""
    output = gpu_ops.attention(
        torch.cat([torch.ones_like(qkv[:1]), qkv]),
        torch.cat([positions.new_zeros(1), positions]),
        rope,
        cache,
        sequence_starts=positions.new_tensor([0, 1, 1 + len(qkv)]),
        slots=positions.new_tensor([1, 0]),
        **settings,
    )
    return output[1:]


def attention_of(ops: Ops, device: torch.device, *, batched: bool) -> Callable[..., Tensor]:
    """Return the op as a model calls it. If `batched`, it is the GPU's, and takes a cache of two slots."""
    if ops is not gpu_ops:
        return ops.attention
    attention: Callable[..., Tensor] = _attention_after_another_sequence if batched else ops.attention
    return functools.partial(attention, arrivals=launch.new_arrivals(device))


def _ops_results(
    ops: Ops,
    form: AttentionForm,
    *,
    rounded_to: torch.dtype,
    dtype: torch.dtype,
    device: torch.device,
    batched: bool = False,
) -> Iterator[Tensor]:
    """Yield each op's result in `dtype`, on inputs that are exact in the dtype `rounded_to`."""
    noise = seeded_noise()
    width = (form.heads_per_kv_head + 2) * form.dim  # The model has one KV head.
    x = noise(_ATTENTION_STEPS[-1].stop, width).to(rounded_to).to(device, dtype)
    gains = noise(width).to(rounded_to).to(device, dtype)
    yield ops.rms_norm(x[:3], gains, _EPS)
    yield ops.gated_activation(x[:3], "swiglu")
    if form.needs_extra_ops:
        backward = torch.arange(width, dtype=torch.int32, device=device).flip(0)
        yield ops.gated_activation(x[:3], "geglu")
        yield ops.add(x[:3], ops.rescale(ops.reorder(x[3:6], backward), 2.0, 1.5))
        yield ops.join([x[:3], x[3:6, :5]])

    angles = noise(_CACHE_CAPACITY, form.dim // 2).to(device)
    rope = torch.cat([angles.cos(), angles.sin()], 1)
    positions = torch.arange(len(x), device=device)
    q_norm = 1 + gains[: form.dim] / 4 if form.norms else None
    k_norm = 1 + gains[form.dim : 2 * form.dim] / 4 if form.norms else None
    kv_heads = 1
    window = _WINDOW if form.window else 0
    cache = ops.new_cache(kv_heads, _CACHE_CAPACITY, form.dim, dtype, device, form.fp8)
    kv_scales = rope.new_tensor([0.04, 0.01]) if form.fp8 else None
    attention = attention_of(ops, device, batched=batched)
    if batched:
        cache = torch.stack([cache, cache])
    if form.bias and rounded_to != torch.float32:  # Only 16-bit activations leave their bias to attention.
        attention = functools.partial(attention, bias=noise(width).to(device) / 2)
    for step in _ATTENTION_STEPS:
        yield attention(
            x[step],
            positions[step],
            rope,
            cache,
            q_norm=q_norm,
            k_norm=k_norm,
            heads=form.heads_per_kv_head,
            kv_heads=kv_heads,
            window=window,
            eps=_EPS,
            kv_scales=kv_scales,
            softcap=form.softcap,
        )
