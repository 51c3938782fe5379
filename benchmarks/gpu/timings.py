"""int4 products in bf16 and groups of 128, beside cuBLAS in fp16 and PyTorch's own int4 kernel.

`grid_cases` instead times our kernels on each grid.

A small product takes a few microseconds, which is less than it takes to start a graph or record an event. So
one graph holds many launches. They go round copies of the weight that together are several times the size of
the L2 cache, since in a model each weight comes from memory.
"""

import functools
import itertools
import math
import statistics
import time
from collections.abc import Callable, Iterable, Iterator, Sequence

import torch
from torch import Tensor
from torch.nn import functional as F
from workers import Case

from qtool.kernels.gpu import cuda_kernel, triton_kernel
from qtool.kernels.interface import Kernel
from qtool.numerics.weight import QuantizedWeight, dense, rounded
from qtool.spec import Scheme

SCHEME = Scheme(bits=4, groupsize=128)
LEAST_LAUNCHES = 100
REPLAYS = 5
READING = "reading 1 GiB"

Product = Callable[[Tensor], Tensor]


def microseconds(works: Sequence[Callable[[], object]], device: torch.device) -> float:
    """The time of one call, when all of them are made in turn, again and again."""
    if device.type == "cpu":
        started = time.perf_counter()
        for work in works:
            work()
        return (time.perf_counter() - started) * 1e6 / len(works)
    launches = list(works) * math.ceil(LEAST_LAUNCHES / len(works))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for work in launches:
            work()
    graph.replay()  # The first replay also uploads the graph.
    milliseconds = []
    for _ in range(REPLAYS):
        start = torch.cuda.Event(enable_timing=True)
        end = torch.cuda.Event(enable_timing=True)
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        milliseconds.append(start.elapsed_time(end))
    return statistics.median(milliseconds) * 1e3 / len(launches)


def copies_needed(size: int, device: torch.device) -> int:
    """How many weights of `size` bytes it takes for none to be in the L2 cache when its turn comes again."""
    cache = 0 if device.type == "cpu" else torch.cuda.get_device_properties(device).L2_cache_size
    return max(2, math.ceil(4 * cache / size))


def _bandwidth(device: torch.device) -> dict:
    data = torch.ones(1 << (16 if device.type == "cpu" else 28), device=device)
    data.sum()
    return {"GB/s": data.nbytes / microseconds([data.sum], device) / 1e3}


def _cublas(weight: QuantizedWeight) -> Product:
    return functools.partial(F.linear, weight=dense(weight).half())


def _torch_int4(weight: QuantizedWeight) -> Product:
    """torch has this kernel, which gpt-fast and torchao use, under no public name."""
    grid = torch.stack([weight.scales.T, torch.zeros_like(weight.scales.T)], -1).contiguous()
    if weight.codes.is_cpu:
        packed = torch._convert_weight_to_int4pack_for_cpu(weight.codes.int(), 1)
        return lambda x: torch._weight_int4pack_mm_for_cpu(x, packed, SCHEME.groupsize, grid)
    packed = torch._convert_weight_to_int4pack(weight.codes[:, ::2] << 4 | weight.codes[:, 1::2], 8)
    return lambda x: torch._weight_int4pack_mm(x, packed, SCHEME.groupsize, grid)


def _ours(kernel: Kernel, weight: QuantizedWeight) -> Product:
    packed = kernel.pack(weight)
    return lambda x: kernel.matmul(x, packed, None, None)


# Each makes a product that has its own copy of the weight. cuBLAS is first, as the others' baseline.
ENTRANTS = {
    "cuBLAS": _cublas,
    "torch int4": _torch_int4,
    "triton": functools.partial(_ours, triton_kernel),
    "cuda": functools.partial(_ours, cuda_kernel),
}


def _dtype(device: torch.device) -> torch.dtype:
    return torch.float16 if device.type == "cpu" else torch.bfloat16  # The interpreter cannot multiply bf16.


@functools.lru_cache(maxsize=1)
def _weight(shape: tuple[int, int], device: torch.device, scheme: Scheme = SCHEME) -> QuantizedWeight:
    return rounded(torch.randn(shape, device=device), scheme, _dtype(device))


