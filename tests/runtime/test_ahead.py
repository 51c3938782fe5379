"""Sampling inside the graph, a token ahead. Plain torch, with the host's sampler, gives the same tokens."""

from dataclasses import replace

import pytest
import torch

from qtool.errors import InputError
from qtool.kernels.gpu import optimizations
from qtool.models import ring
from qtool.models.native import NativeModel
from qtool.runtime.engine import Engine
from qtool.runtime.generation import Request
from qtool.runtime.penalties import Penalties
from qtool.runtime.replay import step_graphs
from qtool.runtime.sampling import Sampling
from qtool.runtime.speculation.lookup import PromptLookup
from tests.helpers import families, gpu, graphs, tiny

pytestmark = [pytest.mark.gpu_offline, pytest.mark.slow]
SAMPLED = Sampling(temperature=1.5, min_p=0.02, seed=5)


@pytest.fixture(autouse=True)
def fake(monkeypatch):
    monkeypatch.setattr(step_graphs, "SHORT_STEP_TOKENS", (1,))
    return graphs.prepare(monkeypatch)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny.write(tmp_path_factory.mktemp("ahead") / "tiny", **graphs.SIZES)


@pytest.fixture(scope="module")
def recurrent(tmp_path_factory):
    """Its one block is a convolution, which is the quickest to interpret."""
    changes = gpu.SMALL_ATTENTION | {"num_hidden_layers": 1, "layer_types": ["conv"]}
    return families.write(tmp_path_factory.mktemp("ahead") / "lfm2", "lfm2_biased", **changes)


def engine_of(folder, capacity=16, slots=1, drafter=None):
    runner = graphs.runner(folder, capacity, slots)
    return Engine(runner, NativeModel(folder).tokenizer, drafter)


def expected(folder, request, capacity=16):
    return Engine(tiny.runner(folder, capacity=capacity), NativeModel(folder).tokenizer).complete(request)


def request(first=0, count=4, sampling=SAMPLED, **options):
    return Request(tiny.IDS[first : first + 2], count, sampling, **{"stop_ids": ()} | options)


def submit(engine, asked):
    answer = engine.prepare(asked)
    engine.submit(answer)
    return answer


def finish(engine):
    while not engine.is_idle:
        engine.step()


def count_waits(engine, monkeypatch):
    """Return a list that gets the count of replays so far, whenever the host waits for a drawn token."""
    counts = []
    runner = engine.runner
    wait = runner.wait
    monkeypatch.setattr(
        runner, "wait", lambda fence: (counts.append(sum(graphs.replays(runner).values())), wait(fence))
    )
    return counts


def test_the_next_step_is_queued_before_a_token_is_read_until_the_context_is_full(folder, monkeypatch):
    engine = engine_of(folder, capacity=5)
    assert "graph-sampling" in engine.runner.kernels
    waits = count_waits(engine, monkeypatch)
    found = engine.complete(request(count=9))
    assert found.tokens == expected(folder, request(count=9), capacity=5).tokens
    assert found.stop_reason == "max_seq_length"
    assert waits == [2, 3, 3]


def test_a_stop_token_ends_the_answer_and_a_recurrent_state_can_go_on_without_it(recurrent):
    tokens = expected(recurrent, request()).tokens
    engine = engine_of(recurrent)
    found = engine.complete(request(count=9, stop_ids=[tokens[2]]))
    assert (found.tokens, found.stop_reason) == (tokens[:2], "stop_token")
    assert engine.runner.cache.slots[0].tokens == [*request().prompt, *tokens[:3]]

    follow_up = replace(request(count=2), prompt=[*request().prompt, *tokens[:2], 7])
    assert engine.complete(follow_up).tokens == expected(recurrent, follow_up).tokens


def test_answers_come_and_go_without_a_step_being_run_again(recurrent, monkeypatch):
    engine = engine_of(recurrent, slots=2)
    cache = engine.runner.cache
    truncate = cache.truncate
    cuts = []
    monkeypatch.setattr(cache, "truncate", lambda slot, *rest: cuts.append(slot) or truncate(slot, *rest))
    requests = [request(0, 8), request(20, 9, Sampling()), request(40, 2)]
    first = submit(engine, requests[0])
    for _ in range(2):
        engine.step()
    second = submit(engine, requests[1])
    third = submit(engine, requests[2])
    while second.drawn < 3:
        engine.step()
    engine.cancel(second)
    finish(engine)

    assert first.completion().tokens == expected(recurrent, requests[0]).tokens
    assert second.ids[2:] == expected(recurrent, requests[1]).tokens[:3]
    assert third.completion().tokens == expected(recurrent, requests[2]).tokens
    assert cuts == [second.slot]  # The third answer takes that slot.


