"""Drawing tokens with the GPU's kernels, against the host's sampler and against transformers' filters."""

import pytest
import torch
from transformers.generation import logits_process

from qtool.kernels.gpu import sampling_ops
from qtool.kernels.gpu.sampling_ops import NOT_FINITE, Draw
from qtool.runtime.replay import checks
from qtool.runtime.sampling import Sampler, Sampling
from tests.helpers import gpu

pytestmark = pytest.mark.gpu_offline
WIDTH = 2500
SETTINGS = [
    {},
    {"temperature": 0.8},
    {"temperature": 2.0, "min_p": 0.05},
    {"temperature": 1.0, "top_k": 40},
    {"temperature": 3.0, "top_p": 0.9},
    {"temperature": 5.0, "top_k": 700, "top_p": 0.95, "min_p": 0.1},
    {"temperature": 1e-40, "top_k": 10**30},
    {"temperature": 1e40},
]


@pytest.fixture(autouse=True)
def large_segments(monkeypatch):
    """The interpreter's time follows the number of programs, and the histogram has 64 segments."""
    if gpu.DEVICE.type == "cpu":
        monkeypatch.setattr(sampling_ops, "_SEGMENT_SIZE", 1 << 14)


def draw_tokens(logits, draws):
    logits = logits.to(gpu.DEVICE)
    histogram = sampling_ops.new_histogram(len(logits), logits.dtype, gpu.DEVICE)
    numbers = torch.tensor([number for draw in draws for number in draw.encode()], device=gpu.DEVICE)
    next_ids = torch.empty(len(logits), dtype=torch.int64, device=gpu.DEVICE)
    tokens = sampling_ops.draw_tokens(logits, numbers, histogram=histogram, next_ids=next_ids)
    assert histogram is None or not histogram.any()
    assert next_ids.equal(tokens.clamp(min=0))
    return tokens.tolist()


@pytest.mark.parametrize(
    "dtype, segment_size, width",
    [
        (torch.float32, 1024, WIDTH),
        (torch.float16, 1 << 14, WIDTH),
        (torch.bfloat16, 1 << 14, 40000),
        pytest.param(torch.bfloat16, 1024, 70000, marks=pytest.mark.thorough),
    ],
)
def test_the_same_random_number_gives_the_hosts_token(seed, monkeypatch, dtype, segment_size, width):
    if gpu.DEVICE.type == "cpu":
        monkeypatch.setattr(sampling_ops, "_SEGMENT_SIZE", segment_size)
    candidates = width - 7
    samplers = [Sampler(Sampling(seed=index, **each), candidates) for index, each in enumerate(SETTINGS)]
    if not sampling_ops.can_rank(dtype):
        samplers = [sampler for sampler in samplers if not sampler.planned_draw(width).is_ranked]
    logits = (3 * torch.randn(len(samplers), width)).to(dtype)
    logits[:, ::5] = -torch.inf
    logits[:, candidates:] = 100
    draws = [sampler.planned_draw(width) for sampler in samplers]
    expected = [sampler(row.float()) for sampler, row in zip(samplers, logits, strict=True)]
    assert draw_tokens(logits, draws) == expected


@pytest.mark.parametrize("cuts", [{"top_k": 3}, {"top_p": 0.7}, {"min_p": 0.3}])
def test_even_random_numbers_give_the_distribution_of_transformers(cuts):
    logits = torch.full((1, WIDTH), -20.0)
    logits[0, [7, 2400, 1100, 300, 2]] = torch.tensor([1.0, 0.5, 0.0, -0.75, -1.0])
    ((name, value),) = cuts.items()
    warpers = {
        "top_k": logits_process.TopKLogitsWarper,
        "top_p": logits_process.TopPLogitsWarper,
        "min_p": logits_process.MinPLogitsWarper,
    }
    expected = warpers[name](value)(None, logits / 1.25).softmax(-1)[0]
    count = 12
    draws = [Draw(WIDTH, temperature=1.25, uniform=(index + 0.5) / count, **cuts) for index in range(count)]
    tokens = torch.tensor(draw_tokens(logits.half().expand(count, -1).contiguous(), draws))
    shares = tokens.bincount(minlength=WIDTH) / count
    assert (shares > 0).equal(expected > 0)
    assert (shares - expected).abs().max() < 1 / count


def test_equal_logits_are_ranked_by_id_and_a_cut_may_fall_among_them():
    ids = [5, 17000, 17001, 33000]
    logits = torch.full((34000,), -torch.inf, dtype=torch.float16)
    logits[ids] = torch.tensor([-0.0, 0.0, -0.0, 0.0], dtype=torch.float16)
    last = 1 - 2**-53
    draws = {
        Draw(34000): 5,
        Draw(34000, temperature=1, top_k=3, uniform=0): 5,
        Draw(34000, temperature=1, top_k=3, uniform=last): 17001,
        Draw(34000, temperature=1, top_p=0.5, uniform=last): 17000,
        Draw(34000, temperature=1, top_k=9, uniform=last): 33000,
        Draw(34000, temperature=1, uniform=0): 5,
        Draw(34000, temperature=1, uniform=last): 33000,
    }
    assert draw_tokens(logits.repeat(len(draws), 1), draws) == list(draws.values())


def test_logits_that_are_not_finite_draw_no_token():
    logits = torch.zeros(4, WIDTH, dtype=torch.float16)
    logits[0, 2000] = torch.nan
    logits[1, 3] = torch.inf
    logits[2] = -torch.inf
    logits[3, -1] = torch.nan  # This is no candidate.
    draws = [Draw(WIDTH), Draw(WIDTH, temperature=1, top_k=2), Draw(WIDTH, temperature=1), Draw(WIDTH - 1)]
    assert draw_tokens(logits, draws) == [NOT_FINITE] * 3 + [0]


def test_the_self_test_sees_a_setting_that_is_ignored(monkeypatch):
    assert checks.check_sampling(WIDTH, torch.float16, gpu.DEVICE) is None
    encode = Draw.encode
    monkeypatch.setattr(Draw, "encode", lambda draw: encode(draw._replace(top_p=1.0)))
    assert "other tokens" in checks.check_sampling(WIDTH, torch.float16, gpu.DEVICE)
