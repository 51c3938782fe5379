"""The CUDA int4 kernel, whole, on the host: through the real packing and launch, against float64."""

import sys
from types import SimpleNamespace

import pytest
import torch

from qtool.errors import UnavailableError
from qtool.kernels import Backend
from qtool.kernels.gpu import cuda_kernel, nvrtc
from qtool.kernels.gpu.launch import Launch
from qtool.numerics.weight import dense
from qtool.spec import Scheme
from tests.helpers import fake_driver, gpu
from tests.helpers.gpu import DEVICE, HALVES, multiply
from tests.helpers.gpu_products import assert_rounded_product
from tests.helpers.kernel_cases import CPU
from tests.helpers.matrices import EVERY_GRID, random_weight

pytestmark = [pytest.mark.gpu_offline, pytest.mark.usefixtures("seed")]
needs_nvrtc = pytest.mark.skipif(not nvrtc.version(), reason="needs NVRTC")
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
    monkeypatch.setattr(cuda_kernel, "multiprocessors_to_fill", lambda device: processors)
    form, groupsize, dtype = FORMS[most]
    w, tokens = (
        gpu.weight(form, rows, columns, groupsize, dtype),
        {7: most, 70: most - 7, 300: most - 1}[rows],
    )
    tokens += 10 * (most == 64)  # a second tile of tokens
    x, bias, residual = (torch.randn(shape).to(dtype) for shape in ((tokens, columns), rows, (tokens, rows)))
    packed, given = cuda_kernel.pack(w.to(DEVICE)), [each.to(DEVICE) for each in (x, bias, residual)]
    y = cuda_kernel.matmul(given[0], packed, *given[1:]).cpu()
    assert_rounded_product(y, x, w, bias, residual)
    fake.backward = True  # blocks and warps in the other order, on the counters that the first run left
    assert (
        torch.equal(cuda_kernel.matmul(given[0], packed, *given[1:]).cpu(), y) and not packed.counters.any()
    )


@pytest.mark.slow
@pytest.mark.parametrize("columns", [96, 160, 352])
def test_awkward_widths_and_strided_or_unaligned_input(fake, columns):
    w = gpu.weight("int4-asym", 7, columns, 32, HALVES[0])
    for x in (torch.randn(columns, 2).half().T, torch.randn(1 + 2 * columns).half()[1:].view(2, -1)):
        assert_rounded_product(multiply(cuda_kernel, x, w), x, w)


@pytest.mark.slow
@pytest.mark.parametrize("form, groupsize, dtype", [FORMS[8], FORMS[32]])
def test_every_weight_is_converted_exactly(fake, form, groupsize, dtype):
    w, ids = gpu.weight(form, 130, 64, groupsize, dtype), torch.arange(130)[None]
    expected = dense(w).to(dtype)
    assert torch.equal(
        cuda_kernel.read_rows(ids.to(DEVICE), cuda_kernel.pack(w.to(DEVICE)), dtype).cpu(), expected
    )
    size = 8 if groupsize else 32
    assert torch.equal(
        torch.cat([multiply(cuda_kernel, x, w) for x in torch.eye(64, dtype=dtype).split(size)]), expected.T
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    "scheme, dtype, tokens",
    [
        (Scheme.on("iq4_nl"), HALVES[1], 8),
        pytest.param(Scheme(bits=4, groupsize=64, type="iq4_nl"), HALVES[0], 64, marks=pytest.mark.thorough),
        (Scheme(bits=4, groupsize=32), HALVES[0], 64),
    ],
    ids=str,
)
def test_tables_of_levels_and_scales_of_either_sign_are_exact(fake, scheme, dtype, tokens):
    w = random_weight(scheme, 70, 128, dtype)
    assert (w.scales < 0).any() and (w.scales == 0).any()
    expected = w.dequantize().to(dtype)
    rows = cuda_kernel.read_rows(torch.arange(70, device=DEVICE), cuda_kernel.pack(w.to(DEVICE)), dtype)
    assert torch.equal(rows.cpu(), expected)
    products = [multiply(cuda_kernel, x, w) for x in torch.eye(128, dtype=dtype).split(tokens)]
    assert torch.equal(torch.cat(products), expected.T)


