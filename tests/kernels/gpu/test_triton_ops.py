"""The norm, SwiGLU and attention in Triton, and whole decoders on them."""

import pytest
import torch
from torch.nn import functional as F

from qtool.kernels import reference, selftest
from qtool.kernels.gpu import ops
from qtool.kernels.gpu.launch import new_arrivals
from qtool.kernels.interface import AttentionExtras
from qtool.numerics.grids.fp8 import FP8
from qtool.runtime.runners.base import EagerRunner
from tests.helpers import gpu, tiny
from tests.helpers.attention_layer import Layer
from tests.helpers.gpu import DEVICE, HALVES, distance
from tests.helpers.kernel_cases import EPS, fp8_ties

pytestmark = [pytest.mark.gpu_offline, pytest.mark.usefixtures("seed")]
CONSTRAINTS = {torch.float32: 1e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}


class OnDevice(Layer):
    def __init__(self, *sizes, dtype=torch.float32, bias=None, **options):
        super().__init__(ops, *sizes, dtype=dtype, **options)
        self.dtype, self.cache = dtype, self.cache.to(DEVICE)
        self.bias = None if bias is None else bias.to(DEVICE)
        self.arrivals = new_arrivals(DEVICE)

    def at(self, qkv, positions, **batch):
        norms = [None if each is None else each.to(DEVICE) for each in self.norms]
        scales = None if self.scales is None else self.scales.to(DEVICE)
        given = qkv.to(DEVICE, self.dtype), positions.to(DEVICE), self.rope.to(DEVICE), self.cache
        sizes = self.heads, self.kv_heads, self.window
        found = ops.attention(
            *given, *norms, *sizes, EPS, scales, bias=self.bias, arrivals=self.arrivals, **batch
        )
        assert self.arrivals is None or not self.arrivals.any()
        return found.cpu()


@pytest.mark.parametrize("dtype", CONSTRAINTS, ids=str)
def test_pointwise(dtype):
    x, gains = (torch.randn(shape).to(dtype) for shape in ((3, 2100), 2100))
    normed = F.rms_norm(x.float(), (2100,), gains.float(), EPS)
    assert distance(ops.rms_norm(x.to(DEVICE), gains.to(DEVICE), EPS), normed) < CONSTRAINTS[dtype] / 4
    gated = ops.gated_activation(x.to(DEVICE), "swiglu")
    assert distance(gated, reference.gated_activation(x.float(), "swiglu")) < CONSTRAINTS[dtype] / 4
    assert torch.equal(ops.join([part.contiguous().to(DEVICE) for part in x.split(1030, 1)]).cpu(), x)


@pytest.mark.parametrize(
    "heads, kv_heads, dim, window, norm, dtype",
    [(3, 1, 22, 0, False, torch.float32), (2, 2, 64, 9, True, HALVES[0]), (2, 1, 256, 0, True, HALVES[1])],
)
def test_attention_in_chunks_and_token_by_token(heads, kv_heads, dim, window, norm, dtype):
    layer = OnDevice(heads, kv_heads, dim, window, norm, dtype=dtype, capacity=42)
    qkv = layer.input().to(dtype)
    assert distance(layer.run(qkv, [1, 35, 1, 4, 1]), layer.expected(qkv)) < CONSTRAINTS[dtype]


