"""LongRoPE's factors follow the sequence, as in transformers, whatever the cache's length."""

import pytest
import torch
from torch.testing import assert_close

from qtool import api
from qtool.export import builders
from qtool.models.native import NativeModel
from qtool.models.rope import RopeTables, rope_table
from tests.helpers import tiny

ORIGINAL = tiny.FAMILIES["phi3"]["original_max_position_embeddings"]
CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def phi(tmp_path_factory):
    return tiny.family(tmp_path_factory.mktemp("phi") / "model", "phi3")


@pytest.fixture(scope="module")
def judge(phi):
    """transformers' logits after each of the ids, run as one sequence."""
    model = tiny.transformers_model(phi)
    return torch.no_grad()(lambda ids: model(torch.tensor([ids])).logits[0])


@pytest.mark.parametrize("fused", [False, True])
def test_logits_follow_the_sequence_over_the_original_length_and_back(phi, judge, fused):
    runner = tiny.runner(phi, fused)
    for start, end in [(0, 9), (9, ORIGINAL), (ORIGINAL, ORIGINAL + 1), (17, 40), (5, 12), (12, 30), (0, 3)]:
        expected = judge(tiny.IDS[:end])[-1]
        assert_close(runner.advance_to_cpu(tiny.IDS[start:end], start), expected, atol=2e-3, rtol=0)
    for start, end in [(3, 64), (0, ORIGINAL)]:
        logits = torch.cat(list(runner.every_logit(tiny.IDS[start:end], start)))
        assert_close(logits, judge(tiny.IDS[:end])[start:], atol=2e-3, rtol=0)


def test_a_slot_cannot_pass_the_original_length_with_the_short_factors(phi):
    runner = tiny.runner(phi)
    runner.run(runner.cache.step({0: tiny.IDS[:ORIGINAL]}))
    with pytest.raises(ValueError, match="long factors"):
        runner.run(runner.cache.step({0: [5]}))


def test_a_slot_that_is_used_again_has_the_factors_of_its_new_sequence(phi, judge):
    decoder = tiny.runner(phi).decoder
    cache = decoder.new_cache(slots=2)

    def grow_to(length):
        logits = decoder(cache.step({1: tiny.IDS[cache.length(1) : length]}), cache)
        assert_close(logits[0], judge(tiny.IDS[:length])[-1], atol=2e-3, rtol=0)

    for short_length in (0, 4):
        grow_to(ORIGINAL + 4)
        assert cache.truncate(1, short_length) == 0
        grow_to(6)
        assert cache.truncate(1, 6, final_length=ORIGINAL + 2) == 0
        decoder(cache.step({1: tiny.IDS[:5]}), cache)
        grow_to(ORIGINAL + 2)
        assert cache.truncate(1, 5, final_length=ORIGINAL + 4) == 5


def test_an_answer_does_not_depend_on_how_long_it_may_be(phi, judge):
    prompt = "The man"
    ids = NativeModel(phi).tokenizer.encode(prompt)
    expected = []
    for _ in range(30):
        expected.append(int(judge(ids + expected)[-1, : tiny.TOKENS].argmax()))
    loaded = api.load(phi)
    for model, count in [(phi, 5), (phi, 30), (loaded, 30), (loaded, 5)]:
        assert api.generate(model, prompt, max_new_tokens=count).samples[0].tokens == expected[:count]


def test_each_of_many_sequences_has_the_factors_of_its_own_length(phi):
    config = NativeModel(phi).config
    ropes = RopeTables(config, 40, CPU)
    short, long = ropes.whole_sequences([ORIGINAL, ORIGINAL + 1]).spans
    assert_close(ropes.table(0, short.long_rope), rope_table(config.rope, config.head_dim, 40, long=False))
    assert_close(ropes.table(0, long.long_rope), rope_table(config.rope, config.head_dim, 40, long=True))


@pytest.mark.parametrize(("format", "device"), [("pte", "cpu"), ("so", "cuda")])
def test_an_artifact_that_cannot_switch_ends_at_the_original_length(phi, format, device):
    model = NativeModel(phi)
    assert builders.cache_length(model, "so", CPU, asked=None) == 256
    assert builders.cache_length(model, format, torch.device(device), asked=None) == ORIGINAL
    with pytest.raises(api.InputError, match=f"LongRoPE.*`max_seq_length={ORIGINAL}`"):
        builders.cache_length(model, format, torch.device(device), asked=ORIGINAL + 1)