def test_other_grids_go_to_triton_without_a_notice(fake, monkeypatch):
    gpu.skip_self_tests(monkeypatch)
    backend = Backend(DEVICE, HALVES[0], kind="cuda")
    chosen = {str(scheme): backend.pack(random_weight(scheme, 2, 256))[0].NAME for scheme in EVERY_GRID}
    assert {name for name in chosen if chosen[name] != "triton"} == {"int4-g32", "int4-g32-asym", "iq4_nl"}
    assert not backend.fallbacks


@pytest.mark.slow
def test_nan_spreads_through_its_own_token_only(fake):
    x = torch.randn(3, 96).half()
    x[1, 0] = torch.nan
    y = multiply(cuda_kernel, x, gpu.weight("int4-asym", 7, 96, 32, x.dtype))
    assert y[1].isnan().all() and y[::2].isfinite().all()


@pytest.mark.skipif(DEVICE != CPU, reason="plays the driver")
def test_a_refusal_of_the_driver_gives_its_cause(fake):
    fake.variable("load_status").value = 209
    w = gpu.weight("int4", 7, 32, 32, HALVES[0])
    with pytest.raises(UnavailableError, match=r"refused cuModuleLoadData \(as the test wished\)"):
        multiply(cuda_kernel, torch.ones(1, 32).half(), w)


def test_supports_gives_its_reasons(monkeypatch):
    device, scheme = torch.device("cuda"), Scheme(bits=4, groupsize=32)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (8, 6))
    assert cuda_kernel.supports(scheme, 96, device, HALVES[:1]) is None
    assert "only int4" in cuda_kernel.supports(Scheme(bits=4, groupsize=32, activations="fp8"), 96, device)
    assert "not 48" in cuda_kernel.supports(Scheme(bits=4, groupsize=None), 48, device)
    assert "both fp16" in cuda_kernel.supports(scheme, 96, device, HALVES)
    assert "NVIDIA" in cuda_kernel.supports(scheme, 96, CPU)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (7, 5))
    assert "has 7.5" in cuda_kernel.supports(scheme, 96, device)


@pytest.fixture
def compile_kernel(tmp_path, monkeypatch):
    """Compiles as a new process would, on a machine that has no toolkit."""
    monkeypatch.setenv("QTOOL_CACHE", str(tmp_path))
    monkeypatch.setenv("PATH", "")
    monkeypatch.setattr(nvrtc, "_cached_cubin", nvrtc._cached_cubin.__wrapped__)
    constants = {"TOKENS": 8, "BF16": True, "HAS_ZEROS": False, "GROUP_SIZE": 128}
    constants |= {"LOWER_TABLE": 0, "UPPER_TABLE": 0}
    return Launch("cuda.int4_matmul", (1,), (), constants).compile


@needs_nvrtc
def test_the_kernel_is_built_without_nvcc_and_kept_unless_its_file_is_cut(compile_kernel, tmp_path):
    image = compile_kernel(86).image
    assert image.startswith(b"\x7fELF") and b".text.int4_matmul" in image
    (file,) = tmp_path.glob("kernels/*.cubin")
    written = file.stat().st_ino
    assert compile_kernel(86).image == image and file.stat().st_ino == written
    file.write_bytes(file.read_bytes()[:-100])
    assert compile_kernel(86).image == image and file.read_bytes().endswith(image)


@needs_nvrtc
def test_a_failed_build_gives_its_cause(compile_kernel):
    with pytest.raises(UnavailableError, match="invalid value for --gpu-architecture"):
        compile_kernel(10)


def test_without_nvrtc_the_remedy_is_named(compile_kernel, monkeypatch):
    monkeypatch.setitem(sys.modules, "cuda.bindings", None)
    assert nvrtc.version() is None
    with pytest.raises(UnavailableError, match=r"NVRTC cannot be loaded.*CUDA build of torch"):
        compile_kernel(86)


@pytest.mark.parametrize("shared, resident", [(228 << 10, [4, 4, 3, 2]), (100 << 10, [3, 2, 2, 2])])
def test_no_more_blocks_are_launched_than_shared_memory_holds(monkeypatch, shared, resident):
    facts = SimpleNamespace(multi_processor_count=10, shared_memory_per_multiprocessor=shared)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: facts)
    assert [
        cuda_kernel._resident_blocks(torch.device("cuda:0"), tile) / 10 for tile in cuda_kernel.TILES
    ] == resident
