"""Chooses the fastest kernel that proves right for each weight, and says so when that is not the first."""

import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import cast

import torch
from torch import Tensor

from qtool.kernels import reference, selftest, selftest_features, selftest_fusions
from qtool.kernels.cpu import build, cpu_kernel, native
from qtool.kernels.gpu import cuda_kernel, optimizations, triton_kernel
from qtool.kernels.gpu import ops as gpu_ops
from qtool.kernels.interface import (
    ExpertsKernel,
    ExtendedOps,
    FusingKernel,
    GatedActivation,
    Kernel,
    Ops,
    features_of,
)
from qtool.kernels.packed import Packed, PackedExperts
from qtool.numerics.weight import Weight, scheme_of
from qtool.spec.grids import FLOAT8
from qtool.spec.scheme import Activations, Scheme

log = logging.getLogger(__name__)

OWN_KERNELS: dict[str, list[Kernel]] = {
    "cpu": [cpu_kernel],
    "cuda": [cuda_kernel, triton_kernel],
    "xpu": [triton_kernel],
}
"""The kernels for each type of device, fastest first."""

_TO_PLAIN_TORCH = "Falling back to plain torch, which is much slower."
_WITHOUT_OPTIMIZATION = "Running without an optimization, which is slower."
_PRODUCT_OF_ACTIVATIONS: dict[Activations, str] = {
    "int8": "int8",
    "int8-asym": "int8",
    "fp8": "FP8",
    "fp8-static": "FP8",
    "fp8-group": "FP8",
    "nvfp4": "FP4",
    "mxfp4": "FP4",
}


def _intended_product(scheme: Scheme) -> str | None:
    """Return the narrow type in which a server would multiply this scheme, or None if it uses floats."""
    if scheme.activations is None:
        return "FP8" if scheme.type == FLOAT8 else None
    return scheme.grid_info.hardware_type or _PRODUCT_OF_ACTIVATIONS[scheme.activations]


def _emulation_notice(scheme: Scheme, kernel: Kernel, device: torch.device) -> str | None:
    """Return a notice if this kernel does not run the scheme in the arithmetic that it was made for."""
    product = _intended_product(scheme)
    if product is None:
        return None
    if kernel is cpu_kernel and product == "int8" and scheme.bits < 8:
        return None
    device_has_product = product == "int8" or (kernel is triton_kernel and triton_kernel.has_fp8(device))
    if kernel is triton_kernel and triton_kernel.multiplies_bytes(scheme) and device_has_product:
        return None
    which = f" for {scheme}" if kernel in (cuda_kernel, triton_kernel) else ""
    rounded = ", after activations are rounded as a server rounds them" if scheme.activations else ""
    return (
        f"qtool has no {product} x {product} product{which} on {device.type}, "
        f"so those layers run weight-only{rounded}. "
        f"Expect the quality of {product} hardware, but not its speed."
    )


def _is_for(kernel: Kernel, scheme: Scheme | None) -> bool:
    """A specialist kernel has a function `is_for`, and is passed over for other weights with no notice."""
    return not hasattr(kernel, "is_for") or kernel.is_for(scheme)


def _stored_dtype(weight: Weight) -> torch.dtype:
    return weight.dtype if isinstance(weight, Tensor) else weight.scales.dtype


def ops_for(kind: str, device: torch.device) -> tuple[Ops, str | None]:
    """Return qtool's own ops for a type of device, and why they cannot run, if they cannot."""
    if kind not in OWN_KERNELS:
        return reference, f"There is no fused kernel for {kind}."
    if kind != "cpu":
        return gpu_ops, triton_kernel.missing(device)
    reason = native.load_or_reason()
    if reason is None:
        native.path()  # This raises for a wrong QTOOL_CPU_PATH, which is no cause to fall back.
    return cast(Ops, cpu_kernel), reason


