"""Every grid on the Triton kernels, against `QuantizedWeight.dequantize`, on random stored numbers."""

from dataclasses import replace

import pytest
import torch
from torch.nn import functional as F

from qtool.kernels.gpu import triton_kernel as kernel
from qtool.kernels.gpu.activation_ops import quantize_activations
from qtool.kernels.gpu.launch import recording
from qtool.kernels.interface import Routes
from qtool.kernels.packed import PackedExperts
from qtool.numerics.activations import round_activations
from qtool.numerics.grids import GRIDS
from qtool.spec import Scheme
from tests.helpers import gpu
from tests.helpers.gpu import DEVICE, HALVES, distance, multiply
from tests.helpers.matrices import FIXED_SCHEMES, random_weight

pytestmark = [pytest.mark.gpu_offline, pytest.mark.usefixtures("seed")]

SCHEMES = [
    *FIXED_SCHEMES,
    Scheme(bits=4, groupsize=96, type="iq4_nl"),
    Scheme(bits=5, groupsize=32),
    Scheme(bits=6, groupsize=None, symmetric=False),
    Scheme(bits=3, groupsize=64, type="affine"),
    Scheme(bits=5, groupsize=8, type="affine"),
    Scheme(bits=8, groupsize=32, type="affine"),
]
# Between them, these have every kind of tensor, and both tables.
QUICK = ("q2_k", "q5_k", "iq4_xs", "nvfp4")
BLOCK_FP8 = Scheme.on("fp8_block", "fp8-group")


def cases(schemes, quick):
    return [
        pytest.param(scheme, id=str(scheme), marks=[] if str(scheme) in quick else [pytest.mark.thorough])
        for scheme in schemes
    ]


