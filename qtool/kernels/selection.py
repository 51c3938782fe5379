"""Chooses the fastest kernel for each weight, and says so when that is plain torch."""

import logging
from collections import Counter
from typing import cast

import torch

from qtool.kernels import cpu, native, reference, triton
from qtool.kernels.base import Kernel, Ops, Packed
from qtool.weight import Weight, scheme_of

log = logging.getLogger(__name__)

FUSED: dict[str, list[Kernel]] = {"cpu": [cpu], "cuda": [triton], "xpu": [triton]}  # fastest first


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

    def pack(self, weight: Weight) -> tuple[Kernel, Packed]:
        kernel = self._choose(weight) if self.fused else reference
        self.used[f"cpu-{native.path()}" if kernel is cpu else kernel.NAME] += 1
        return kernel, kernel.pack(weight.to(self.device))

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
