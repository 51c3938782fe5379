"""The short convolution and Gated DeltaNet in Triton, against plain torch."""

import pytest
import torch

from qtool.kernels import reference
from qtool.kernels.gpu import ops
from qtool.kernels.interface import DeltaNetWeights
from tests.helpers.gpu import DEVICE, distance

pytestmark = [pytest.mark.gpu_offline, pytest.mark.usefixtures("seed")]
LIMITS = {torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}
PADDING = -1


class Convolution:
    def __init__(self, taps=3, channels=20, bias=True):
        self.taps = torch.randn(taps, channels)
        self.bias = torch.randn(channels) if bias else None
        self.width = 3 * channels

    def new_state(self, ops, slots):
        return ops.new_convolution_state(self.taps, slots)

    def run(self, ops, x, positions, **step):
        bias = None if self.bias is None else self.bias.to(x.device)
        return ops.short_convolution(x, positions, self.taps.to(x.device), bias, **step)


class DeltaNet:
    """Its heads range from a long memory to almost none."""

    def __init__(self, key_heads=1, value_heads=1, key_dim=12, value_dim=10):
        channels = 2 * key_heads * key_dim + value_heads * value_dim
        self.width = channels + value_heads * (value_dim + 2)
        self.weights = DeltaNetWeights(
            key_heads=key_heads,
            value_heads=value_heads,
            key_dim=key_dim,
            value_dim=value_dim,
            taps=torch.randn(4, channels) / 2,
            decay_rates=torch.linspace(-4, 2, value_heads).exp(),
            dt_bias=torch.randn(value_heads),
            norm=1 + torch.rand(value_dim),
            eps=1e-5,
        )

    def new_state(self, ops, slots):
        return ops.new_delta_net_state(self.weights, slots)

    def run(self, ops, x, positions, **step):
        fields = (each.to(x.device) if isinstance(each, torch.Tensor) else each for each in self.weights)
        return ops.gated_delta_net(x, positions, DeltaNetWeights(*fields), **step)


class Slots:
    """A mixer's state on the GPU's ops. It begins as NaN, as memory that was never written may."""

    def __init__(self, mixer, count=1):
        self.mixer = mixer
        self.state = [tensor.fill_(torch.nan).to(DEVICE) for tensor in mixer.new_state(ops, count)]

    def run(self, x, positions, counts=None, slots=None):
        return self.mixer.run(
            ops,
            x.to(DEVICE),
            torch.tensor(list(positions), device=DEVICE),
            state=self.state,
            sequence_starts=counts and torch.tensor([0, *counts], device=DEVICE).cumsum(0),
            slots=slots and torch.tensor(slots, device=DEVICE),
        ).cpu()

    def run_in_steps(self, x, counts):
        return torch.cat([self.run(x[rows], rows.tolist()) for rows in torch.arange(len(x)).split(counts)])


def expected(mixer, x):
    state = mixer.new_state(reference, 1)
    return mixer.run(
        reference, x.float(), torch.arange(len(x)), state=state, sequence_starts=None, slots=None
    )


@pytest.mark.parametrize(
    "taps, channels, bias, dtype",
    [(3, 130, False, torch.float32), (4, 20, True, torch.bfloat16), (1, 8, True, torch.float32)],
)
def test_a_convolution_goes_on_from_steps_of_any_length(taps, channels, bias, dtype):
    mixer = Convolution(taps, channels, bias)
    x = torch.randn(23, mixer.width).to(dtype)
    assert distance(Slots(mixer).run_in_steps(x, [1, 2, 19, 1]), expected(mixer, x)) < LIMITS[dtype]


@pytest.mark.slow
@pytest.mark.parametrize(
    "sizes, dtype",
    [
        ((1, 2, 12, 10), torch.float32),
        pytest.param((2, 6, 16, 40), torch.float32, marks=pytest.mark.thorough),
        pytest.param((1, 1, 128, 128), torch.bfloat16, marks=pytest.mark.thorough),
    ],
)
def test_delta_net_goes_on_between_chunks_and_single_tokens(sizes, dtype):
    mixer = DeltaNet(*sizes)
    x = torch.randn(41, mixer.width).to(dtype)
    assert distance(Slots(mixer).run_in_steps(x, [1, 39, 1]), expected(mixer, x)) < LIMITS[dtype]


def test_a_chunk_of_one_repeated_key_is_solved_stably():
    """The powers of its triangular matrix are huge here, so an inverse made from them would be far off."""
    mixer = DeltaNet()
    x = torch.randn(1, mixer.width).repeat(32, 1)
    x[:, 24:44] += torch.randn(32, 20)  # v and z vary.
    x[:, -2:] = torch.tensor([6.0, -20.0])  # Each token overwrites all, and nothing decays.
    x[9, -1] = 3e4  # After this one, a running sum of the log decays would have few bits left.
    x[10:, -1] = 1
    assert distance(Slots(mixer).run(x, range(32)), expected(mixer, x)) < 1e-4


@pytest.mark.slow
@pytest.mark.parametrize("make", [Convolution, DeltaNet])
def test_sequences_keep_their_slots_and_padding_leaves_no_trace(make):
    mixer = make()
    slots = Slots(mixer, 3)
    first, second = torch.randn(2, 36, mixer.width)
    junk = torch.full((2, mixer.width), torch.nan)

    positions = [*range(2), PADDING, PADDING, *range(34)]
    found = slots.run(torch.cat([first[:2], junk, second[:34]]), positions, counts=[4, 34], slots=[2, 0])
    assert distance(found[:2], expected(mixer, first)[:2]) < 2e-5
    assert distance(found[4:], expected(mixer, second)[:34]) < 2e-5

    # As in a CUDA graph, the padding names a slot that is in use.
    x = torch.cat([junk[:1], second[34:35], first[2:3]])
    found = slots.run(x, [PADDING, 34, 2], counts=[1, 1, 1], slots=[2, 0, 2])
    assert distance(found[1:], torch.stack([expected(mixer, second)[34], expected(mixer, first)[2]])) < 2e-5
    assert all(tensor[1].isnan().all() for tensor in slots.state)
