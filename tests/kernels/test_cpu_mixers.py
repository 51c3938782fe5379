"""The CPU kernels of the recurrent mixers and of attention's extras, as ops and inside the fused decoder."""

import functools

import pytest
import torch

from qtool.kernels import reference
from qtool.kernels.cpu import cpu_kernel, native
from qtool.kernels.interface import DeltaNetWeights
from qtool.kernels.selftest_features import ExtrasForm, Inputs
from qtool.models.cache import RingState
from qtool.models.decoder import Decoder, backend_for
from qtool.models.fused_cpu_decoder import FusedCpuDecoder
from qtool.models.native import NativeModel
from qtool.models.ring import ring_positions
from qtool.models.step import ALL_ROWS, Span, Step
from tests.helpers import families
from tests.helpers.kernel_cases import CPU, assert_close, threads

pytestmark = pytest.mark.usefixtures("seed")

TOKENS = 140  # This is more than two of the recurrent kernels' own chunks.
CUTS = [1, 1, 66, 2, 1, 64, 5]


class DeltaNet:
    def __init__(self, key_heads=2, value_heads=4, key_dim=16, value_dim=32, taps=4):
        channels = 2 * key_heads * key_dim + value_heads * value_dim
        self.weights = DeltaNetWeights(
            key_heads=key_heads,
            value_heads=value_heads,
            key_dim=key_dim,
            value_dim=value_dim,
            taps=torch.randn(taps, channels) / 2,
            decay_rates=torch.logspace(-3, 2, value_heads),
            dt_bias=torch.randn(value_heads),
            norm=1 + torch.randn(value_dim) / 4,
            eps=1e-3,
        )
        self.x = torch.randn(TOKENS, channels + value_heads * (value_dim + 2))
        self.x[70, -value_heads:] = 100  # The exponential inside this softplus overflows.

    def bind(self, ops):
        state = ops.new_delta_net_state(self.weights, slots=1)
        return functools.partial(ops.gated_delta_net, weights=self.weights, state=state)


class Convolution:
    def __init__(self, channels=32, taps=3, bias=False):
        self.taps = torch.randn(taps, channels)
        self.bias = torch.randn(channels) if bias else None
        self.x = torch.randn(TOKENS, 3 * channels)

    def bind(self, ops):
        state = ops.new_convolution_state(self.taps, slots=1)
        return functools.partial(ops.short_convolution, taps=self.taps, bias=self.bias, state=state)


MIXERS = {
    "delta-net": functools.partial(DeltaNet, key_heads=1, value_heads=2, key_dim=128, value_dim=128),
    "ragged-delta-net": functools.partial(
        DeltaNet, key_heads=3, value_heads=9, key_dim=11, value_dim=37, taps=2
    ),
    "convolution": functools.partial(Convolution, channels=256),
    "ragged-convolution": functools.partial(Convolution, channels=133, taps=5, bias=True),
    "one-tap": functools.partial(Convolution, channels=5, taps=1),
}


def run(op, x, cuts):
    calls = torch.arange(len(x)).split(cuts)
    return torch.cat([op(x[positions], positions, sequence_starts=None, slots=None) for positions in calls])


@pytest.mark.parametrize("name", MIXERS)
def test_a_recurrent_mixer_agrees_with_plain_torch_and_depends_on_neither_cuts_nor_threads(path, name):
    mixer = MIXERS[name]()
    op = mixer.bind(cpu_kernel)
    whole = run(op, mixer.x, [TOKENS])
    assert_close(whole, run(mixer.bind(reference), mixer.x, [TOKENS]))
    # A second sequence in the same slot must find nothing of this one.
    run(op, mixer.x[:5] * torch.nan, [5])
    with threads(3):
        assert torch.equal(run(op, mixer.x, CUTS), whole)


EXTRAS = {
    "qwen3.5": ExtrasForm(dim=22, norms=True, gated=True),
    "gpt-oss": ExtrasForm(heads_per_kv_head=25, dim=10, window=True, sinks=True),
    "olmo3": ExtrasForm(dim=18, norms=True, wide_norms=True),
    "gemma4": ExtrasForm(dim=512, norms=True, window=True, value_norm=True, borrows=True),
    "ministral3": ExtrasForm(query_growth=True),
}