def _bytes_read(name: str, weight: QuantizedWeight) -> int:
    return 2 * weight.codes.numel() if name == "cuBLAS" else weight.codes.numel() // 2 + weight.scales.nbytes


@functools.lru_cache(maxsize=1)
def _products(name: str, shape: tuple[int, int], device: torch.device) -> list[Product]:
    weight = _weight(shape, device)
    return [ENTRANTS[name](weight) for _ in range(copies_needed(_bytes_read(name, weight), device))]


def _time(products: Sequence[Product], x: Tensor, weight: QuantizedWeight) -> float:
    """The microseconds of a product, once it has proved right."""
    expected = F.linear(x.float(), dense(weight))
    error = float((products[0](x) - expected).norm() / expected.norm())  # This also compiles the kernel.
    if not error < 0.02:
        raise ArithmeticError(f"it is {error:.0%} off float32")
    return microseconds([functools.partial(product, x) for product in products], x.device)


def _measure(name: str, shape: tuple[int, int], batch: int, device: torch.device) -> dict:
    weight = _weight(shape, device)
    products = _products(name, shape, device)
    dtype = torch.float16 if name == "cuBLAS" else weight.scales.dtype
    taken = _time(products, torch.randn(batch, shape[1], device=device).to(dtype), weight)
    return {"copies": len(products), "us": taken, "GB/s": _bytes_read(name, weight) / taken / 1e3}


def _measure_grid(
    kernel: Kernel, scheme: Scheme, *, shape: tuple[int, int], batch: int, device: torch.device
) -> dict:
    weight = _weight(shape, device, scheme)
    size = scheme.bytes(shape, itemsize=2)
    products = [_ours(kernel, weight) for _ in range(copies_needed(size, device))]
    taken = _time(products, torch.randn(batch, shape[1], device=device).to(_dtype(device)), weight)
    return {"us": taken, "GB/s": size / taken / 1e3}


def grid_cases(
    schemes: Sequence[Scheme], *, shape: tuple[int, int], batches: list[int], device: torch.device
) -> list[Case]:
    found = []
    for scheme in schemes:
        kernels: list[Kernel] = [triton_kernel]
        if device.type == "cuda" and cuda_kernel.is_for(scheme):
            kernels.append(cuda_kernel)
        for kernel, batch in itertools.product(kernels, batches):
            measure = functools.partial(
                _measure_grid, kernel, scheme, shape=shape, batch=batch, device=device
            )
            found.append(Case({"scheme": str(scheme), "kernel": kernel.NAME, "batch": batch}, measure))
    return found


def over_the_first_grid(rows: Iterable[dict]) -> Iterator[dict]:
    """Each grid's time over that of the first, on the same kernel and batch, where that did not fail."""
    baselines = {}
    for row in rows:
        baseline = baselines.setdefault((row["kernel"], row["batch"]), row)
        if "us" in row and "us" in baseline:
            row[f"time over {baseline['scheme']}"] = row["us"] / baseline["us"]
        yield row


def cases(shapes: list[tuple[int, int]], batches: list[int], device: torch.device) -> list[Case]:
    names = [name for name in ENTRANTS if name != "cuda" or device.type == "cuda"]
    found = [Case({"kernel": READING}, functools.partial(_bandwidth, device))]
    for shape in shapes:
        for name in names:
            for batch in batches:
                labels = {"kernel": name, "shape": f"{shape[0]}x{shape[1]}", "batch": batch}
                found.append(Case(labels, functools.partial(_measure, name, shape, batch, device)))
    return found


def with_ratios(rows: Iterable[dict]) -> Iterator[dict]:
    """Each product against cuBLAS and against plain reading, where those did not fail."""
    bandwidth = None
    cublas = {}
    for row in rows:
        if row["kernel"] == READING:
            bandwidth = row.get("GB/s")
        elif "us" in row:
            problem = row["shape"], row["batch"]
            if row["kernel"] == "cuBLAS":
                cublas[problem] = row["us"]
            if problem in cublas:
                row["times cuBLAS"] = cublas[problem] / row["us"]
            if bandwidth:
                row["of bandwidth"] = row["GB/s"] / bandwidth
        yield row
