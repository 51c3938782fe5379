"""The step that checks each kernel against plain torch, by the self-tests that loading a model runs.

As a script, it runs the cases that its arguments name, for NVIDIA's sanitizer to watch:

    python correctness.py KERNEL CASE
"""

import sys
from collections.abc import Callable
from functools import partial

import torch
from schemes import EACH_GRID
from setting import Setting, Step
from workers import Case

from qtool.kernels import dispatch, selftest, selftest_features, selftest_fusions
from qtool.kernels.gpu import cuda_kernel, optimizations, triton_kernel
from qtool.kernels.interface import Kernel, Routing
from qtool.kernels.selftest_features import (
    ClampedGateForm,
    ConvolutionForm,
    DeltaNetForm,
    ExtrasForm,
    Form,
    RingForm,
    RoutingForm,
)
from qtool.numerics.grids import grid_of
from qtool.quantize.methods import loops
from qtool.spec import Scheme

INT4 = [Scheme(bits=4, groupsize=128), Scheme(bits=4, groupsize=32, symmetric=False)]
SCHEMES = [
    *INT4,
    Scheme(bits=2, groupsize=64, symmetric=False),
    Scheme(bits=3, groupsize=128),
    Scheme(bits=8, groupsize=32),
    Scheme(bits=4, groupsize=8, activations="int8-asym"),
    Scheme(bits=8, groupsize=None, activations="int8"),
    Scheme(bits=8, groupsize=None, type="fp", activations="fp8"),
    None,
]
ATTENTIONS = {
    "plain": selftest.AttentionForm(heads_per_kv_head=4, dim=128),
    "biases": selftest.AttentionForm(heads_per_kv_head=7, dim=128, bias=True),
    "head norms, window, FP8 cache": selftest.AttentionForm(
        heads_per_kv_head=4, dim=128, norms=True, window=True, fp8=True
    ),
}
# These have the sizes of the models that use them.
FORMS: dict[str, Form] = {
    "softmax router": RoutingForm(experts=256, routing=Routing(top_k=8), shared=True, shared_gate=True),
    "sigmoid router in groups": RoutingForm(
        experts=160,
        routing=Routing(top_k=8, sigmoid=True, groups=8, top_groups=4, scale=2.5),
        choice_bias=True,
        shared=True,
    ),
    "clamped gate": ClampedGateForm(alpha=1.702, limit=7.0),
    "Gated DeltaNet": DeltaNetForm(key_dim=128, value_dim=128),
    "short convolution": ConvolutionForm(bias=True),
    "ring": RingForm(ATTENTIONS["plain"]),
    "gated attention": ExtrasForm(heads_per_kv_head=8, dim=256, norms=True, gated=True),
    "sinks": ExtrasForm(heads_per_kv_head=8, window=True, bias=True, sinks=True),
    "wide norms, growing queries": ExtrasForm(dim=128, norms=True, wide_norms=True, query_growth=True),
    "borrowed heads of 512": ExtrasForm(
        heads_per_kv_head=8, dim=512, norms=True, value_norm=True, borrows=True
    ),
}
EXPERT_SCHEMES = [*INT4, Scheme(bits=8, groupsize=None, type="fp", activations="fp8-static"), None]
ROUNDED_IN_GROUPS = [
    Scheme.on("nvfp4", "nvfp4"),
    Scheme.on("mxfp4", "mxfp4"),
    Scheme.on("fp8_block", "fp8-group"),
]


def _case(kernel: str, name: object, dtype: torch.dtype, check: Callable[[], str | None]) -> Case:
    def run() -> dict:
        # qtool goes on without an optimization that fails its self-test, but here that is a finding.
        failure = check() or " ".join(optimizations.given_up().values())
        return {"failure": failure} if failure else {}

    return Case({"kernel": kernel, "case": str(name or "float"), "dtype": str(dtype)}, run, may_warn=False)


def _attention(name: str, dtype: torch.dtype, device: torch.device) -> Case:
    check = partial(selftest.check_ops, dispatch.gpu_ops, dtype, device, ATTENTIONS[name])
    return _case("ops", name, dtype, check)