@pytest.mark.parametrize("name", EXTRAS)
def test_attentions_extras_agree_with_plain_torch(path, name):
    found, expected = (
        torch.cat(list(EXTRAS[name].results(ops, Inputs(torch.float32, torch.float32, CPU))))
        for ops in (cpu_kernel, reference)
    )
    assert_close(found, expected)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"key_heads": 0}, "DeltaNet layer's shapes"),
        ({"key_heads": 8, "key_dim": 4}, "DeltaNet layer's shapes"),
        ({"key_dim": 2**62 + 16}, "DeltaNet layer's shapes"),
        ({"taps": torch.ones(4, 191)}, "wrong size"),
        ({"taps": torch.ones(5, 192)}, "wrong size"),
        ({"decay_rates": torch.ones(3)}, "wrong size"),
        ({"norm": torch.ones(32).half()}, "float32"),
    ],
)
def test_weights_that_do_not_fit_are_refused_before_anything_is_written(changes, message):
    assert native.load_or_reason() is None
    mixer = DeltaNet()
    op = mixer.bind(cpu_kernel)
    with pytest.raises(ValueError, match=message):
        run(functools.partial(op, weights=mixer.weights._replace(**changes)), mixer.x, [TOKENS])
    assert not op.keywords["state"][0].any()


WINDOW = 9
CAPACITY = 1100
RING = ring_positions(WINDOW, CAPACITY)


@pytest.fixture(scope="module")
def decoders(tmp_path_factory):
    """Return a function from a family's name to its decoder, fused and then not."""

    @functools.cache
    def both_forms(name):
        model = NativeModel(families.write(tmp_path_factory.mktemp(name) / "model", name))
        fused, unfused = (
            Decoder(model, backend_for(model, CPU), CAPACITY, fuse_branches=fuse) for fuse in (True, False)
        )
        assert isinstance(fused.branches, FusedCpuDecoder)
        return fused, unfused

    return both_forms


def random_ids(count):
    return torch.randint(500, (count,)).tolist()


def all_logits(decoder, ids):
    cache = decoder.new_cache()
    return decoder(cache.step({0: ids}, ALL_ROWS), cache)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen3_5_text", "lfm2_biased", "gemma4_text"])
def test_the_fused_decoder_gives_each_sequence_the_bits_of_separate_ops(decoders, name):
    fused, unfused = decoders(name)
    sequences = [random_ids(length) for length in (230, 9, 41)]
    expected = [all_logits(unfused, ids) for ids in sequences]
    cache = fused.new_cache(slots=3)
    # A token whose logits are not wanted must still reach every state.
    for parts, wanted in [
        ([(2, 0, 30), (1, 0, 7), (0, 0, 220)], [0, 5, 6, 29, 30, 131, 256]),
        ([(0, 220, 221), (1, 7, 8), (2, 30, 31)], [0, 1, 2]),
        ([(2, 31, 40), (0, 221, 229)], []),
        ([(1, 8, 9), (0, 229, 230), (2, 40, 41)], [1, 2]),
    ]:
        step = cache.step({slot: sequences[slot][start:end] for slot, start, end in parts}, wanted)
        all_rows = torch.cat([expected[slot][start:end] for slot, start, end in parts])
        assert torch.equal(fused(step, cache), all_rows[wanted])


@pytest.mark.slow
def test_a_ring_gives_the_bits_of_a_whole_cache_also_to_the_blocks_that_borrow_it(decoders):
    fused, unfused = decoders("gemma4_text")
    ids = random_ids(CAPACITY)
    expected = all_logits(unfused, ids)
    cache = fused.new_cache()
    assert [state.positions for state in cache.states if isinstance(state, RingState)] == [RING, RING]
    for start, end in [(0, RING - 1), (RING - 1, RING), (RING, RING + 1), (RING + 1, CAPACITY)]:
        assert torch.equal(fused(cache.step({0: ids[start:end]}, ALL_ROWS), cache), expected[start:end])

    # Going back further would need a position that has been overwritten.
    start = CAPACITY - (RING - WINDOW + 1)
    assert cache.truncate(0, start) == start
    assert torch.equal(fused(cache.step({0: ids[start:]}, ALL_ROWS), cache), expected[start:])


def run_one_token(branches, width):
    step = Step.of([Span(ids=[0])], CPU)
    return branches(torch.ones(1, width), step, branches.new_states(CAPACITY, slots=1))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen3_5_text", "lfm2_biased", "gemma4_text"])
def test_a_state_outside_the_cache_is_refused(decoders, name):
    fused, _ = decoders(name)
    branches = fused.branches.only(0)
    branches.cache_bytes = branches.overwritten[0].size - 64
    branches.table[0] = branches.cache_bytes
    with pytest.raises(ValueError, match="points outside"):
        run_one_token(branches, fused.config.hidden)


@pytest.mark.slow
@pytest.mark.parametrize("rows", [0, 512, RING - 16])
def test_a_ring_that_is_too_small_or_would_split_a_segment_is_refused(decoders, rows):
    fused, _ = decoders("gemma4_text")
    branches = fused.branches.only(0)
    offset_type_and_rows = torch.tensor([0, cpu_kernel.FLOAT_TYPES[torch.float32], RING])
    [index] = (branches.table.unfold(0, 3, 1) == offset_type_and_rows).all(1).nonzero()
    branches.table[index + 2] = rows
    with pytest.raises(ValueError, match="a ring cannot hold"):
        run_one_token(branches, fused.config.hidden)
