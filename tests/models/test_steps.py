"""Steps of several sequences, and the cache that they continue."""

import subprocess
import sys

import pytest
import torch
from torch.testing import assert_close

from qtool.models.step import ALL_ROWS, Span, Step
from tests.helpers import tiny

SEQUENCES = {2: tiny.IDS[:12], 0: tiny.IDS[20:45], 1: tiny.IDS[50:53]}


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("family", ["gemma3_text", "phi3"])
def test_each_sequence_of_a_step_gets_the_logits_that_it_has_alone(tmp_path, family, fused):
    folder = tiny.family(tmp_path / "m", family)
    judge = tiny.transformers_model(folder)
    with torch.no_grad():
        expected = {slot: judge(torch.tensor([ids])).logits[0] for slot, ids in SEQUENCES.items()}
    decoder = tiny.runner(folder, fused).decoder
    cache = decoder.new_cache(slots=3)

    def check(step, rows):
        wanted = torch.stack([expected[slot][position] for slot, position in rows])
        assert_close(decoder(step, cache), wanted, atol=2e-3, rtol=0)

    assert decoder(cache.step({2: SEQUENCES[2][:4]}, logit_rows=[]), cache).shape == (0, 512)
    check(cache.step({2: SEQUENCES[2][4:9], 0: SEQUENCES[0][:20]}), [(2, 8), (0, 19)])
    step = cache.step({0: SEQUENCES[0][20:], 1: SEQUENCES[1], 2: SEQUENCES[2][9:10]}, logit_rows=[1, 5, 6, 8])
    check(step, [(0, 21), (1, 0), (1, 1), (2, 9)])
    assert cache.truncate(0, 18) == 18
    assert cache.truncate(2, 99) == 10
    step = cache.step({2: SEQUENCES[2][10:], 0: SEQUENCES[0][18:19]}, ALL_ROWS)
    check(step, [(2, 10), (2, 11), (0, 18)])
    assert [cache.length(slot) for slot in range(3)] == [19, 3, 12]


def test_a_step_that_does_not_continue_its_slot_is_refused(model):
    decoder = tiny.runner(model, capacity=8).decoder
    cache = decoder.new_cache()
    step = cache.step({0: [5, 6, 7]})
    decoder(step, cache)
    with pytest.raises(ValueError, match="holds 3 tokens"):
        decoder(step, cache)
    with pytest.raises(ValueError, match="cannot take 6 more"):
        decoder(cache.step({0: [5] * 6}), cache)
    for rows in ([1, 0], [2], [-1]):
        with pytest.raises(ValueError, match="logit_rows"):
            cache.step({0: [5, 6]}, rows)
    assert cache.slots[0].tokens == [5, 6, 7]


def test_a_slot_that_does_not_exist_or_comes_twice_is_refused(model):
    cache = tiny.runner(model).decoder.new_cache(slots=2)
    for slot in (-1, 2):
        with pytest.raises(ValueError, match=f"no slot {slot}"):
            cache.step({slot: [5]})
        with pytest.raises(ValueError, match=f"no slot {slot}"):
            cache.begin(Step.of([Span(slot, ids=[5])], cache.device))
        with pytest.raises(ValueError, match=f"no slot {slot}"):
            cache.truncate(slot, 0)
    with pytest.raises(ValueError, match="two sequences in one slot"):
        cache.begin(Step.of([Span(1, ids=[5]), Span(1, ids=[6])], cache.device))
    with pytest.raises(ValueError, match="cut to -1"):
        cache.truncate(0, -1)


def test_a_step_is_one_copy_to_the_device_with_its_parts_on_16_byte_boundaries():
    spans = [Span(2, start=7, ids=[5, 6]), Span(0, ids=[9])]
    step = Step.of(spans, torch.device("cpu"), logit_rows=[1])
    parts = [step.tokens, step.positions, step.sequence_starts, step.slots, step.logit_rows]
    assert [part.tolist() for part in parts] == [[[5, 6, 9]], [7, 8, 0], [0, 2, 3], [2, 0], [1]]
    assert len({part.untyped_storage().data_ptr() for part in parts}) == 1
    assert all(part.data_ptr() % 16 == 0 for part in parts)


def test_shapes_are_known_without_torch(model):
    script = (
        "import json, sys; from qtool.models import families, structure; "
        "assert structure.linear_infos(families.read_config(json.load(sys.stdin))); "
        "assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script], input=(model / "config.json").read_bytes(), check=True)
