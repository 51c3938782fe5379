"""The CUDA kernel, whole, on the host: through the real packing and launch, against float64."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from torch.nn import functional as F

from qtool.errors import UnavailableError
from qtool.kernels import Backend, reference
from qtool.kernels.gpu import cuda_kernel, cuda_tiles, optimizations
from qtool.kernels.gpu.cuda_tiles import EXPERT_TILES, SLIM_TILE, TALL_TILE, TILES
from qtool.kernels.gpu.launch import recording
from qtool.kernels.interface import InputNorm, Routes
from qtool.kernels.packed import PackedExperts
from qtool.spec import Scheme
from tests.helpers import cuda_host, fake_driver, gpu
from tests.helpers.cuda_variants import (
    ASYMMETRIC,
    INT4,
    IQ4_NL,
    IQ4_XS,
    MXFP4,
    NVFP4,
    PER_CHANNEL,
    SCHEMES,
    WARPGROUP_TILES,
    OnWarpgroups,
    forced,
)
from tests.helpers.gpu import DEVICE, multiply
from tests.helpers.kernel_cases import CPU
from tests.helpers.matrices import EVERY_GRID, random_weight

pytestmark = [pytest.mark.gpu_offline, pytest.mark.usefixtures("seed")]
on_the_host = pytest.mark.skipif(DEVICE != CPU, reason="plays the driver")
FP16 = torch.float16
BF16 = torch.bfloat16
EPS = 1e-6
H100 = SimpleNamespace(multi_processor_count=132, shared_memory_per_multiprocessor=228 << 10)
HOLDS_TALL_TILES = DEVICE == CPU or cuda_tiles.shared_bytes(DEVICE) == cuda_tiles.LARGE_SHARED_BYTES
# Every tile and every grid is in one quick case. The thorough ones pair each tile with each grid.
QUICK = [
    (TILES[0], NVFP4, FP16),
    (TILES[1], ASYMMETRIC, FP16),
    (TILES[2], IQ4_XS, BF16),
    (TALL_TILE, INT4, BF16),
    (TILES[3], PER_CHANNEL, BF16),
    (TILES[4], MXFP4, FP16),
    (TILES[5], IQ4_NL, BF16),
    (WARPGROUP_TILES[0], NVFP4, BF16),
    (WARPGROUP_TILES[1], ASYMMETRIC, FP16),
]
CASES = QUICK + [
    pytest.param(tile, scheme, (FP16, BF16)[(first + second) % 2], marks=pytest.mark.thorough)
    for first, tile in enumerate((*TILES, TALL_TILE, SLIM_TILE, *WARPGROUP_TILES))
    for second, scheme in enumerate(SCHEMES)
]


@pytest.fixture(autouse=True)
def skip_tiles_of_other_gpus(request):
    tile = request.node.callspec.params.get("tile") if hasattr(request.node, "callspec") else None
    if DEVICE == CPU or tile is None:
        return
    if isinstance(tile, OnWarpgroups) and not cuda_tiles.has_warpgroups(DEVICE):
        pytest.skip("needs Hopper")
    if tile == TALL_TILE and not HOLDS_TALL_TILES:
        pytest.skip("needs more shared memory")


@pytest.fixture
def fake(monkeypatch):
    return fake_driver.install(monkeypatch) if DEVICE == CPU else fake_driver._one()


def name_of(value):
    if isinstance(value, cuda_tiles.Tile):
        return f"{value.tokens}x{value.rows}x{value.step_columns}" + "-wgmma" * isinstance(
            value, OnWarpgroups
        )
    return str(value).removeprefix("torch.")


def width_near(columns, scheme):
    multiple = max(scheme.groupsize or 32, scheme.grid_info.width_multiple)
    return -(-columns // multiple) * multiple


def on_device(*tensors):
    return [None if each is None else each.to(DEVICE) for each in tensors]


def exact(x, w, *added, norm=None):
    """Return the product in float64, and the error allowed in each element, for the size of its own terms."""
    info = torch.finfo(x.dtype)
    x = x.double()
    if norm:
        x = F.rms_norm(x, x.shape[1:], norm.weight.double(), norm.eps)
    matrix = w.dequantize().double()
    terms = [term.double() for term in added if term is not None]
    size = x.abs() @ matrix.abs().T + sum(term.abs() for term in terms)
    # A weight, its scale and the result are each rounded once, and a norm rounds once more. In fp16,
    # a scale of IQ4_XS may be subnormal.
    underflow = 64 * info.tiny * info.eps * (1 + x.abs().sum(1, keepdim=True))
    return x @ matrix.T + sum(terms), 2 * info.eps * size + underflow


def assert_product(y, x, w, *added, norm=None, gate=None):
    right, allowed = exact(x, w, *added, norm=norm)
    if gate:
        activation = F.silu if gate == "swiglu" else lambda values: F.gelu(values, approximate="tanh")
        gates = activation(right[:, ::2])
        ups = right[:, 1::2]
        allowed = 1.2 * allowed[:, ::2] * (ups.abs() + allowed[:, 1::2]) + allowed[:, 1::2] * gates.abs()
        right = gates * ups
    assert y.shape == right.shape
    error = y.cpu().double() - right
    assert (error.abs() <= allowed).all()
    # Those bounds are of the worst case, under which one missing slab of a long row could hide.
    assert error.norm() <= 2 * torch.finfo(x.dtype).eps * right.norm()


@pytest.mark.slow
@pytest.mark.parametrize("tile, scheme, dtype", CASES, ids=name_of)
def test_products_on_tile_edges_and_across_stripes(fake, tile, scheme, dtype):
    several_tiles = tile.tokens + 3 if tile.tokens > 16 else tile.tokens
    for tokens, rows, columns, division in [
        (tile.tokens - 1, 8, 48, (1, False)),
        (
            several_tiles,
            tile.rows + 12,
            tile.step_columns + 16,
            (1, False),
        ),  # The pipeline runs into each tile.
        (max(tile.tokens - 7, 1), tile.rows + 4, 5 * tile.step_columns - 48, (4, True)),
        (min(tile.tokens, 9), 4, 10 * tile.step_columns, (1, False)),  # Every stage is used again.
    ]:
        w = random_weight(scheme, rows, width_near(columns, scheme), dtype)
        shapes = ((tokens, w.shape[1]), rows, (tokens, rows))
        x, bias, residual = on_device(*(torch.randn(shape).to(dtype) for shape in shapes))
        packed = cuda_kernel.pack(w.to(DEVICE))
        with forced(tile, cuda_tiles.Division(*division)):
            fake.backward = False
            y = cuda_kernel.matmul(x, packed, bias, residual)
            assert_product(y, x.cpu(), w, bias.cpu(), residual.cpu())
            # The blocks and warps now run in the other order, on the counters as they were left.
            fake.backward = True
            assert torch.equal(cuda_kernel.matmul(x, packed, bias, residual), y)
        assert not packed.arrivals.any()


@pytest.mark.slow
@pytest.mark.parametrize("tile, scheme, dtype", CASES, ids=name_of)
def test_every_weight_is_converted_exactly(fake, tile, scheme, dtype):
    w = random_weight(scheme, 36, width_near(80, scheme), dtype)
    if scheme == NVFP4:  # These are all the scales of either sign, the subnormal ones too, but not NaN.
        scale_bytes = (torch.arange(w.scales.numel()) * 37 % 254).view(w.scales.shape)
        scale_bytes += scale_bytes > 126
        w = replace(w, scales=scale_bytes.to(torch.uint8).view(w.scales.dtype))
        w.super_scales[::2] *= 1.3
    expected = w.dequantize().to(dtype)
    packed = cuda_kernel.pack(w.to(DEVICE))
    rows = cuda_kernel.read_rows(torch.arange(-1, 37, device=DEVICE), packed, dtype).cpu()
    assert torch.equal(rows, expected[[0, *range(36), 35]])

    if scheme == IQ4_XS:  # A product rounds the scale first.
        scales = w.params().scales.to(dtype).float()
        expected = (w.grid.levels(w.codes).unflatten(1, (-1, 32)) * scales).flatten(1).to(dtype)
    units = torch.eye(w.shape[1], dtype=dtype, device=DEVICE)
    with forced(tile, cuda_tiles.Division(1)):
        assert torch.equal(cuda_kernel.matmul(units, packed, None, None).cpu(), expected.T)


@pytest.mark.parametrize("scheme", SCHEMES, ids=str)
def test_a_weight_keeps_its_own_size(scheme):
    packed = cuda_kernel.pack(random_weight(scheme, 64, 1536))
    tensors = (packed.data, packed.scales, packed.zeros, packed.super_scales)
    bits = sum(tensor.nbytes for tensor in tensors if tensor is not None) * 8 / (64 * 1536)
    own = {IQ4_XS: 4.25, NVFP4: 4.5 + 32 / 1536, MXFP4: 4.25, IQ4_NL: 4.5, INT4: 4.125, ASYMMETRIC: 4.625}
    own |= {PER_CHANNEL: 4 + 20 / 1536, SCHEMES[-1]: 4 + 16 / 96}
    assert bits == pytest.approx(own[scheme])


@pytest.mark.slow
def test_odd_rows_and_strided_or_unaligned_input(fake):
    w = random_weight(ASYMMETRIC, 7, 160, FP16)
    bias = torch.randn(8).half()[1:]
    for x in (torch.randn(160, 2).half().T, torch.randn(321).half()[1:].view(2, -1)):
        residual = torch.randn(2, 7).half()
        assert_product(multiply(cuda_kernel, x, w, bias, residual), x, w, bias, residual)


def fused(x, w, bias=None, *, norm=None, **options):
    x, bias = on_device(x, bias)
    norm = norm and InputNorm(norm.weight.to(DEVICE), norm.eps)
    return cuda_kernel.matmul(x, cuda_kernel.pack(w.to(DEVICE)), bias, None, norm=norm, **options).cpu()


@pytest.mark.slow
@pytest.mark.parametrize("dtype, gate, rows", [(FP16, "swiglu", 68), (BF16, "geglu", 70)], ids=name_of)
def test_a_token_has_the_same_bits_in_any_short_step(fake, dtype, gate, rows):
    w = random_weight(INT4, rows, 1664, dtype)
    x = (torch.randn(16, 1664) * torch.randn(16, 1).exp()).to(dtype)
    bias = torch.randn(rows).to(dtype)
    norm = InputNorm((torch.randn(1664) / 8).to(dtype), EPS)
    together = fused(x, w, bias, norm=norm, gate=gate)
    assert_product(together, x, w, bias, norm=norm, gate=gate)
    for tokens in (slice(15, 16), slice(3, 5), slice(6, 13)):
        assert torch.equal(fused(x[tokens], w, bias, norm=norm, gate=gate), together[tokens])
    with forced(TALL_TILE if HOLDS_TALL_TILES else TILES[2], cuda_tiles.Division(1)):
        assert torch.equal(fused(x[2:], w, bias, norm=norm, gate=gate), together[2:])
    with forced(SLIM_TILE):
        assert torch.equal(fused(x[:1], w, bias, norm=norm, gate=gate), together[:1])
    with optimizations.disabled("whole-depth"):
        assert_product(fused(x, w, bias, norm=norm, gate=gate), x, w, bias, norm=norm, gate=gate)


@pytest.mark.slow
def test_a_norm_in_fp16_neither_overflows_nor_underflows(fake):
    w = random_weight(ASYMMETRIC, 8, 4160, FP16)
    x = torch.randn(5, 4160)
    x[0, 7] = 60000  # Times its gain, this is far beyond fp16.
    x[1] = x[1].sign() * 65000
    x[2] *= 1e-4  # Times their gains, these would have few bits left.
    x[3] = 0
    x[4, 9] = torch.nan
    x = x.half()
    for gain in (30, 0.003):
        norm = InputNorm((gain * (1 + torch.rand(4160))).half(), 1e-12)
        y = fused(x, w, norm=norm, out_dtype=torch.float32)
        assert y.dtype == torch.float32 and y[4].isnan().all() and not y[3].any()
        for token in range(3):
            assert_product(y[token, None], x[token, None], w, norm=norm)


@pytest.mark.slow
def test_a_gate_at_many_tokens(fake):
    w = random_weight(NVFP4, 136, 208, BF16)
    x = torch.randn(131, 208).to(BF16)
    assert_product(fused(x, w, gate="swiglu"), x, w, gate="swiglu")
    with pytest.raises(ValueError, match="cannot be fused for 131 tokens"):
        fused(x, w, norm=InputNorm(x[0], EPS))


@pytest.mark.slow
@pytest.mark.parametrize(
    "tile, scheme, dtype, gate",
    [
        (EXPERT_TILES[0], MXFP4, BF16, "swiglu"),
        (EXPERT_TILES[1], NVFP4, BF16, None),
        (EXPERT_TILES[4], ASYMMETRIC, FP16, None),
        pytest.param(WARPGROUP_TILES[1], INT4, BF16, "swiglu", marks=pytest.mark.thorough),
        pytest.param(TILES[0], PER_CHANNEL, FP16, None, marks=pytest.mark.thorough),
        pytest.param(EXPERT_TILES[2], IQ4_XS, FP16, "geglu", marks=pytest.mark.thorough),
        pytest.param(EXPERT_TILES[3], SCHEMES[-1], BF16, None, marks=pytest.mark.thorough),
    ],
    ids=name_of,
)
def test_experts(fake, tile, scheme, dtype, gate):
    rows = tile.rows + 4
    weights = [random_weight(scheme, rows, width_near(80, scheme), dtype, seed=seed) for seed in range(4)]
    if scheme == NVFP4:
        weights[2].super_scales.mul_(3)
    packed = PackedExperts((cuda_kernel.pack(w.to(DEVICE)) for w in weights), 4)
    bias = torch.randn(4, rows).to(dtype)
    # Of many tokens, expert 1 gets none, expert 2 more than a tile, and expert 3 one.
    ids = torch.tensor([[3, 2]] + [[2, 0]] * (tile.tokens if tile.tokens > 2 else 0), dtype=torch.int32)
    routes = Routes(*on_device(ids, torch.ones(ids.shape)))
    for inputs in (len(ids), ids.numel()):
        x = torch.randn(inputs, packed.columns).to(dtype)
        with forced(tile):
            y = cuda_kernel.matmul_experts(x.to(DEVICE), packed, bias.to(DEVICE), routes, gate=gate).cpu()
        by_choice = x.repeat_interleave(ids.numel() // inputs, 0)
        for expert in ids.unique():
            chosen = ids.flatten() == expert
            assert_product(y[chosen], by_choice[chosen], weights[expert], bias[expert], gate=gate)
        fake.backward = True


@pytest.mark.slow
@pytest.mark.parametrize("grid", ["nvfp4", pytest.param("mxfp4", marks=pytest.mark.thorough)])
def test_activations_are_rounded_as_the_scheme_says(fake, grid):
    w = random_weight(Scheme.on(grid, grid), 36, 96, FP16)
    other = replace(w, input_scale=None if w.input_scale is None else w.input_scale / 3)
    x = torch.randn(1, 96).half()
    right = torch.cat([reference.matmul(x.float(), reference.pack(each), None, None) for each in (w, other)])
    assert gpu.distance(right, x.float() @ w.dequantize().T) > 0.03
    assert gpu.distance(multiply(cuda_kernel, x, w), right[:1]) < 2e-3

    packed = PackedExperts((cuda_kernel.pack(each.to(DEVICE)) for each in (other, w)), 2)
    routes = Routes(*on_device(torch.tensor([[1, 0]], dtype=torch.int32), torch.ones(1, 2)))
    assert gpu.distance(cuda_kernel.matmul_experts(x.to(DEVICE), packed, None, routes), right) < 2e-3
    assert not cuda_kernel.fuses_norm(packed.expert(0), 1)


@on_the_host
@pytest.mark.slow
@pytest.mark.parametrize("kind", ["product", "experts", "rows"])
def test_a_dependent_launch_reads_only_weights_before_its_wait(fake, monkeypatch, kind):
    w = random_weight(INT4, 40, 2176, FP16)
    packed = cuda_kernel.pack(w)
    experts = PackedExperts([cuda_kernel.pack(random_weight(INT4, 40, 2176, seed=1)), packed], 2)
    x, residual, gains = (torch.randn(shape).half() for shape in ((1, 2176), (1, 40), 2176))
    ids = torch.ones(1, 1, dtype=torch.int32)
    rows = torch.tensor([5])
    run = {
        "product": lambda: cuda_kernel.matmul(x, packed, None, residual, norm=InputNorm(gains, EPS)),
        "experts": lambda: cuda_kernel.matmul_experts(x, experts, None, Routes(ids, ids.float())),
        "rows": lambda: cuda_kernel.read_rows(rows, packed, FP16),
    }[kind]
    monkeypatch.setattr(cuda_kernel, "starts_early", lambda device: False)
    expected = run()
    monkeypatch.setattr(cuda_kernel, "starts_early", lambda device: True)
    with recording() as launches:
        y = run()
    (launch,) = launches
    written = {tensor: tensor.clone() for tensor in (x, residual, gains, ids, rows)}
    for tensor in (*written, y):
        tensor.zero_()

    def end_the_earlier_launch():
        for tensor, value in written.items():
            tensor.copy_(value)

    values = map(cuda_host.value_of, launch.arguments)
    cuda_host.run(launch, launch.grid_3d, values, on_wait=end_the_earlier_launch)
    assert launch.dependent and torch.equal(y, expected)


def test_other_grids_go_to_triton_without_a_notice(fake, monkeypatch):
    gpu.skip_self_tests(monkeypatch)
    backend = Backend(DEVICE, FP16, kind="cuda")
    chosen = {str(scheme): backend.pack(random_weight(scheme, 2, 256))[0].NAME for scheme in EVERY_GRID}
    ours = {"int4-g32", "int4-g32-asym", "iq4_nl", "iq4_xs", "nvfp4", "mxfp4"}
    assert {name for name in chosen if chosen[name] != "triton"} == ours
    assert not backend.fallbacks


@on_the_host
def test_a_refusal_of_the_driver_gives_its_cause(fake):
    fake.variable("load_status").value = 209
    w = gpu.weight("int4", 7, 32, 32, FP16)
    with pytest.raises(UnavailableError, match=r"refused cuModuleLoadData \(as the test wished\)"):
        multiply(cuda_kernel, torch.ones(1, 32).half(), w)


def test_supports_gives_its_reasons(monkeypatch):
    device, scheme = torch.device("cuda"), Scheme(bits=4, groupsize=32)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (8, 6))
    assert cuda_kernel.supports(scheme, 96, device, [FP16]) is None
    assert "only int4" in cuda_kernel.supports(Scheme(bits=8, groupsize=32), 96, device)
    assert "not 48" in cuda_kernel.supports(Scheme(bits=4, groupsize=None), 48, device)
    assert "both fp16" in cuda_kernel.supports(scheme, 96, device, [FP16, BF16])
    assert cuda_kernel.supports(NVFP4, 48, device, [torch.float8_e4m3fn, BF16]) is None
    assert "both fp16" in cuda_kernel.supports(MXFP4, 96, device, [torch.uint8, torch.float32])
    assert "NVIDIA" in cuda_kernel.supports(scheme, 96, CPU)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (7, 5))
    assert "has 7.5" in cuda_kernel.supports(scheme, 96, device)


@pytest.mark.parametrize(
    "tokens, rows, columns, tile, division",
    [
        (1, 4096, 14336, TILES[0], (128, False)),
        (8, 28672, 4096, TILES[1], (132, False)),
        (16, 4096, 4096, TILES[2], (128, False)),
        (16, 28672, 4096, TALL_TILE, (132, False)),
        (17, 4096, 4096, TILES[3], (132, True)),
        (256, 4096, 4096, TILES[4], (128, False)),
        (512, 4096, 4096, TILES[5], (132, True)),
        (2048, 4096, 4096, TILES[5], (256, False)),
    ],
)
def test_an_h100_is_filled(monkeypatch, tokens, rows, columns, tile, division):
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: H100)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    shape = {"tokens": tokens, "rows": rows, "columns": columns, "device": torch.device("cuda:0")}
    assert cuda_tiles.tile_for(tokens, rows, shape["device"]) == tile
    assert cuda_tiles.divide(tile, **shape) == division
    with optimizations.disabled("whole-depth"):
        assert cuda_tiles.divide(tile, **shape).shares_tiles == (tokens <= 16 or division[1])


@pytest.mark.parametrize(
    "capability, kib, overlaps",
    [((8, 0), 164, False), ((8, 9), 100, False), ((9, 0), 228, True), ((12, 0), 100, True)],
)
def test_two_launches_of_one_token_fit_a_multiprocessor_where_they_can_overlap(
    monkeypatch, capability, kib, overlaps
):
    facts = SimpleNamespace(multi_processor_count=100, shared_memory_per_multiprocessor=kib << 10)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: facts)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    device = torch.device("cuda:0")
    for tokens in (1, 16, 4096):
        macros = cuda_tiles.macros_of(cuda_tiles.tile_for(tokens, 4096, device), device)
        blocks = (kib << 10) // (macros["SHARED_BYTES"] + 1024)
        assert blocks >= (2 if overlaps and tokens == 1 else 1)
        assert macros["WARPGROUPS"] == (capability == (9, 0) and tokens > 16)