@pytest.mark.parametrize(
    "dim, window, norm, dtype",
    [(64, 0, False, torch.bfloat16), (22, 9, False, torch.float16), (16, 0, True, torch.bfloat16)],
)
def test_large_key_biases_cost_attention_no_precision(dim, window, norm, dtype):
    """The biases lie on the pairs that turn slowest, as Qwen2's do, and differ between heads."""
    bias = torch.randn(8, dim)
    bias[4:6, dim // 2 - 1 :: dim // 2] += torch.tensor([[400, -250], [-300, 180]])
    layer = OnDevice(4, 2, dim, window, norm, dtype=dtype, bias=bias.flatten(), capacity=24)
    qkv = layer.input().to(dtype)
    assert distance(layer.run(qkv, [19, 1, 4]), layer.expected(qkv + bias.flatten())) < CONSTRAINTS[dtype] / 2


def test_an_fp8_cache_rounds_keys_with_their_bias():
    bias = torch.randn(64)
    layer = OnDevice(2, 1, 16, dtype=torch.float16, bias=bias, scales=[0.02, 0.5], capacity=8)
    plain = Layer(reference, 2, 1, 16, scales=[0.02, 0.5], capacity=8)
    qkv = layer.input().half()
    assert distance(layer.run(qkv, [7, 1]), plain.run(qkv + bias, [7, 1])) < CONSTRAINTS[torch.float16]


@pytest.mark.parametrize("window", [0, 70])
@pytest.mark.slow
def test_one_token_splits_a_long_cache_and_reads_no_further_than_its_position(window):
    """The cache begins as NaN."""
    layer = OnDevice(2, 1, 16, window, capacity=300)
    qkv = layer.input()
    qkv[40] *= 30
    found = layer.run(qkv, [1, 1, 125, 1, 1, 1])
    assert distance(found, layer.expected(qkv)[:130]) < 1e-4
    assert layer.cache[:, :, 130:].isnan().all()


@pytest.mark.parametrize(
    "cached, counts",
    [([3, 0, 9], [7, 1, 8]), ([0, 5], [18, 2]), ([4, 0, 17], [1, 1, 1])],
    ids=["short chunks", "a prompt beside a chunk", "decoding"],
)
def test_attention_of_several_sequences_keeps_each_in_its_slot(cached, counts):
    """Sequence i has `cached[i]` tokens in its slot already, and `counts[i]` in the step."""
    slots = [3, 0, 2][: len(counts)]
    layer = OnDevice(3, 1, 16, 11, capacity=20)
    cache = torch.stack([layer.cache] * 4)  # It begins as NaN.
    inputs = [layer.input() for _ in slots]
    spans = [torch.arange(start, start + count) for start, count in zip(cached, counts, strict=True)]
    for qkv, slot, start in zip(inputs, slots, cached, strict=True):
        layer.cache = cache[slot]
        if start:
            layer.run(qkv, [start])

    layer.cache = cache
    found = layer.at(
        torch.cat([qkv[span] for qkv, span in zip(inputs, spans, strict=True)]),
        torch.cat(spans),
        sequence_starts=torch.tensor([0, *counts], device=DEVICE).cumsum(0),
        slots=torch.tensor(slots, device=DEVICE),
    )
    expected = torch.cat([layer.expected(qkv)[span] for qkv, span in zip(inputs, spans, strict=True)])
    assert distance(found, expected) < 1e-5
    assert cache[1].isnan().all()


def test_attention_finds_the_slots_of_more_sequences_than_a_warp_searches_at_once():
    """A first token attends to itself alone, so its output is its value."""
    layer = OnDevice(1, 1, 16, capacity=1)
    layer.cache = torch.stack([layer.cache] * 35)
    qkv = torch.randn(35, 48)
    found = layer.at(
        qkv,
        torch.zeros(35, dtype=torch.int64),
        sequence_starts=torch.arange(36, device=DEVICE),
        slots=torch.arange(35, device=DEVICE).flip(0),
    )
    assert distance(found, qkv[:, 32:]) < 1e-6
    assert torch.equal(layer.cache[:, 1, 0, 0].cpu().flip(0), qkv[:, 32:])


def test_padding_leaves_no_trace():
    layer = OnDevice(2, 1, 16, 3, capacity=20)
    qkv = layer.input()
    layer.run(qkv, [6])
    found = layer.at(qkv[6:12], torch.tensor([6, 7, -1, -1, 20, 20]))
    assert distance(found[:2], layer.expected(qkv)[6:8]) < 1e-5 and layer.cache[:, :, 8:].isnan().all()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_a_ring_holds_only_the_window(dtype):
    """Its 11 rows just take steps of 7 tokens. The float16 case has biases, which need the true positions."""
    bias = None if dtype == torch.float32 else 3 * torch.randn(48)
    layer = OnDevice(1, 1, 16, 5, dtype=dtype, bias=bias, capacity=26)
    layer.cache = layer.cache[:, :, :11].contiguous()
    qkv = layer.input().to(dtype)
    right = layer.expected(qkv if bias is None else qkv + bias)
    assert distance(layer.run(qkv, [7, 7, 1, 7, 1]), right[:23]) < CONSTRAINTS[dtype]
    padded = layer.at(qkv[20:24], torch.tensor([20, 21, -1, -1]))  # This also goes back.
    assert distance(padded[:2], right[20:22]) < CONSTRAINTS[dtype]


EXTRAS = {
    "gate and sinks": {"gated": True, "sinks": torch.tensor([2.0, -1.0, 0.5, 3.0])},
    "wide norms and growth": {"wide_norms": True, "query_growth": (0.5, 2)},
    "value norm": {"value_norm": True},
}


@pytest.mark.slow
@pytest.mark.parametrize("name", EXTRAS)
def test_attentions_extras_and_a_block_that_borrows_its_cache(name):
    """A cache of 130 positions is split in two as a token decodes, and the sinks must count only once."""
    heads, kv_heads, dim, capacity = 4, 2, 12, 130
    own = AttentionExtras(**EXTRAS[name])
    q_norm, k_norm = (1 + torch.rand(dim * (count if own.wide_norms else 1)) for count in (heads, kv_heads))
    angles = torch.randn(capacity, dim // 2)
    blocks = []
    for extras in (own, own._replace(borrows=True, value_norm=False)):
        width = dim * (heads * (1 + extras.gated) + (0 if extras.borrows else 2 * kv_heads))
        blocks.append((extras, 2 * torch.randn(4, width), torch.randn(width)))

    def results(kernel, device):
        cache = kernel.new_cache(kv_heads, capacity, dim, torch.float32, device)
        for rows in (slice(0, 3), slice(3, 4)):
            for extras, qkv, bias in blocks:
                yield kernel.attention(
                    qkv[rows].to(device),
                    torch.arange(4, device=device)[rows],
                    rope=torch.cat([angles.cos(), angles.sin()], 1).to(device),
                    cache=cache,
                    q_norm=q_norm.to(device),
                    k_norm=None if extras.borrows else k_norm.to(device),
                    heads=heads,
                    kv_heads=kv_heads,
                    window=0,
                    eps=EPS,
                    bias=bias.to(device),
                    extras=extras._replace(sinks=None if extras.sinks is None else extras.sinks.to(device)),
                )

    for found, right in zip(results(ops, DEVICE), results(reference, torch.device("cpu")), strict=True):
        assert distance(found, right) < 1e-5


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_an_fp8_cache_holds_one_byte_a_value():
    layer, plain = (
        kind(*given, 2, 1, 128, scales=[0.02, 0.5], capacity=20)
        for kind, given in ((OnDevice, ()), (Layer, (reference,)))
    )
    qkv, ties = layer.input(), fp8_ties()
    qkv[:, -128:] = ties.repeat(2560 // len(ties) + 1)[:2560].view(20, 128) * 0.5
    assert distance(layer.run(qkv, [19, 1]), plain.run(qkv, [19, 1])) < 1e-5
    assert torch.equal(layer.cache[1].cpu().view(FP8).float() * 0.5, plain.cache[1])
    qkv[19, -1] = torch.nan
    assert layer.run(qkv, [1], 19).isnan().any()


@pytest.mark.thorough
@pytest.mark.parametrize(
    "family, dtype, changes",
    [
        ("qwen2", torch.float32, {"tie_word_embeddings": True}),
        ("qwen3", torch.float16, {"sliding_window": 4, "use_sliding_window": True, "max_window_layers": 1}),
    ],
)
def test_a_decoder_on_the_gpu_kernels_gives_the_logits_of_transformers(
    qtool, tmp_path, monkeypatch, family, dtype, changes
):
    monkeypatch.setattr(selftest, "check_kernel", lambda *arguments: None)  # slow here, and tested elsewhere
    overrides = [{"match": "*.0.self_attn.k_proj", "use": {"linear:int8": {}}}]
    spec = {"linear:int4": {"groupsize": 32}, "overrides": overrides}
    source = tiny.write(tmp_path / "source", family, dtype, **changes)
    folder = qtool(
        "quantize", source, "--quant", spec, "-o", tmp_path / "q", "--device", "cpu", "--json"
    ).json["path"]
    runner, expected = (
        EagerRunner(gpu.decoder(tmp_path / "q", 16)),
        tiny.transformers_logits(folder, tiny.IDS[:8]),
    )
    assert runner.kernels == ["reference", "triton"] and not runner.decoder.backend.fallbacks
    found = torch.stack([runner.advance_to_cpu(tiny.IDS[:7], 0), runner.advance_to_cpu(tiny.IDS[7:8], 7)])
    assert distance(found, expected[6:]) < 3 * CONSTRAINTS[dtype]