def test_an_answer_stays_right_if_something_else_runs_the_model_in_between(recurrent):
    engine = engine_of(recurrent, slots=2)
    answer = submit(engine, request(count=6))
    for _ in range(2):
        engine.step()
    engine.runner.advance([9], 0, slot=1 - answer.slot)  # This overwrites the graph's inputs.
    for _ in range(2):
        engine.step()
    engine.runner.cache.truncate(answer.slot, 1)
    finish(engine)
    assert answer.completion().tokens == expected(recurrent, request(count=6)).tokens


def test_an_interruption_while_the_host_waits_loses_no_random_number(recurrent, monkeypatch):
    def interrupt(fence):
        raise KeyboardInterrupt

    engine = engine_of(recurrent)
    answer = submit(engine, request())
    engine.step()
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(engine.runner, "wait", interrupt)
        engine.step()
    finish(engine)
    assert answer.completion().tokens == expected(recurrent, request()).tokens


def test_what_needs_the_logits_takes_the_ordinary_path(recurrent, monkeypatch):
    engine = engine_of(recurrent)
    waits = count_waits(engine, monkeypatch)
    ranked_in_float32 = {"sampling": replace(SAMPLED, top_k=5)}
    for options in ({"penalties": Penalties(repetition=2)}, {"logprobs": 1}, ranked_in_float32):
        asked = request(count=2, **options)
        assert engine.complete(asked).tokens == expected(recurrent, asked).tokens
    assert not waits


def test_top_k_and_top_p_draw_what_the_ordinary_path_does_in_16_bits(tmp_path, monkeypatch):
    folder = tiny.write(tmp_path / "tiny", dtype=torch.float16, **graphs.SIZES)
    asked = request(count=3, sampling=Sampling(temperature=2, top_k=50, top_p=0.9, seed=1))
    with optimizations.disabled("graph-sampling"):
        ordinary = engine_of(folder)
    assert "graph-sampling" not in ordinary.runner.kernels
    engine = engine_of(folder)
    waits = count_waits(engine, monkeypatch)
    assert engine.complete(asked).tokens == ordinary.complete(asked).tokens
    assert len(waits) == 2


def test_logits_that_are_not_finite_fail_the_answer(recurrent):
    engine = engine_of(recurrent)
    answer = submit(engine, request())
    engine.step()
    engine.runner.decoder.norm.weight[0] = torch.nan
    finish(engine)
    with pytest.raises(InputError, match="not finite"):
        answer.completion()


@pytest.mark.thorough
def test_a_drafter_takes_over_when_one_answer_is_left(folder, monkeypatch):
    monkeypatch.setattr(step_graphs, "SHORT_STEP_TOKENS", (1, 4))
    requests = [request(0, 3), replace(request(20, 10, Sampling()), prompt=tiny.IDS[20:22] * 2)]
    engine = engine_of(folder, slots=2, drafter=PromptLookup())
    waits = count_waits(engine, monkeypatch)
    found = engine.complete_all(requests)
    assert [each.tokens for each in found] == [expected(folder, each).tokens for each in requests]
    assert len(waits) == 2


@pytest.mark.thorough
def test_a_ring_wraps_while_decoding_ahead(tmp_path, monkeypatch):
    monkeypatch.setattr(ring, "RING_SLACK", 2)
    monkeypatch.setattr(ring, "_ROW_MULTIPLE", 1)
    folder = tiny.write(tmp_path / "tiny", "mistral", sliding_window=3, **graphs.SIZES)
    engine = engine_of(folder)
    assert engine.runner.cache.states[0].positions == 5
    for asked in (request(count=7), request(count=3)):
        assert engine.complete(asked).tokens == expected(folder, asked).tokens


@pytest.mark.thorough
def test_long_rope_changes_its_factors_while_decoding_ahead(tmp_path):
    folder = tiny.family(tmp_path / "phi3", "phi3", hidden_size=48, **graphs.SIZES)
    engine = engine_of(folder, capacity=32)
    asked = replace(request(count=6), prompt=tiny.IDS[: engine.runner.long_rope_after - 2])
    assert engine.complete(asked).tokens == expected(folder, asked, capacity=32).tokens
