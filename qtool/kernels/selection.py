"""Chooses the fastest kernel for each weight, and says so when that is plain torch."""

import logging
from collections import Counter
from typing import cast

import torch
from torch import Tensor

from qtool.kernels import cpu, native, reference, triton
from qtool.kernels.base import Kernel, Ops, Packed
from qtool.spec import Scheme
from qtool.weight import Weight, scheme_of

log = logging.getLogger(__name__)

FUSED: dict[str, list[Kernel]] = {"cpu": [cpu], "cuda": [triton], "xpu": [triton]}  # fastest first


def _emulation(scheme: Scheme, kernel: Kernel, device: torch.device) -> str | None:
    """How a scheme runs, where that is not in the arithmetic that it was made for."""
    if scheme.type == "fp" or scheme.activations in ("fp8", "fp8-static"):
        kind = "FP8"
    elif scheme.activations and (kernel is not cpu or scheme.bits == 8):
        kind = "int8"
    else:
        return None
    rounded = ", after activations are rounded as a server rounds them" if scheme.activations else ""
    return (
        f"qtool has no {kind} x {kind} product on {device.type}, so those layers run weight-only{rounded}. "
        f"Expect the quality of {kind} hardware, but not its speed."
    )


class Backend:
    """The kernels of one loaded model, and a record of which it really uses."""

    def __init__(self, device: torch.device, dtype: torch.dtype, fused: bool = True) -> None:
        self.device, self.dtype, self.fused = device, dtype, fused
        # A CPU computes in float32 whatever the weights' dtype: few have faster 16-bit arithmetic.
        self.activations = torch.float32 if device.type == "cpu" else dtype
        self.native = fused and device.type == "cpu" and native.missing() is None
        self.ops = cast(Ops, cpu if self.native else reference)
        self.used: Counter[str] = Counter()
        self.fallbacks: list[str] = []
        self.emulations: list[str] = []

    def pack(self, weight: Weight) -> tuple[Kernel, Packed]:
        kernel = self._choose(weight) if self.fused else reference
        self.used[f"cpu-{native.path()}" if kernel is cpu else kernel.NAME] += 1
        if scheme := scheme_of(weight):
            self._say(_emulation(scheme, kernel, self.device))
        return kernel, kernel.pack(weight.to(self.device))

    def new_cache(self, kv_heads: int, capacity: int, dim: int, fp8: bool) -> Tensor:
        if fp8 and not self.native:
            self._say("The KV cache is rounded to FP8 but held as wider floats here, so it saves no memory.")
        return self.ops.new_cache(kv_heads, capacity, dim, self.dtype, self.device, fp8)

    def _say(self, emulation: str | None) -> None:
        if self.fused and emulation and emulation not in self.emulations:
            self.emulations.append(emulation)
            log.warning("%s", emulation)

    def _choose(self, weight: Weight) -> Kernel:
        scheme = scheme_of(weight)
        if scheme is None and self.device.type != "cpu":
            return reference  # the vendor's own matmul
        reason: str | None = f"There is no fused kernel for {self.device.type}."
        for kernel in FUSED.get(self.device.type, []):
            if (reason := kernel.supports(scheme, weight.shape[1], self.device)) is None:
                return kernel
        if reason is not None and reason not in self.fallbacks:
            self.fallbacks.append(reason)
            log.warning("Falling back to plain torch, which is much slower. %s", reason)
        return reference
