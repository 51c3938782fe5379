"""The CUDA int4 kernel, whole, on the host: through the real packing and launch, against float64."""

from types import SimpleNamespace

import fake_driver
import gpu
import pytest
import torch
from gpu import DEVICE, HALVES, multiply
from test_kernels import CPU
from test_triton import assert_rounded_product

from qtool.errors import UnavailableError
from qtool.kernels import cuda
from qtool.kernels.gpu import nvcc
from qtool.spec import Scheme
from qtool.weight import dense

pytestmark = [pytest.mark.gpu_offline, pytest.mark.usefixtures("seed")]
FORMS = {
    8: ("int4-asym", 32, HALVES[0]),
    16: ("int4", 64, HALVES[1]),
    32: ("int4-asym", None, HALVES[1]),
    64: ("int4", 32, HALVES[0]),
}


@pytest.fixture
def fake(monkeypatch):
    return fake_driver.install(monkeypatch) if DEVICE == CPU else fake_driver._one()


@pytest.mark.slow
@pytest.mark.parametrize("most", FORMS)
@pytest.mark.parametrize("processors, rows, columns", [(1, 7, 64), (1, 300, 320), (3, 70, 1472)])
def test_products_on_tile_edges_and_across_stripes(fake, monkeypatch, most, processors, rows, columns):
    monkeypatch.setattr(cuda, "processors", lambda device: processors)
    form, groupsize, dtype = FORMS[most]
    w, tokens = (
        gpu.weight(form, rows, columns, groupsize, dtype),
        {7: most, 70: most - 7, 300: most - 1}[rows],
    )
    tokens += 10 * (most == 64)  # a second tile of tokens
    x, bias, residual = (torch.randn(shape).to(dtype) for shape in ((tokens, columns), rows, (tokens, rows)))
    packed, given = cuda.pack(w.to(DEVICE)), [each.to(DEVICE) for each in (x, bias, residual)]
    y = cuda.matmul(given[0], packed, *given[1:]).cpu()
    assert_rounded_product(y, x, w, bias, residual)
    fake.backward = True  # blocks and warps in the other order, on the counters that the first run left
    assert torch.equal(cuda.matmul(given[0], packed, *given[1:]).cpu(), y) and not packed.counters.any()


@pytest.mark.slow
@pytest.mark.parametrize("columns", [96, 160, 352])
def test_awkward_widths_and_strided_or_unaligned_input(fake, columns):
    w = gpu.weight("int4-asym", 7, columns, 32, HALVES[0])
    for x in (torch.randn(columns, 2).half().T, torch.randn(1 + 2 * columns).half()[1:].view(2, -1)):
        assert_rounded_product(multiply(cuda, x, w), x, w)


@pytest.mark.slow
@pytest.mark.parametrize("form, groupsize, dtype", [FORMS[8], FORMS[32]])
def test_every_weight_is_converted_exactly(fake, form, groupsize, dtype):
    w, ids = gpu.weight(form, 130, 64, groupsize, dtype), torch.arange(130)[None]
    expected = dense(w).to(dtype)
    assert torch.equal(cuda.rows(ids.to(DEVICE), cuda.pack(w.to(DEVICE)), dtype).cpu(), expected)
    size = 8 if groupsize else 32
    assert torch.equal(
        torch.cat([multiply(cuda, x, w) for x in torch.eye(64, dtype=dtype).split(size)]), expected.T
    )


@pytest.mark.slow
def test_nan_spreads_through_its_own_token_only(fake):
    x = torch.randn(3, 96).half()
    x[1, 0] = torch.nan
    y = multiply(cuda, x, gpu.weight("int4-asym", 7, 96, 32, x.dtype))
    assert y[1].isnan().all() and y[::2].isfinite().all()


def test_supports_gives_its_reasons(monkeypatch):
    device, scheme = torch.device("cuda"), Scheme(bits=4, groupsize=32)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (8, 6))
    assert cuda.supports(scheme, 96, device, HALVES[:1]) is None
    assert "only int4" in cuda.supports(Scheme(bits=4, groupsize=32, activations="fp8"), 96, device)
    assert "not 48" in cuda.supports(Scheme(bits=4, groupsize=None), 48, device)
    assert "both fp16" in cuda.supports(scheme, 96, device, HALVES)
    assert "NVIDIA" in cuda.supports(scheme, 96, CPU)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (7, 5))
    assert "has 7.5" in cuda.supports(scheme, 96, device)


def test_a_build_is_kept_and_a_failed_one_gives_its_cause(tmp_path, monkeypatch):
    (program := tmp_path / "bin" / "nvcc").parent.mkdir()
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    monkeypatch.setenv("QTOOL_CACHE", str(tmp_path))
    monkeypatch.setattr(nvcc, "_cubin", nvcc._cubin.__wrapped__)
    program.touch(0o755)
    program.write_text('#!/bin/sh\nprintf %s "$3" > int4.cubin')
    assert nvcc.compile("int4_matmul", 86, 4).image == b"-arch=sm_86"
    program.write_text("#!/bin/sh\necho 'nvcc fatal: Unsupported gpu' >&2; exit 1")
    assert nvcc.compile("int4_matmul", 86, 4).image == b"-arch=sm_86"
    with pytest.raises(UnavailableError, match="Unsupported gpu"):
        nvcc.compile("int4_matmul", 89, 4)


@pytest.mark.parametrize("shared, resident", [(228 << 10, [4, 4, 3, 2]), (100 << 10, [3, 2, 2, 2])])
def test_no_more_blocks_are_launched_than_shared_memory_holds(monkeypatch, shared, resident):
    facts = SimpleNamespace(multi_processor_count=10, shared_memory_per_multiprocessor=shared)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: facts)
    assert [cuda._most_blocks(torch.device("cuda:0"), tokens) / 10 for tokens in cuda.SHAPES] == resident
