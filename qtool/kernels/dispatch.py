"""Chooses the fastest kernel that proves right for each weight, and says so when that is not the first."""

import logging
from collections import Counter
from typing import cast

import torch
from torch import Tensor

from qtool.kernels import reference, selftest
from qtool.kernels.cpu import cpu_kernel, native
from qtool.kernels.gpu import cuda_kernel, triton_kernel
from qtool.kernels.gpu import ops as gpu_ops
from qtool.kernels.interface import Kernel, Ops, Packed
from qtool.numerics.weight import Weight, scheme_of
from qtool.spec import Scheme

log = logging.getLogger(__name__)

FUSED: dict[str, list[Kernel]] = {
    "cpu": [cpu_kernel],
    "cuda": [cuda_kernel, triton_kernel],
    "xpu": [triton_kernel],
}  # fastest first
_PLAIN = "Falling back to plain torch, which is much slower."


def _emulation(scheme: Scheme, kernel: Kernel, device: torch.device) -> str | None:
    """How a scheme runs, where that is not in the arithmetic that it was made for."""
    if (
        kernel is triton_kernel
        and triton_kernel.multiplies_bytes(scheme)
        and (scheme.type == "int" or triton_kernel.has_fp8(device))
    ):
        return None
    if scheme.type == "fp" or scheme.activations in ("fp8", "fp8-static"):
        kind = "FP8"
    elif scheme.activations and (kernel is not cpu_kernel or scheme.bits == 8):
        kind = "int8"
    else:
        return None
    rounded = ", after activations are rounded as a server rounds them" if scheme.activations else ""
    which = f" for {scheme}" if kernel is triton_kernel else ""
    return (
        f"qtool has no {kind} x {kind} product{which} on {device.type}, "
        f"so those layers run weight-only{rounded}. "
        f"Expect the quality of {kind} hardware, but not its speed."
    )


def _is_for(kernel: Kernel, scheme: Scheme | None) -> bool:
    """One that has an `is_for` is passed over, with no notice, for other weights."""
    return not hasattr(kernel, "is_for") or kernel.is_for(scheme)


def ops_for(kind: str, device: torch.device) -> tuple[Ops, str | None]:
    """The norm, SwiGLU and attention for a kind of device, and why they cannot run if they cannot."""
    if kind not in FUSED:
        return reference, f"There is no fused kernel for {kind}."
    if kind != "cpu":
        return gpu_ops, triton_kernel.missing(device)
    if (reason := native.missing()) is None:
        native.path()  # a wrong QTOOL_CPU_PATH is an error, and no cause to fall back
    return cast(Ops, cpu_kernel), reason


class Backend:
    """The kernels of one loaded model, and a record of which it really uses.

    `attention` is the form in which that op is tried. `kind` is the device type whose kernels are
    used, which differs from the device's own only under an interpreter. A GPU multiplies float weights by
    its maker's library, unless `self_contained`.
    """

    def __init__(
        self,
        device: torch.device,
        dtype: torch.dtype,
        fused: bool = True,
        *,
        attention: selftest.AttentionForm = selftest.USUAL,
        kind: str | None = None,
        self_contained: bool = False,
    ) -> None:
        self.device, self.dtype, self.fused = device, dtype, fused
        self.kind, self.self_contained = kind or device.type, self_contained
        # A CPU computes in float32 whatever the weights' dtype: few have faster 16-bit arithmetic.
        self.activations = torch.float32 if self.kind == "cpu" else dtype
        self.used: Counter[str] = Counter()
        self.fallbacks: list[str] = []
        self.emulations: list[str] = []
        self.ops: Ops = reference
        if fused:
            ops, reason = ops_for(self.kind, device)
            reason = reason or selftest.check_ops(ops, self.activations, device, attention)
            self.ops = reference if reason else ops
            self.fall_back(_PLAIN, reason)
        self.native = self.ops is cpu_kernel

    def pack(self, weight: Weight) -> tuple[Kernel, Packed]:
        kernel = self._choose(weight) if self.fused else reference
        self.used[f"cpu-{native.path()}" if kernel is cpu_kernel else kernel.NAME] += 1
        if scheme := scheme_of(weight):
            self._say(_emulation(scheme, kernel, self.device))
        return kernel, kernel.pack(weight.to(self.device))

    def new_cache(self, kv_heads: int, capacity: int, dim: int, fp8: bool) -> Tensor:
        if fp8 and self.ops is reference:
            self._say("The KV cache is rounded to FP8 but held as wider floats here, so it saves no memory.")
        return self.ops.new_cache(kv_heads, capacity, dim, self.dtype, self.device, fp8)

    def obstacle(
        self, kernel: Kernel, scheme: Scheme | None, columns: int, stored: torch.dtype
    ) -> str | None:
        """Why a kernel cannot serve such a weight, whose scales or floats are `stored`."""
        reason = kernel.supports(scheme, columns, self.device, (stored, self.activations))
        return reason or selftest.check_kernel(kernel, scheme, stored, self.activations, self.device)

    def _say(self, emulation: str | None) -> None:
        if self.fused and emulation and emulation not in self.emulations:
            self.emulations.append(emulation)
            log.warning("%s", emulation)

    def fall_back(self, outcome: str, reason: str | None) -> None:
        if reason and reason not in self.fallbacks:
            self.fallbacks.append(reason)
            log.warning("%s %s", outcome, reason)

    def _choose(self, weight: Weight) -> Kernel:
        scheme, stored = scheme_of(weight), (weight if isinstance(weight, Tensor) else weight.scales).dtype
        if scheme is None and self.kind != "cpu" and not self.self_contained:
            return reference
        kernels = [each for each in FUSED.get(self.kind, []) if _is_for(each, scheme)]
        for place, kernel in enumerate(kernels):
            if (reason := self.obstacle(kernel, scheme, weight.shape[1], stored)) is None:
                return kernel
            later = kernels[place + 1 :]
            self.fall_back(f"Falling back to the {later[0].NAME} kernel." if later else _PLAIN, reason)
        return reference
