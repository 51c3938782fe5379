"""Attention and its cache, on every path that this CPU runs and in the reference, against float64."""

import pytest
import torch
from test_kernels import CPU, EPS, assert_close, fp8_ties, threads
from test_weight import DTYPES
from torch import Tensor
from torch.nn import functional as F

from qtool.kernels import cpu, native, reference
from qtool.weight import FP8

pytestmark = pytest.mark.usefixtures("seed")


class Layer:
    """One attention layer with its cache."""

    def __init__(
        self,
        kernel,
        heads=4,
        kv_heads=2,
        dim=16,
        window=0,
        norm=False,
        dtype=torch.float32,
        scales=None,
        capacity=75,
    ):
        self.kernel, self.heads, self.kv_heads, self.dim, self.window = kernel, heads, kv_heads, dim, window
        self.capacity, self.scales = capacity, scales and torch.tensor(scales)
        self.norms = [1 + torch.rand(dim) if norm else None for _ in "qk"]
        self.angles = torch.outer(torch.arange(self.capacity), 1e4 ** -(torch.arange(0, dim, 2) / dim))
        self.rope = torch.cat([self.angles.cos(), self.angles.sin()], 1)
        self.cache = kernel.new_cache(kv_heads, self.capacity, dim, dtype, CPU, bool(scales))
        header = cpu.CACHE_HEADER // self.cache.itemsize if kernel is cpu else 0
        self.cache.view(-1)[header:].view(torch.uint8).fill_(255)  # unwritten memory may hold NaN

    def input(self) -> Tensor:
        return 1.5 * torch.randn(self.capacity, (self.heads + 2 * self.kv_heads) * self.dim)

    def at(self, qkv: Tensor, positions: Tensor) -> Tensor:
        sizes = self.heads, self.kv_heads, self.window
        return self.kernel.attention(
            qkv, positions, self.rope, self.cache, *self.norms, *sizes, EPS, self.scales
        )

    def run(self, qkv: Tensor, chunks: list[int], start: int = 0) -> Tensor:
        spans = torch.arange(start, start + sum(chunks)).split(chunks)
        return torch.cat([self.at(qkv[span], span) for span in spans])

    def expected(self, qkv: Tensor, stored: torch.dtype = torch.float64) -> Tensor:
        split = qkv.double().unflatten(1, (-1, self.dim)).transpose(0, 1)
        *qk, v = split.split([self.heads, self.kv_heads, self.kv_heads])
        for i, gains in enumerate(self.norms):
            x = qk[i] if gains is None else F.rms_norm(qk[i], (self.dim,), gains.double(), EPS)
            turned = torch.complex(*x.chunk(2, -1)) * torch.exp(1j * self.angles.double())
            qk[i] = torch.cat([turned.real, turned.imag], -1)
        k, v = (x.to(stored).double().repeat_interleave(self.heads // self.kv_heads, 0) for x in (qk[1], v))
        mask = torch.ones(self.capacity, self.capacity).tril().triu(1 - (self.window or self.capacity))
        return F.scaled_dot_product_attention(qk[0], k, v, mask.bool()).transpose(0, 1).flatten(1)


@pytest.mark.parametrize("heads, kv_heads, dim", [(1, 1, 2), (4, 4, 64), (9, 3, 22), (7, 1, 80), (28, 1, 10)])
@pytest.mark.parametrize("window, norm", [(0, False), (1, False), (20, True), (75, True)])
def test_attention_whole_in_chunks_and_token_by_token(kernel, heads, kv_heads, dim, window, norm):
    results = []
    for chunks in ([75], [1, 16, 2, 29, 27], [1] * 75):
        torch.manual_seed(0)
        layer = Layer(kernel, heads, kv_heads, dim, window, norm)
        qkv = layer.input()
        results.append(layer.run(qkv, chunks))
        assert_close(results[-1], layer.expected(qkv))
    if kernel is cpu:
        assert all(torch.equal(results[0], other) for other in results[1:])


@pytest.mark.parametrize("heads, kv_heads, window", [(3, 3, 0), (6, 2, 256), (2, 1, 5), (25, 1, 300)])
def test_long_attention_depends_on_neither_chunks_nor_threads(path, heads, kv_heads, window):
    """Positions are taken in spans of 256."""
    layer = Layer(cpu, heads, kv_heads, 18, window, capacity=530)
    qkv = layer.input()
    qkv[260] *= 30  # a key beside which whole spans weigh nothing
    whole = layer.run(qkv, [530])
    assert_close(whole, layer.expected(qkv), 5e-4)
    for count in (1, 5):
        with threads(count):
            assert torch.equal(layer.run(qkv, [254, 1, 1, 1, 1, 250, 3, 1, 1, 16, 1]), whole)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_attention_with_large_key_biases(path, dtype):
    layer = Layer(cpu, dim=64, dtype=dtype)
    qkv = layer.input()
    qkv[:, 4 * 64 + 31 : 6 * 64 : 32] += 300  # in the channels that turn slowest, as in Qwen2
    y = layer.run(qkv, [70, 1, 4])
    assert_close(y, layer.expected(qkv, layer.cache.dtype), 2e-4 if dtype == torch.float32 else 5e-3)
    assert (y - layer.expected(qkv)).norm() < 0.02 * y.norm()


def test_the_cache_rounds_to_the_nearest_fp16(path):
    layer = Layer(cpu, 1, 1, 256, window=1, dtype=torch.float16)
    values = torch.randn(75, 256).sign() * torch.logspace(-9, 4.8, 75 * 256).view(75, 256)
    values[0, :3] = torch.tensor([1 + 2**-11, 1 + 3 * 2**-11, 65519])
    values[-1, :3] = torch.tensor([65520, -torch.inf, torch.nan])
    y = layer.run(F.pad(values, (512, 0)), [74, 1])
    torch.testing.assert_close(y, values.half().float(), atol=0, rtol=0, equal_nan=True)


@pytest.mark.parametrize("dim, window, norm", [(16, 0, False), (22, 20, True), (80, 0, True)])
def test_an_fp8_cache_takes_one_byte_and_attends_like_the_reference(path, dim, window, norm):
    ours, plain = (Layer(k, 4, 2, dim, window, norm, scales=(0.02, 0.007)) for k in (cpu, reference))
    plain.norms, qkv = ours.norms, ours.input()
    y = ours.run(qkv, [1, 16, 2, 29, 27])
    assert ours.cache.itemsize == 1
    assert (y - plain.run(qkv, [75])).abs().median() < 1e-6 < 1e-3 < (y - plain.expected(qkv)).abs().median()


def test_an_fp8_cache_rounds_to_the_nearest_and_saturates(kernel):
    values = torch.cat([fp8_ties(), torch.tensor([465, -1e9, torch.inf, torch.nan])])[None]
    y = Layer(kernel, 1, 1, 1014, scales=(1.0, 1.0)).run(F.pad(values, (2028, 0)), [1])
    torch.testing.assert_close(y, values.clamp(-448, 448).to(FP8).float(), atol=0, rtol=0, equal_nan=True)


@pytest.mark.parametrize("start", [0, 21])
def test_rewinding_leaves_nothing_of_the_old_tokens(kernel, start):
    layer = Layer(kernel)
    qkv = layer.input()
    old = qkv.clone()
    old[start:] = torch.nan
    assert layer.run(old, [75])[start:].isnan().all()
    assert_close(layer.run(qkv, [3, 1, 30], start), layer.expected(qkv)[start : start + 34])


@pytest.mark.parametrize(
    "positions, message",
    [
        ([-1], "outside"),
        ([75], "outside"),
        ([2**63 - 1], "outside"),
        (range(8, 76), "outside"),
        ([3, 5], "consecutive"),
        ([4, 3], "consecutive"),
        ([11], "go on from"),
        ([1.0], "int64"),
        ([], "empty"),
    ],
    ids=lambda value: str(value)[:12],
)
def test_bad_positions_are_refused_before_anything_is_written(positions, message):
    assert native.missing() is None
    layer = Layer(cpu)
    layer.run(layer.input(), [10])
    before = layer.cache.view(torch.int32).clone()
    with pytest.raises(ValueError, match=message):
        layer.at(layer.input()[: len(positions)], torch.tensor(positions))
    assert torch.equal(layer.cache.view(torch.int32), before)


def test_a_cache_stub_grows_its_own_memory(path):
    layers = [Layer(cpu), Layer(cpu)]
    inputs = [layer.input() for layer in layers]
    for layer, qkv in zip(layers, inputs, strict=True):
        layer.cache = cpu.cache_stub(layer.cache)
        layer.run(qkv, [40])
    for layer, qkv in zip(layers, inputs, strict=True):
        assert_close(layer.run(qkv, [35], 40), layer.expected(qkv)[40:])


def test_a_new_stub_at_an_old_address_has_an_empty_cache():
    layer = Layer(cpu)
    layer.cache = cpu.cache_stub(layer.cache)
    layer.run(layer.input(), [40])
    layer.cache.zero_()
    with pytest.raises(ValueError, match="go on from"):
        layer.run(layer.input(), [1], 40)


@pytest.mark.parametrize("dtype", DTYPES[1:], ids=str)
def test_the_reference_in_a_gpus_dtypes(dtype):
    layer = Layer(reference, window=20, norm=True)
    qkv = layer.input().to(dtype)
    layer.cache = torch.empty_like(reference.new_cache(2, 75, 16, dtype, torch.device("meta")), device=CPU)
    y = layer.run(qkv, [15, 1, 59])
    assert y.dtype == dtype
    assert (y - layer.expected(qkv)).norm() < 2 * torch.finfo(dtype).eps * y.float().norm()
