"""The step that times the products of Qwen3-30B-A3B's experts, on the CUDA kernel and on Triton's."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import clock
import torch
from machine import share_of_bandwidth
from products import INT4, PREFILL_BATCH, kernels_for, random_weight
from setting import Rows, Setting, Step, checked_distance, find
from torch import Tensor
from workers import Case

from qtool.kernels.gpu import ops
from qtool.kernels.interface import ExpertsKernel, Routes, Routing
from qtool.kernels.packed import PackedExperts
from qtool.spec import Scheme

_SHAPES = [(1536, 2048), (2048, 768)]
_ROUTINGS = (
    32  # With so many different routings in turn, an expert has left the L2 cache when it comes again.
)


@dataclass(frozen=True)
class _Problem:
    setting: Setting
    kernel: ExpertsKernel
    scheme: Scheme
    shape: tuple[int, int]
    tokens: int

    @property
    def experts(self) -> int:
        return 4 if self.setting.tiny else 128

    def routes(self) -> Routes:
        logits = torch.randn(self.tokens, self.experts, device=self.setting.device).to(self.setting.dtype)
        return ops.route(logits, Routing(top_k=2 if self.setting.tiny else 8), None)

    def checked_product(self) -> Callable[[Routes], Tensor]:
        """The experts are equal, which leaves it to the step `correctness` to see that the right ones run."""
        weight, right_product = random_weight(self.shape, self.scheme, self.setting)
        packed = PackedExperts([self.kernel.pack(weight)] * self.experts, self.experts)
        x = torch.randn(self.tokens, self.shape[1], device=self.setting.device).to(self.setting.dtype)
        product = partial(self.kernel.matmul_experts, x, packed, None)
        routes = self.routes()
        checked_distance(product(routes), right_product(x).repeat_interleave(routes.ids.shape[1], 0))
        return product

    def measure(self) -> dict:
        product = self.checked_product()
        routings = [self.routes() for _ in range(2 if self.setting.tiny else _ROUTINGS)]
        taken = clock.microseconds([partial(product, routes) for routes in routings], self.setting.device)
        experts_read = sum(len(routes.ids.cpu().unique()) for routes in routings) / len(routings)
        size = experts_read * self.scheme.bytes(self.shape, itemsize=2)
        return {"experts read": experts_read, "us": taken, "GB/s": size / taken / 1e3}


def _over_triton(row: dict, rows: Rows) -> dict:
    same = {name: row[name] for name in ("scheme", "shape", "tokens")}
    triton = find(rows, "experts", kernel="triton", **same)
    ratio = {"times triton": triton["us"] / row["us"]} if triton else {}
    return ratio | share_of_bandwidth(row, rows)


def experts(setting: Setting) -> Step:
    choices = itertools.product([INT4, Scheme.on("mxfp4")], _SHAPES, [1, 16, PREFILL_BATCH])
    if setting.tiny:
        choices = itertools.product([INT4], [(64, 128)], [1, 16] if setting.on_gpu else [1])
    cases = []
    rehearsals = []
    for scheme, shape, tokens in choices:
        for kernel in reversed(kernels_for(scheme, setting)):
            problem = _Problem(setting, kernel, scheme, shape, tokens)
            labels = {"kernel": kernel.NAME, "scheme": str(scheme), "shape": "x".join(map(str, shape))}
            cases.append(Case(labels | {"tokens": tokens}, problem.measure))
            rehearsals.append(problem.checked_product)
    return Step(cases, rehearsals, _over_triton, case_seconds=20)