class Backend:
    """The kernels of one loaded model, and a record of which it really uses."""

    def __init__(
        self,
        device: torch.device,
        dtype: torch.dtype,
        own_kernels: bool = True,
        *,
        attention: selftest.AttentionForm = selftest.USUAL,
        forms: Sequence[selftest_features.Form] = (),
        kind: str | None = None,
        self_contained: bool = False,
        rings: bool = True,
    ) -> None:
        """Without `own_kernels`, everything runs on plain torch.

        `attention` is the form in which that op is self-tested, and `forms` are those of the features that
        the model needs beyond it. `kind` is the type of device whose kernels are used, which differs from the
        device's own only under an interpreter. A GPU multiplies float weights with its maker's library,
        unless the model must be `self_contained`, as an artifact is. Without `rings`, a block with a window
        keeps all of its positions.
        """
        self.device = device
        self.dtype = dtype
        self.own_kernels = own_kernels
        self.kind = kind or device.type
        self.self_contained = self_contained
        # A CPU computes in float32 whatever the weights' dtype, because few have faster 16-bit arithmetic.
        self.activation_dtype = torch.float32 if self.kind == "cpu" else dtype
        self.used: Counter[str] = Counter()
        self.fallbacks: list[str] = []
        self.emulations: list[str] = []
        self.rings = rings
        # This becomes true if some experts' product reads the routes on the host, which a GPU cannot replay.
        self.routes_on_host = False
        self.ops: Ops = reference
        if own_kernels:
            ops, reason = ops_for(self.kind, device)
            reason = reason or selftest.check_ops(ops, self.activation_dtype, device, attention)
            if rings and attention.window and "ring" in features_of(ops):
                forms = [*forms, selftest_features.RingForm(attention)]
            for form in forms:
                reason = reason or selftest_features.check_form(ops, form, self.activation_dtype, device)
            self.ops = reference if reason else ops
            self.fall_back(_TO_PLAIN_TORCH, reason)
            self._note_given_up()
        self.on_cpu_kernels = self.ops is cpu_kernel

    @property
    def extended_ops(self) -> ExtendedOps:
        """The ops, which have all that `forms` asked for."""
        return cast(ExtendedOps, self.ops)

    @property
    def is_batch_invariant(self) -> bool:
        """Whether a token's result has the same bits however many others share its step."""
        return self.on_cpu_kernels and reference.NAME not in self.used

    @property
    def has_rings(self) -> bool:
        """Whether `ops.attention` is given a ring, where that is smaller than a whole cache."""
        return self.rings and "ring" in features_of(self.ops)

    def pack(self, weight: Weight) -> tuple[Kernel, Packed]:
        """Choose the kernel for a weight, and pack the weight for it."""
        kernel = self._choose(weight) if self.own_kernels else reference
        self._record_use(kernel, weight)
        return kernel, kernel.pack(weight.to(self.device))

    def fuses_residual(self) -> bool:
        """Say whether a branch's last product should add the residual stream."""
        return self.ops is not gpu_ops or optimizations.enabled("fused-residual")

    def fuses_gate(self, weight: Weight, gate: GatedActivation) -> bool:
        """Say whether a weight's product should apply the gated activation that follows it."""
        kernel = self._fusing_kernel(weight, "fused-gate")
        if kernel is None or not kernel.fuses_gate(scheme_of(weight)):
            return False
        return self._passes_fused("fused-gate", kernel, weight, gate=gate)

    def fuses_gate_of_experts(self, weight: Weight, gate: GatedActivation) -> bool:
        """Say the same of experts, of which `weight` is one."""
        kernel = self._fusing_kernel(weight, "fused-gate", for_experts=True)
        if kernel is None or not kernel.fuses_gate(scheme_of(weight)):
            return False
        reason = selftest_features.check_experts(
            cast(ExpertsKernel, kernel),
            scheme_of(weight),
            stored=_stored_dtype(weight),
            dtype=self.activation_dtype,
            device=self.device,
            gate=gate,
        )
        return self._keeps("fused-gate", reason)

    def fuses_norm(self, weight: Weight, gate: GatedActivation | None) -> bool:
        """Say whether a weight's product may take in the norm before it, where its kernel offers to."""
        kernel = self._fusing_kernel(weight, "fused-norm")
        return kernel is not None and self._passes_fused("fused-norm", kernel, weight, gate=gate)

    def _fusing_kernel(
        self, weight: Weight, optimization: str, for_experts: bool = False
    ) -> FusingKernel | None:
        if self.kind == "cpu" or not self.own_kernels or not optimizations.enabled(optimization):
            return None
        kernel = self._choose(weight, for_experts)
        return cast(FusingKernel, kernel) if hasattr(kernel, "fuses_norm") else None

    def _passes_fused(
        self, optimization: str, kernel: FusingKernel, weight: Weight, *, gate: GatedActivation | None
    ) -> bool:
        reason = selftest_fusions.check_fusion(
            kernel,
            scheme_of(weight),
            norm=optimization == "fused-norm",
            gate=gate,
            stored=_stored_dtype(weight),
            dtype=self.activation_dtype,
            device=self.device,
        )
        return self._keeps(optimization, reason)

    def _keeps(self, optimization: str, reason: str | None) -> bool:
        """Say whether an optimization has passed its self-test, and record why if it has not."""
        if reason:
            self.fall_back(_WITHOUT_OPTIMIZATION, f"With {optimization}: {reason}")
        return reason is None

    def pack_experts(self, weights: Iterator[Weight], count: int) -> tuple[ExpertsKernel, PackedExperts]:
        """Choose the kernel for one matrix of each expert, all of one scheme, and pack them as they come."""
        first = next(weights)
        kernel = self._choose(first, for_experts=True) if self.own_kernels else reference
        packed = PackedExperts(
            (kernel.pack(weight.to(self.device)) for weight in chain([first], weights)), count
        )
        self._record_use(kernel, first)
        self.routes_on_host |= kernel is reference
        return cast(ExpertsKernel, kernel), packed

    def new_convolution_state(self, taps: Tensor, slots: int, capacity: int) -> tuple[Tensor, ...]:
        """`capacity` is for a backend that keeps the convolution's input at every position."""
        return self.extended_ops.new_convolution_state(taps, slots)

    def new_cache(self, kv_heads: int, capacity: int, dim: int, fp8: bool) -> Tensor:
        if fp8 and self.ops is reference:
            self._note_emulation(
                "The KV cache is rounded to FP8 but held as wider floats here, so it saves no memory."
            )
        return self.ops.new_cache(kv_heads, capacity, dim, self.dtype, self.device, fp8)

    def obstacle(
        self, kernel: Kernel, scheme: Scheme | None, columns: int, stored: torch.dtype
    ) -> str | None:
        """Return why a kernel cannot serve such a weight. `stored` is the dtype of its scales or floats."""
        if scheme is not None and scheme.type not in kernel.GRIDS:
            return f"The {kernel.NAME} kernel cannot multiply {scheme.grid_title} weights."
        reason = kernel.supports(scheme, columns, self.device, (stored, self.activation_dtype))
        return reason or selftest.check_kernel(kernel, scheme, stored, self.activation_dtype, self.device)

    def fall_back(self, outcome: str, reason: str | None) -> None:
        """Record a reason to use something slower, and warn of it once."""
        if reason and reason not in self.fallbacks:
            self.fallbacks.append(reason)
            log.warning("%s %s", outcome, reason)

    def _note_given_up(self) -> None:
        if self.kind != "cpu":
            for reason in optimizations.given_up().values():
                self.fall_back(_WITHOUT_OPTIMIZATION, reason)

    def _record_use(self, kernel: Kernel, weight: Weight) -> None:
        name = kernel.NAME
        if kernel is cpu_kernel:
            name = f"cpu-{native.path()}"
            # If a self-test has given up the matrix path, the earlier weights have left it too.
            for matrix_path in build.MATRIX_PATHS:
                earlier_weights = self.used.pop(f"cpu-{matrix_path}", 0)
                self.used[name] += earlier_weights
        self.used[name] += 1
        if scheme := scheme_of(weight):
            self._note_emulation(_emulation_notice(scheme, kernel, self.device))

    def _note_emulation(self, notice: str | None) -> None:
        if self.own_kernels and notice and notice not in self.emulations:
            self.emulations.append(notice)
            log.warning("%s", notice)

    def _choose(self, weight: Weight, for_experts: bool = False) -> Kernel:
        scheme = scheme_of(weight)
        # The maker's library has no product over experts by id.
        if scheme is None and self.kind != "cpu" and not self.self_contained and not for_experts:
            return reference
        stored = _stored_dtype(weight)
        untried = [kernel for kernel in OWN_KERNELS.get(self.kind, []) if _is_for(kernel, scheme)]
        if for_experts and untried:
            untried = [kernel for kernel in untried if hasattr(kernel, "matmul_experts")]
            if not untried:
                self.fall_back(_TO_PLAIN_TORCH, f"No kernel for {self.kind} multiplies by experts.")
        while untried:
            kernel = untried.pop(0)
            reason = self.obstacle(kernel, scheme, weight.shape[1], stored)
            if reason is None and for_experts:
                reason = selftest_features.check_experts(
                    cast(ExpertsKernel, kernel),
                    scheme,
                    stored=stored,
                    dtype=self.activation_dtype,
                    device=self.device,
                )
            if reason is None:
                self._note_given_up()
                return kernel
            outcome = f"Falling back to the {untried[0].NAME} kernel." if untried else _TO_PLAIN_TORCH
            self.fall_back(outcome, reason)
        return reference
