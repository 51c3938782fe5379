"""The steps that time single products: int4 beside cuBLAS and PyTorch's own int4 kernel, and each grid."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import clock
import torch
from machine import share_of_bandwidth
from schemes import EACH_GRID
from setting import Rows, Setting, Step, checked_distance, find
from torch import Tensor
from torch.nn import functional as F
from workers import Case

from qtool.kernels.gpu import cuda_kernel, triton_kernel
from qtool.kernels.interface import Kernel
from qtool.numerics.weight import QuantizedWeight, dense, rounded
from qtool.spec import Scheme

INT4 = Scheme(bits=4, groupsize=128)
CUBLAS = "cuBLAS"
DECODE_BATCHES = (1, 2, 4, 8, 16)
PREFILL_BATCH = 512  # The engine runs a prompt in steps of this many tokens.
_DISTINCT_ROWS = 512

Product = Callable[[Tensor], Tensor]


def random_weight(
    shape: tuple[int, int], scheme: Scheme, setting: Setting
) -> tuple[QuantizedWeight, Callable[[Tensor], Tensor]]:
    """Return a weight, and its product in float32. Its rows are drawn from a few, to save rounding."""
    rows, columns = shape
    matrix = torch.randn(min(rows, _DISTINCT_ROWS), columns, device=setting.device) * columns**-0.5
    distinct = rounded(matrix, scheme, setting.dtype)
    picks = torch.randint(len(matrix), (rows,), device=setting.device)
    return distinct[picks], lambda x: F.linear(x.float(), dense(distinct))[:, picks]


def kernels_for(scheme: Scheme, setting: Setting) -> list[Kernel]:
    return [cuda_kernel, triton_kernel] if setting.on_gpu and cuda_kernel.is_for(scheme) else [triton_kernel]


def _cublas(weight: QuantizedWeight) -> Product:
    return partial(F.linear, weight=dense(weight).to(weight.scales.dtype))


def _torch_int4(weight: QuantizedWeight) -> Product:
    """torch has this kernel, which gpt-fast and torchao use, under no public name."""
    grid = torch.stack([weight.scales.T, torch.zeros_like(weight.scales.T)], -1).contiguous()
    if weight.codes.is_cpu:
        packed = torch._convert_weight_to_int4pack_for_cpu(weight.codes.int(), 1)
        return lambda x: torch._weight_int4pack_mm_for_cpu(x, packed, INT4.groupsize, grid)
    packed = torch._convert_weight_to_int4pack(weight.codes[:, ::2] << 4 | weight.codes[:, 1::2], 8)
    return lambda x: torch._weight_int4pack_mm(x, packed, INT4.groupsize, grid)


def _ours(kernel: Kernel, weight: QuantizedWeight) -> Product:
    packed = kernel.pack(weight)
    return lambda x: kernel.matmul(x, packed, None, None)


_ENTRANTS = {
    CUBLAS: _cublas,
    "torch int4": _torch_int4,
    cuda_kernel.NAME: partial(_ours, cuda_kernel),
    triton_kernel.NAME: partial(_ours, triton_kernel),
}


@dataclass(frozen=True)
class _Problem:
    setting: Setting
    kernel: str
    scheme: Scheme
    shape: tuple[int, int]
    batch: int

    def checked_product(self) -> Callable[[], Tensor]:
        """Return a product with its own weight. It has run once, which compiles it, and has proved right."""
        weight, right_product = random_weight(self.shape, self.scheme, self.setting)
        product = _ENTRANTS[self.kernel](weight)
        x = torch.randn(self.batch, self.shape[1], device=self.setting.device).to(self.setting.dtype)
        checked_distance(product(x), right_product(x))
        return partial(product, x)

    def measure(self) -> dict:
        rows, columns = self.shape
        size = 2 * rows * columns if self.kernel == CUBLAS else self.scheme.bytes(self.shape, itemsize=2)
        copies = [self.checked_product() for _ in range(clock.copies_needed(size, self.setting.device))]
        taken = clock.microseconds(copies, self.setting.device)
        operations = 2 * self.batch * rows * columns
        return {"us": taken, "GB/s": size / taken / 1e3, "TFLOP/s": operations / taken / 1e6}


def _step(problems: list[_Problem], compare: Callable[[dict, Rows], dict]) -> Step:
    cases = []
    for problem in problems:
        labels = {
            "kernel": problem.kernel,
            "scheme": "float" if problem.kernel == CUBLAS else str(problem.scheme),
            "shape": "x".join(map(str, problem.shape)),
            "batch": problem.batch,
        }
        cases.append(Case(labels, problem.measure))
    compiled = [each for each in problems if each.kernel in (cuda_kernel.NAME, triton_kernel.NAME)]
    rehearsals = [problem.checked_product for problem in compiled]
    return Step(cases, rehearsals, compare, case_seconds=20)


def _shapes(config: dict) -> list[tuple[int, int]]:
    """Return those of a block's four products: gate and up, down, q, k and v, and the output."""
    hidden = config["hidden_size"]
    inner = config["intermediate_size"]
    kv_width = hidden // config["num_attention_heads"] * config["num_key_value_heads"]
    return [(2 * inner, hidden), (hidden, inner), (hidden + 2 * kv_width, hidden), (hidden, hidden)]


def _over_cublas(row: dict, rows: Rows) -> dict:
    cublas = find(rows, "timings", kernel=CUBLAS, shape=row["shape"], batch=row["batch"])
    ratio = {"times cuBLAS": cublas["us"] / row["us"]} if cublas else {}
    return ratio | share_of_bandwidth(row, rows)


def timings(setting: Setting) -> Step:
    """The slower kernels come last, so that they are the ones to be left out if time runs short."""
    shapes = _shapes(setting.config)
    batches = [*DECODE_BATCHES, 64, PREFILL_BATCH]
    if setting.tiny:
        shapes = shapes[:1]
        batches = [1, 16, PREFILL_BATCH] if setting.on_gpu else [1]
    first, *others = (kernel.NAME for kernel in kernels_for(INT4, setting))
    problems = itertools.product([CUBLAS, first, "torch int4", *others], shapes, batches)
    return _step([_Problem(setting, name, INT4, *problem) for name, *problem in problems], _over_cublas)


def _over_the_first_grid(row: dict, rows: Rows) -> dict:
    first = find(rows, "grids", scheme=str(EACH_GRID[0]), kernel=row["kernel"], batch=row["batch"])
    ratio = {f"time over {first['scheme']}": row["us"] / first["us"]} if first else {}
    return ratio | share_of_bandwidth(row, rows)


def grids(setting: Setting) -> Step:
    shape = _shapes(setting.config)[0]
    schemes = [EACH_GRID[0], Scheme.on("mxfp4")] if setting.tiny else EACH_GRID
    problems = [
        _Problem(setting, kernel.NAME, scheme, shape, batch)
        for batch in ([1] if setting.tiny else [1, 16, PREFILL_BATCH])
        for scheme in schemes
        for kernel in kernels_for(scheme, setting)
    ]
    return _step(problems, _over_the_first_grid)
