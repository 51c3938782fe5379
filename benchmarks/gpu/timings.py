"""int4 products in bf16 and groups of 128, beside cuBLAS in fp16 and PyTorch's own int4 kernel."""

import time
from collections.abc import Callable, Iterator

import torch
from torch import Tensor
from torch.nn import functional as F

from qtool.errors import cause_in
from qtool.kernels import cuda, triton
from qtool.kernels.gpu import tuning
from qtool.quantize import rtn
from qtool.spec import Scheme
from qtool.weight import QuantizedWeight, dense

SCHEME = Scheme(bits=4, groupsize=128)


def microseconds(work: Callable[[], object], device: torch.device) -> float:
    """From a CUDA graph, as in decoding, so that Python's time to launch is left out."""
    if device.type == "cpu":
        started = time.perf_counter()
        work()
        return (time.perf_counter() - started) * 1e6
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        work()
    return tuning.milliseconds(graph.replay, device) * 1e3


def bandwidth(device: torch.device) -> float:
    """Bytes read in a microsecond."""
    data = torch.ones(1 << (16 if device.type == "cpu" else 28), device=device)
    data.sum()
    return data.nbytes / microseconds(data.sum, device)


def torch_int4(w: QuantizedWeight) -> Callable[[Tensor], Tensor]:
    grid = torch.stack([w.scales.T, torch.zeros_like(w.scales.T)], -1).contiguous()
    if w.codes.is_cpu:
        packed = torch._convert_weight_to_int4pack_for_cpu(w.codes.int(), 1)
        return lambda x: torch._weight_int4pack_mm_for_cpu(x, packed, SCHEME.groupsize, grid)
    packed = torch._convert_weight_to_int4pack(w.codes[:, ::2] << 4 | w.codes[:, 1::2], 8)
    return lambda x: torch._weight_int4pack_mm(x, packed, SCHEME.groupsize, grid)


def entrants(w: QuantizedWeight) -> dict[str, Callable[[], Callable[[Tensor], Tensor]]]:
    def ours(kernel):
        packed = kernel.pack(w)
        return lambda x: kernel.matmul(x, packed, None, None)

    def vendor():
        matrix = dense(w).half()
        return lambda x: F.linear(x, matrix)

    field = {"cuBLAS": vendor, "torch int4": lambda: torch_int4(w), "triton": lambda: ours(triton)}
    return field if w.codes.is_cpu else field | {"cuda": lambda: ours(cuda)}


def rows(shapes: list[tuple[int, int]], batches: list[int], device: torch.device) -> Iterator[dict]:
    peak = bandwidth(device)
    dtype = torch.float16 if device.type == "cpu" else torch.bfloat16  # the interpreter cannot multiply bf16
    yield {"kernel": "reading 1 GiB", "GB/s": peak / 1e3}
    for shape in shapes:
        w, baseline = rtn.solve(torch.randn(shape, device=device).to(dtype), SCHEME), {}
        inputs = {batch: torch.randn(batch, shape[1], device=device).to(dtype) for batch in batches}
        expected = {batch: F.linear(x.float(), dense(w)) for batch, x in inputs.items()}
        for name, make in entrants(w).items():
            row = {"kernel": name, "shape": "x".join(map(str, shape))}
            size = 2 * w.codes.numel() if name == "cuBLAS" else w.codes.numel() // 2 + w.scales.nbytes
            try:
                product = make()
                for batch, given in inputs.items():
                    x = given.half() if name == "cuBLAS" else given
                    if (
                        not (error := float((product(x) - expected[batch]).norm() / expected[batch].norm()))
                        < 0.02
                    ):
                        raise ArithmeticError(f"at batch {batch} it is {error:.0%} off float32")
                    taken = microseconds(lambda: product(x), device)  # noqa: B023  (called at once)
                    speed = {"GB/s": size / taken / 1e3, "of bandwidth": size / taken / peak}
                    yield (
                        row
                        | {
                            "batch": batch,
                            "us": taken,
                            "times cuBLAS": baseline.setdefault(batch, taken) / taken,
                        }
                        | speed
                    )
            except Exception as error:
                yield row | {"failure": cause_in(str(error)) or repr(error)}
