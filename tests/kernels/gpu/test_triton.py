"""The Triton products' arithmetic, against float64."""

import importlib.util
import itertools
import json

import pytest
import torch

from qtool.kernels.gpu import triton_kernel as kernel
from qtool.kernels.gpu import tuning
from qtool.kernels.gpu.activation_ops import quantize_activations
from qtool.kernels.gpu.launch import recording
from qtool.kernels.gpu.tile_sizes import TILES, regime_for
from qtool.numerics.activations import round_activations
from qtool.numerics.weight import QuantizedWeight, dense
from qtool.spec import Scheme
from tests.helpers import gpu
from tests.helpers.gpu import DEVICE, HALVES, multiply
from tests.helpers.gpu_products import assert_rounded_product
from tests.helpers.kernel_cases import ACTIVATIONS, CPU, assert_product, fp8_ties

pytestmark = [pytest.mark.gpu_offline, pytest.mark.usefixtures("seed")]
every_tile = pytest.mark.parametrize("tile", TILES, ids=lambda tile: "x".join(map(str, tile)))
WEIGHTS = [
    ("int4", 32, 33, 544),
    ("int4-asym", 128, 131, 256),
    ("int4-asym", 48, 7, 144),
    ("int4", 12, 7, 132),
    ("int4-asym", None, 7, 37),
    ("int2", 64, 7, 320),
    ("int2-asym", 8, 7, 96),
    ("int3", 128, 7, 384),
    ("int3-asym", 32, 7, 160),
    ("int8", None, 7, 100),
    ("int8-asym", 32, 7, 96),
    ("fp8", None, 7, 100),
    ("float", None, 7, 100),
]


def product(x, w, tile, bias=None, residual=None):
    x, bias, residual = (None if each is None else each.to(DEVICE) for each in (x, bias, residual))
    return kernel.matmul_with_tile(x, kernel.pack(w.to(DEVICE)), tile, bias=bias, residual=residual).cpu()


@pytest.mark.parametrize("form, groupsize, rows, columns", WEIGHTS)
@pytest.mark.parametrize(
    "tokens, dtype", [(1, torch.float32), (3, torch.float32), (1, HALVES[0]), (17, HALVES[1])]
)
def test_every_scheme(form, groupsize, rows, columns, tokens, dtype):
    w, x = gpu.weight(form, rows, columns, groupsize, dtype), torch.randn(tokens, columns).to(dtype)
    y = multiply(kernel, x, w)
    assert y.dtype == dtype
    assert_rounded_product(y, x, w)


@every_tile
@pytest.mark.parametrize("dtype, columns", [(HALVES[0], 128), (HALVES[1], 544)])
@pytest.mark.slow
def test_every_tile_past_its_edges(tile, dtype, columns):
    tokens, rows = tile.tokens + (tile.tokens > 1), tile.rows + 5
    columns += 128 * tile.depth * (tile.depth > 1)
    w, x = gpu.weight("int4-asym", rows, columns, 32, dtype), torch.randn(tokens, columns).to(dtype)
    bias, residual = torch.randn(rows).to(dtype), torch.randn(tokens, rows).to(dtype)
    assert_rounded_product(product(x, w, tile, bias, residual), x, w, bias, residual)


@every_tile
@pytest.mark.parametrize("columns", [96, 160, 352])
def test_every_tile_on_awkward_widths(tile, columns):
    w, x = gpu.weight("int4", 7, columns, 32, HALVES[0]), torch.randn(min(tile.tokens, 2), columns).half()
    assert_rounded_product(product(x, w, tile), x, w)


def test_a_strided_input():
    w, x = gpu.weight("int4", 7, 96, 32, HALVES[0]), torch.randn(96, 3).half().T
    assert_rounded_product(multiply(kernel, x, w), x, w)


@pytest.mark.parametrize("tile", [tile for tile in TILES if tile.tokens > 1])
@pytest.mark.parametrize(
    "form, activations, has_fp8",
    [("int8", "int8", False), ("fp8", "fp8", True), ("fp8", "fp8-static", False)],
)
@pytest.mark.slow
def test_eight_bit_products(monkeypatch, tile, form, activations, has_fp8):
    if DEVICE == CPU:
        monkeypatch.setattr(kernel, "has_fp8", lambda device: has_fp8)
    w, x = (
        gpu.weight(form, tile.rows + 5, 300, None, torch.float32, activations),
        torch.randn(tile.tokens + 1, 300),
    )
    assert kernel.multiplies_bytes(w.scheme)
    precision = 3e-6 if DEVICE == CPU else 1e-3  # Hopper adds FP8 products in fewer bits
    assert_product(
        product(x, w, tile), round_activations(x, activations, w.input_scale), w, precision=precision
    )


