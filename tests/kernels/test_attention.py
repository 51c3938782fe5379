"""Attention and its cache, on every path that this CPU runs and in the reference, against float64."""

import pytest
import torch
from torch.nn import functional as F

from qtool.kernels import reference
from qtool.kernels.cpu import cpu_kernel, native
from qtool.numerics.grids.fp8 import FP8
from tests.helpers.attention_layer import Layer
from tests.helpers.kernel_cases import CPU, assert_close, fp8_ties, threads
from tests.helpers.matrices import DTYPES

pytestmark = pytest.mark.usefixtures("seed")


@pytest.mark.slow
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
    if kernel is cpu_kernel:
        assert all(torch.equal(results[0], other) for other in results[1:])


@pytest.mark.slow
@pytest.mark.parametrize("heads, kv_heads, window", [(3, 3, 0), (6, 2, 256), (2, 1, 5), (25, 1, 300)])
def test_long_attention_depends_on_neither_chunks_nor_threads(path, heads, kv_heads, window):
    """Positions are taken in spans of 256."""
    layer = Layer(cpu_kernel, heads, kv_heads, 18, window, capacity=530)
    qkv = layer.input()
    qkv[260] *= 30  # Beside this key, whole spans weigh nothing.
    whole = layer.run(qkv, [530])
    assert_close(whole, layer.expected(qkv), 5e-4)
    for count in (1, 5):
        with threads(count):
            assert torch.equal(layer.run(qkv, [254, 1, 1, 1, 1, 250, 3, 1, 1, 16, 1]), whole)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_attention_with_large_key_biases(path, dtype):
    layer = Layer(cpu_kernel, dim=64, dtype=dtype)
    qkv = layer.input()
    qkv[:, 4 * 64 + 31 : 6 * 64 : 32] += 300  # These channels turn slowest. Qwen2 has its biases there.
    y = layer.run(qkv, [70, 1, 4])
    assert_close(y, layer.expected(qkv, layer.cache.dtype), 2e-4 if dtype == torch.float32 else 5e-3)
    assert (y - layer.expected(qkv)).norm() < 0.02 * y.norm()


def test_the_cache_rounds_to_the_nearest_fp16(path):
    layer = Layer(cpu_kernel, 1, 1, 256, window=1, dtype=torch.float16)
    values = torch.randn(75, 256).sign() * torch.logspace(-9, 4.8, 75 * 256).view(75, 256)
    values[0, :3] = torch.tensor([1 + 2**-11, 1 + 3 * 2**-11, 65519])
    values[-1, :3] = torch.tensor([65520, -torch.inf, torch.nan])
    y = layer.run(F.pad(values, (512, 0)), [74, 1])
    torch.testing.assert_close(y, values.half().float(), atol=0, rtol=0, equal_nan=True)


@pytest.mark.parametrize("dim, window, norm", [(16, 0, False), (22, 20, True), (80, 0, True)])
def test_an_fp8_cache_takes_one_byte_and_attends_like_the_reference(path, dim, window, norm):
    ours, plain = (Layer(k, 4, 2, dim, window, norm, scales=(0.02, 0.007)) for k in (cpu_kernel, reference))
    plain.norms = ours.norms
    qkv = ours.input()
    y = ours.run(qkv, [1, 16, 2, 29, 27])
    assert ours.cache.itemsize == 1
    assert (y - plain.run(qkv, [75])).abs().median() < 1e-6
    assert (y - plain.expected(qkv)).abs().median() > 1e-3  # This is a cache that is not rounded.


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
        ([1.0], "int64"),
        ([], "empty"),
    ],
    ids=lambda value: str(value)[:12],
)
def test_bad_positions_are_refused_before_anything_is_written(positions, message):
    assert native.load_or_reason() is None
    layer = Layer(cpu_kernel)
    layer.run(layer.input(), [10])
    before = layer.cache.view(torch.int32).clone()
    with pytest.raises(ValueError, match=message):
        layer.at(layer.input()[: len(positions)], torch.tensor(positions))
    assert torch.equal(layer.cache.view(torch.int32), before)


def test_a_stub_is_refused_outside_an_artifact():
    """Nothing would ever free the memory that was attached to it."""
    assert native.load_or_reason() is None
    layer = Layer(cpu_kernel)
    layer.cache = cpu_kernel.stub(layer.cache.dtype)
    with pytest.raises(ValueError, match="only inside an artifact"):
        layer.run(layer.input(), [1])


@pytest.mark.parametrize("dtype", DTYPES[1:], ids=str)
def test_the_reference_in_a_gpus_dtypes(dtype):
    layer = Layer(reference, window=20, norm=True)
    qkv = layer.input().to(dtype)
    layer.cache = torch.empty_like(reference.new_cache(2, 75, 16, dtype, torch.device("meta")), device=CPU)
    y = layer.run(qkv, [15, 1, 59])
    assert y.dtype == dtype
    assert (y - layer.expected(qkv)).norm() < 2 * torch.finfo(dtype).eps * y.float().norm()
