"""Triton products that take in a norm, a gate, and the merge of their splits."""

from contextlib import nullcontext

import pytest
import torch
from torch.nn import functional as F

from qtool.kernels import selftest_features, selftest_fusions
from qtool.kernels.gpu import optimizations, tile_sizes
from qtool.kernels.gpu import triton_kernel as kernel
from qtool.kernels.gpu.launch import recording, undivided
from qtool.kernels.interface import InputNorm, interleaved_rows
from qtool.numerics.activations import round_activations
from qtool.numerics.weight import dense
from qtool.spec import Scheme
from tests.helpers import gpu
from tests.helpers.gpu import DEVICE, distance

pytestmark = [
    pytest.mark.gpu_offline,
    pytest.mark.usefixtures("seed"),
    pytest.mark.filterwarnings("ignore:overflow:RuntimeWarning"),  # A large gate overflows its sigmoid's exp.
]
LIMITS = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1.5e-2}
DIVISIONS = {
    "merged by the last": nullcontext,
    "merged apart": lambda: optimizations.disabled("fused-merge"),
    "whole": undivided,
}
EPS = 0.25


def fused(x, w, *, gains=None, eps=EPS, gate=None, bias=None, **options):
    """Return the kernel's result, and the right one in float64."""
    order = interleaved_rows(w.shape[0]) if gate else torch.arange(w.shape[0])
    packed = kernel.pack(w[order].to(DEVICE))
    found = kernel.matmul(
        x.to(DEVICE),
        packed,
        None if bias is None else bias[order].to(DEVICE),
        None,
        norm=None if gains is None else InputNorm(gains.to(DEVICE), eps),
        gate=gate,
        **options,
    )
    assert packed.arrivals is None or not packed.arrivals.any()

    if packed.scheme:
        x = round_activations(x, packed.scheme.activations, packed.input_scale)
    inputs = x.double() if gains is None else F.rms_norm(x.double(), gains.shape, gains.double(), eps)
    right = F.linear(inputs, dense(w).double(), None if bias is None else bias.double())
    if gate:
        gates, ups = right.chunk(2, 1)
        right = ups * (F.silu(gates) if gate == "swiglu" else F.gelu(gates, approximate="tanh"))
    return found, right


def tokens_of_many_sizes(tokens, columns, dtype):
    return (torch.randn(tokens, columns) * torch.linspace(0.5, 4, tokens)[:, None]).to(dtype)


@pytest.mark.parametrize("division", DIVISIONS)
@pytest.mark.parametrize(
    "form, groupsize, dtype, gate",
    [
        ("int4-asym", 32, torch.float16, "swiglu"),
        ("int8", None, torch.bfloat16, None),
        ("float", None, torch.float32, "geglu"),
    ],
)
def test_a_short_step_takes_a_norm_and_a_gate(division, form, groupsize, dtype, gate):
    """The 70 rows are two tiles, and the 544 columns end within a slab."""
    w = gpu.weight(form, 70, 544, groupsize, dtype)
    gains, bias = torch.randn(544).to(dtype), torch.randn(70).to(dtype)
    with DIVISIONS[division]():
        found, right = fused(tokens_of_many_sizes(5, 544, dtype), w, gains=gains, gate=gate, bias=bias)
    assert found.dtype == dtype and distance(found, right) < LIMITS[dtype]


@pytest.mark.parametrize("form, groupsize", [("int4-asym", 32), ("int3", 16), ("int4", 12), ("float", None)])
@pytest.mark.parametrize("gate", [None, "geglu"])
def test_one_token_takes_a_norm_and_a_gate(form, groupsize, gate):
    w = gpu.weight(form, 10, 288, groupsize, torch.float32)
    found, right = fused(torch.randn(1, 288), w, gains=torch.randn(288), gate=gate, bias=torch.randn(10))
    assert distance(found, right) < 1e-5


@pytest.mark.parametrize("tokens", [17, 65])
@pytest.mark.parametrize("form, activations", [("int4", None), ("int8", "int8")])
def test_a_prompt_takes_a_gate(tokens, form, activations):
    w = gpu.weight(form, 10, 512, None, torch.float16, activations)
    found, right = fused(torch.randn(tokens, 512).half(), w, gate="swiglu", bias=torch.randn(10).half())
    assert found.shape == (tokens, 5) and distance(found, right) < 1e-2


@pytest.mark.parametrize("tokens", [1, 2])
@pytest.mark.parametrize("x_size, gain_size", [(1e4, 300.0), (1e-3, 1e-4)])
def test_a_fused_norm_keeps_to_the_range_of_fp16(tokens, x_size, gain_size):
    """The large input times its gain would overflow, and a weight times the small gain would underflow."""
    w = gpu.weight("float", 8, 128, None, torch.float16) / 64
    x, gains = (x_size * torch.randn(tokens, 128)).half(), (gain_size * torch.randn(128)).half()
    found, right = fused(x, w, gains=gains, eps=1e-9, out_dtype=torch.float32)
    assert found.dtype == torch.float32 and distance(found, right) < 1e-3


def test_merging_within_the_launch_gives_the_bits_of_merging_apart():
    w, x = gpu.weight("int4", 8, 1024, 32, torch.float32), torch.randn(3, 1024)
    together, _ = fused(x, w)
    with optimizations.disabled("fused-merge"):
        assert torch.equal(fused(x, w)[0], together)


def test_only_a_product_with_too_few_tiles_splits_its_depth():
    def splits(rows):
        packed = kernel.pack(gpu.weight("int4", rows, 1024, 32, torch.float16))
        with recording() as launches:
            kernel.matmul(torch.empty(2, 1024, dtype=torch.float16, device="meta"), packed, None, None)
        return launches[0].grid[1]

    assert (splits(128), splits(256)) == (4, 1)  # The interpreter stands for two multiprocessors.
    with optimizations.disabled("whole-depth"):
        assert splits(256) == 2


@pytest.mark.parametrize(
    "form, tile", [("float", (128, 128)), ("int8", (128, 64)), ("int4", (64, 64)), ("int2", (16, 64))]
)
def test_a_prompts_tile_fits_in_tensor_memory(monkeypatch, form, tile):
    monkeypatch.setattr(tile_sizes, "has_tensor_memory", lambda device: True)
    packed = kernel.pack(gpu.weight(form, 8, 256, None, torch.float16))
    assert tile_sizes.tiles_for(512, packed, torch.float16)[0][:2] == tile


def test_what_a_product_cannot_fuse_is_refused():
    packed, x = kernel.pack(gpu.weight("int4", 8, 96, 32, torch.float32)), torch.ones(17, 96)
    with pytest.raises(ValueError, match="takes no norm"):
        kernel.matmul(x, packed, None, None, norm=InputNorm(x[0], EPS))
    with pytest.raises(ValueError, match="norm's weight"):
        kernel.matmul(x[:1], packed, None, None, norm=InputNorm(x[0, :64], EPS))
    with pytest.raises(ValueError, match="no residual"):
        kernel.matmul(x, packed, None, x[:, :8], gate="swiglu")


@pytest.mark.thorough
def test_the_real_kernel_passes_the_self_tests_of_its_fusions_in_bf16():
    scheme = Scheme(bits=4, groupsize=128)
    setting = {"gate": "swiglu", "stored": torch.bfloat16, "dtype": torch.bfloat16, "device": DEVICE}
    assert selftest_fusions.check_fusion(kernel, scheme, norm=True, **setting) is None
    assert selftest_features.check_experts(kernel, scheme, **setting) is None