@pytest.mark.parametrize("activations", ACTIVATIONS)
def test_activations_are_rounded_as_the_reference_rounds_them(activations):
    w, x = gpu.weight("int4", 7, 2100, None, torch.float32, activations), 3 * torch.randn(4, 2100)
    x[1], x[2] = 0, x[2].abs()
    x[3, : len(fp8_ties())] = fp8_ties() * 0.004
    rounded, _ = quantize_activations(x.to(DEVICE), kernel.pack(w.to(DEVICE)))
    assert torch.equal(rounded.cpu(), round_activations(x, activations, w.input_scale))


def test_three_regimes():
    packed, launched = kernel.pack(gpu.weight("int4", 64, 1024, 32, HALVES[0])), {}
    for tokens in (1, 2, 17, 512):
        with recording() as launches:
            kernel.matmul(torch.empty(tokens, 1024, dtype=HALVES[0], device="meta"), packed, None, None)
        launched[tokens] = [launch.kernel.removeprefix("matmul.") for launch in launches]
    assert launched == {1: ["gemv"], 2: ["gemm"], 17: ["gemm", "add_splits"], 512: ["gemm"]}
    assert [regime_for(m) for m in (1, 16, 17, 64, 65, 9000)] == [1, 16, 64, 64, 128, 128]


def test_bias_residual_and_strided_tensors():
    w, x = gpu.weight("int4-asym", 37, 64, 32, torch.float32), torch.randn(64, 5).T
    w = QuantizedWeight(*(part.T.contiguous().T for part in (w.codes, w.scales, w.zeros)), w.scheme)
    for bias, residual in itertools.product([None, torch.randn(74)[::2]], [None, torch.randn(37, 5).T]):
        assert_product(multiply(kernel, x, w, bias, residual), x, w, bias, residual)


@pytest.mark.parametrize(
    "form, activations", [("int4", None), ("int4", "int8-asym"), ("int8", "int8"), ("fp8", "fp8-static")]
)
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_nan_spreads_through_its_own_token_only(form, activations):
    x = torch.randn(3, 96)
    x[1, 0] = torch.nan
    y = multiply(kernel, x, gpu.weight(form, 7, 96, None, torch.float32, activations))
    assert y[1].isnan().all() and y[::2].isfinite().all()


def test_wrong_shapes_are_refused():
    w, x = gpu.weight("int4", 7, 96, 32, torch.float32), torch.ones(2, 96)
    for given, bias, residual in [(x[:, :64], None, None), (x, x[0], None), (x, None, x[:1, :7])]:
        with pytest.raises(ValueError, match="shape"):
            multiply(kernel, given, w, bias, residual)


@pytest.mark.parametrize("form, groupsize, rows, columns", WEIGHTS)
def test_rows_are_exact(form, groupsize, rows, columns):
    w, ids = gpu.weight(form, rows, columns, groupsize, HALVES[1]), torch.tensor([[6, 2]], device=DEVICE)
    assert torch.equal(
        kernel.read_rows(ids, kernel.pack(w.to(DEVICE)), torch.float32).cpu(), dense(w)[[6, 2]]
    )


def test_tuning_is_asked_for_once_and_then_remembered(tmp_path, monkeypatch):
    monkeypatch.setenv("QTOOL_CACHE", str(tmp_path))
    monkeypatch.setattr(tuning, "milliseconds", lambda work, device: timed.append(work.args[0]) or timed[-1])
    timed = []

    def choose(tiles=(3, 0, 1, 2)):
        """0 is the fastest, but wrong."""
        tuning._known_choices.cache_clear()  # as in a new process
        return tuning.choose("problem", tiles, run=lambda tile: torch.tensor(float(tile > 0)), device=CPU)

    (tmp_path / "tuning.json").write_text("{ cut sho")
    assert choose() == 3 and not timed
    monkeypatch.setenv("QTOOL_TUNE", "1")
    assert choose() == choose() == 1 and timed == [3, 1, 2]
    monkeypatch.delenv("QTOOL_TUNE")
    assert choose() == 1 and choose((3, 2)) == 3
    assert list(json.loads((tmp_path / "tuning.json").read_text()).values()) == ["1"]


def test_supports_gives_its_reasons(monkeypatch):
    cuda, scheme = torch.device("cuda"), Scheme(bits=4, groupsize=32)
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (8, 6))
    assert kernel.supports(scheme, 96, cuda) is None
    assert "needs a GPU" in kernel.supports(scheme, 96, CPU)
    monkeypatch.setenv("CC", "/nothing")
    assert "C compiler" in kernel.supports(scheme, 96, cuda)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (7, 5))
    assert "has 7.5" in kernel.supports(scheme, 96, cuda)
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    assert "not installed" in kernel.supports(scheme, 96, cuda)