def _form(name: str, dtype: torch.dtype, device: torch.device) -> Case:
    check = partial(selftest_features.check_form, dispatch.gpu_ops, FORMS[name], dtype, device)
    return _case("ops", name, dtype, check)


def _product(kernel: Kernel, scheme: Scheme | None, dtype: torch.dtype, device: torch.device) -> Case:
    check = partial(selftest.check_kernel, kernel, scheme, dtype, dtype, device)
    return _case(kernel.NAME, scheme, dtype, check)


def _experts(kernel: Kernel, scheme: Scheme | None, dtype: torch.dtype, device: torch.device) -> Case:
    check = partial(selftest_features.check_experts, kernel, scheme, stored=dtype, dtype=dtype, device=device)
    return _case(f"{kernel.NAME} experts", scheme, dtype, check)


def _fused(kernel: Kernel, scheme: Scheme | None, dtype: torch.dtype, device: torch.device) -> Case:
    types = {"stored": dtype, "dtype": dtype, "device": device}
    check = partial(selftest_fusions.check_fusion, kernel, scheme, norm=True, gate="swiglu", **types)
    return _case(f"{kernel.NAME} fused", scheme, dtype, check)


def _gptq(scheme: Scheme, dtype: torch.dtype, device: torch.device) -> Case:
    def check() -> str | None:
        is_used = loops.loops_for(grid_of(scheme, dtype), device) is loops.KERNELS
        return None if is_used else "its loops fell back to plain torch"

    return _case("gptq", scheme, dtype, check)


def _in_dtype(dtype: torch.dtype, device: torch.device) -> list[Case]:
    for_cuda = [scheme for scheme in dict.fromkeys([*INT4, *EACH_GRID]) if cuda_kernel.is_for(scheme)]
    cases = [_attention(name, dtype, device) for name in ATTENTIONS]
    cases += [_product(cuda_kernel, scheme, dtype, device) for scheme in for_cuda]
    cases += [_experts(cuda_kernel, scheme, dtype, device) for scheme in for_cuda]
    cases += [_fused(kernel, INT4[0], dtype, device) for kernel in (cuda_kernel, triton_kernel)]
    cases += [_gptq(scheme, dtype, device) for scheme in INT4]
    cases += [_product(triton_kernel, scheme, dtype, device) for scheme in SCHEMES]
    cases += [_form(name, dtype, device) for name in FORMS]
    return cases + [_experts(triton_kernel, scheme, dtype, device) for scheme in EXPERT_SCHEMES]


def all_cases(device: torch.device) -> list[Case]:
    """fp16 comes last, so that it is the one to be left out if time runs short."""
    dtype = torch.bfloat16
    cases = _in_dtype(dtype, device)
    # The grids differ in how they make float32 weights, so one dtype is enough for them.
    cases += [_product(triton_kernel, scheme, dtype, device) for scheme in EACH_GRID + ROUNDED_IN_GROUPS]
    grids_of_experts = (Scheme.on("q5_k"), ROUNDED_IN_GROUPS[0])
    cases += [_experts(triton_kernel, scheme, dtype, device) for scheme in grids_of_experts]
    return cases + _in_dtype(torch.float16, device)


def correctness(setting: Setting) -> Step:
    if not setting.tiny:
        return Step(all_cases(setting.device))
    where = (setting.dtype, setting.device)
    cases = [
        _product(triton_kernel, Scheme(bits=8, groupsize=32), *where),
        _form("short convolution", *where),
    ]
    if setting.on_gpu:
        cases += [check(cuda_kernel, INT4[0], *where) for check in (_product, _fused, _experts)]
        cases.append(_gptq(INT4[0], *where))
    return Step(cases)


def main(kernel: str, name: str) -> str | None:
    wanted = {"kernel": kernel, "case": name, "dtype": str(torch.bfloat16)}
    (case,) = (case for case in all_cases(torch.device("cuda:0")) if case.labels == wanted)
    outcome = case.run()
    torch.cuda.synchronize()
    return outcome.get("failure")


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