def width_for(scheme):
    """It spans two super-blocks, or else several groups and slabs, the last of which it does not fill."""
    multiple = max(scheme.grid_info.width_multiple, scheme.groupsize or 1)
    return 512 if multiple == 256 else -(-270 // multiple) * multiple


def assert_near(found, x, matrix):
    """A weight is rounded to x's dtype, and so is the result."""
    precision = max(3e-6, torch.finfo(x.dtype).eps)
    expected = F.linear(x.double(), matrix.double())
    size = F.linear(x.double().abs(), matrix.double().abs())
    assert found.dtype == x.dtype
    assert ((found - expected).abs() <= precision * size).all()


def test_the_kernel_takes_every_grid():
    assert set(kernel.GRIDS) == set(GRIDS)


@pytest.mark.parametrize("scheme", [*SCHEMES, Scheme(bits=4, groupsize=32, symmetric=False)], ids=str)
def test_every_scheme_gives_a_row_exactly_by_nvidias_instructions(monkeypatch, scheme):
    gpu.run_as_nvidia(monkeypatch)
    w = random_weight(scheme, 132, width_for(scheme), hostile=False)
    ids = torch.tensor([[131]])  # Of the rows that share their high bits, this is the last.
    found = kernel.read_rows(ids.to(DEVICE), kernel.pack(w.to(DEVICE)), torch.float32)
    assert torch.equal(found.cpu(), w.dequantize()[ids[0]])


@pytest.mark.parametrize("scheme", cases(SCHEMES, QUICK))
def test_every_scheme_multiplies_one_token_and_several(scheme):
    w = random_weight(scheme, 7, width_for(scheme))
    for tokens, dtype in ((1, torch.float32), (3, HALVES[0])):
        x = torch.randn(tokens, w.shape[1]).to(dtype)
        assert_near(multiply(kernel, x, w), x, w.dequantize())


@pytest.mark.thorough
@pytest.mark.parametrize("scheme", SCHEMES, ids=str)
def test_every_scheme_over_several_tiles_by_nvidias_instructions(monkeypatch, scheme):
    gpu.run_as_nvidia(monkeypatch)
    columns = width_for(scheme)
    w = random_weight(scheme, 133, columns, HALVES[1])
    x = torch.randn(65, columns).to(HALVES[1])
    assert_near(multiply(kernel, x, w), x, w.dequantize())
    wide = random_weight(scheme, 7, 16 * columns)  # The GEMV's loop runs more than once.
    x = torch.randn(1, wide.shape[1])
    assert_near(multiply(kernel, x, wide), x, wide.dequantize())


@pytest.mark.parametrize(
    "grid, stored", [("mxfp4", [0, 1, 127, 250]), ("nvfp4", [0, 1, 7, 8, 126, 0x81, 0xFE, 56])]
)
def test_the_least_and_the_greatest_scales(grid, stored):
    w = random_weight(Scheme.on(grid), 1, 128)
    w = replace(w, scales=torch.tensor([stored], dtype=torch.uint8).view(w.scales.dtype))
    found = kernel.read_rows(torch.tensor([0], device=DEVICE), kernel.pack(w.to(DEVICE)), torch.float32)
    assert torch.equal(found.cpu(), w.dequantize())


@pytest.mark.parametrize(
    "scheme, bits",
    [
        *((Scheme(bits=bits, groupsize=32), bits + 0.5) for bits in (2, 3, 5, 6)),
        (Scheme.on("q2_k"), 2.625),
        (Scheme.on("q3_k"), 3.5625),
        (Scheme.on("q4_k"), 4.625),
        (Scheme.on("q5_k"), 5.625),
        (Scheme.on("q6_k"), 6.5625),
        (Scheme.on("iq4_xs"), 4.3125),
        (Scheme.on("mxfp4"), 4.25),
        (Scheme.on("nvfp4"), 4.5 + 32 / 512),
    ],
    ids=str,
)
def test_the_bits_that_a_weight_takes_in_memory(scheme, bits):
    packed = kernel.pack(random_weight(scheme, 128, 512))
    tensors = [value for value in vars(packed).values() if isinstance(value, torch.Tensor)]
    tensors = [tensor for tensor in tensors if tensor is not packed.arrivals]  # Their size is fixed.
    assert 8 * sum(tensor.untyped_storage().nbytes() for tensor in tensors) / (128 * 512) == bits


@pytest.mark.slow
@pytest.mark.parametrize(
    "scheme",
    cases(
        [*SCHEMES, Scheme.on("nvfp4", "nvfp4"), Scheme.on("mxfp4", "mxfp4"), BLOCK_FP8],
        ("q5_k",),
    ),
)
def test_each_choice_is_multiplied_by_its_own_experts_tensors(monkeypatch, scheme):
    gpu.use_large_tiles(monkeypatch)
    weights = [random_weight(scheme, 5, width_for(scheme), seed=seed) for seed in range(3)]
    if scheme.static:  # Each expert has its own global scales, and the last clips its inputs.
        weights = [
            replace(w, input_scale=w.input_scale / 3**index, super_scales=w.super_scales * (1 + index))
            for index, w in enumerate(weights)
        ]
    packed = PackedExperts((kernel.pack(w.to(DEVICE)) for w in weights), 3)
    for choices in ([[2, 1]], [[2, 1], [1, 2]]):
        x = torch.randn(len(choices), packed.columns)
        routes = Routes(torch.tensor(choices, dtype=torch.int32, device=DEVICE), None)
        found = kernel.matmul_experts(x.to(DEVICE), packed, None, routes)
        expected = [
            weights[expert].dequantize()
            @ round_activations(token, scheme.activations, weights[expert].input_scale)
            for token, chosen in zip(x, choices, strict=True)
            for expert in chosen
        ]
        assert distance(found, torch.stack(expected)) < (1e-5 if DEVICE.type == "cpu" else 2e-3)


def awkward_tokens(columns):
    """Their groups span many sizes. Some are zero, or hold FP4's ties, or lie where MXFP4's scale doubles."""
    x = torch.randn(4, columns) * (3 * torch.randn(4, columns // 8)).exp().repeat_interleave(8, 1)
    x[1, :256] = 0
    x[1, 256:512] *= 1e-38
    quarters = torch.arange(-16, 16) / 4
    x[2, :64] = torch.cat([quarters, quarters + 2.25])
    x[2, :64:16] = 6
    x[3, :64] = 1
    x[3, 0] = 3.5
    x[3, 32] = torch.tensor(3.5).nextafter(torch.tensor(0.0))
    return x


@pytest.mark.parametrize("activations", ["nvfp4", "mxfp4", "fp8-group"])
@pytest.mark.parametrize("dtype", [torch.float32, HALVES[1]])
def test_groups_of_activations_are_rounded_as_the_reference_rounds_them(activations, dtype):
    x = awkward_tokens(1064).to(dtype)  # That is more than a block, and its last group is short.
    w = random_weight(Scheme(bits=4, groupsize=None, activations=activations), 1, 1064)
    rounded, _ = quantize_activations(x.to(DEVICE), kernel.pack(w.to(DEVICE)))
    assert torch.equal(rounded.cpu(), round_activations(x, activations, w.input_scale))


@pytest.mark.parametrize("has_fp8, columns", [(True, 384), (False, 384), (True, 128)])
def test_block_fp8_multiplies_bytes_by_bytes(monkeypatch, has_fp8, columns):
    if DEVICE.type == "cpu":
        monkeypatch.setattr(kernel, "has_fp8", lambda device: has_fp8)
    w = random_weight(BLOCK_FP8, 133, columns, hostile=False)[120:]  # These rows are of two blocks.
    x = torch.randn(3, columns) * torch.tensor([1, 30, 0.1])[: columns // 128].repeat_interleave(128)
    with recording() as launches:
        multiply(kernel, x, w)
    assert launches[1].kernel == "matmul.byte_gemm"
    expected = F.linear(round_activations(x, "fp8-group"), w.dequantize())
    assert distance(multiply(kernel, x, w), expected) < (1e-5 if DEVICE.type == "cpu" else 2e-3)


@pytest.mark.parametrize(
    "scheme", [Scheme.on("nvfp4", "nvfp4"), Scheme.on("mxfp4", "mxfp4"), BLOCK_FP8], ids=str
)
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_nan_spreads_through_its_own_token_only(scheme):
    x = torch.randn(3, 256)
    x[1, 130] = torch.nan
    y = multiply(kernel, x, random_weight(scheme, 7, 256, hostile=False))
    assert y[1].isnan().all()
    assert y[::2].isfinite().all()
