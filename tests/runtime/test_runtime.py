"""Generation, sampling and evaluation, through the command line where users meet them."""

import io
import math
import re
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from qtool.errors import CheckError
from qtool.evaluate import scores as evaluation
from qtool.models.native import NativeModel
from qtool.runtime.engine import Engine
from qtool.runtime.generation import Request
from qtool.runtime.runners.base import Runner
from qtool.runtime.sampling import Sampler, Sampling
from tests.helpers import tiny
from tests.helpers.scripted_runner import Scripted, tokens


def generate(qtool, model, *more, prompt="The old man"):
    return qtool("generate", model, "--prompt", prompt, "--max-new-tokens", 20, "--json", *more).json


def stdin(monkeypatch, data):
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(data), encoding="utf-8"))


def test_greedy_text_equals_that_of_transformers(qtool, tmp_path):
    model = tiny.write(tmp_path / "m", vocab_size=tiny.TOKENS)
    tokenizer = NativeModel(model).tokenizer
    ids = tokenizer.encode("The old man")
    expected = tiny.transformers_model(model).generate(torch.tensor([ids]), max_new_tokens=20)[0, len(ids) :]
    assert tokens(generate(qtool, model)) == [expected.tolist()]
    plain = qtool("generate", model, "--prompt", "The old man", "--max-new-tokens", 20)
    assert plain.out == tokenizer.decode(expected.tolist()) + "\n"
    last = r"20 tokens, [\d.]+ tokens/s, first token in [\d.]+ s, peak memory [\d.]+ [MG]iB \(cpu-\w+\)\n$"
    assert re.search(last, plain.err)


def test_seeds_repeat_and_samples_differ(qtool, model):
    first, second, other = (
        tokens(generate(qtool, model, "--seed", s, "--num-samples", 2)) for s in (1, 1, 2)
    )
    assert first == second != other and first[0] != first[1]
    assert (
        tokens(generate(qtool, model, "--top-k", 1, "--num-samples", 2)) == tokens(generate(qtool, model)) * 2
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "weights"),
    [
        (Sampling(1, seed=0), [0.1, 0.4, 0.2, 0.3]),
        (Sampling(0.5, seed=0), [0.01, 0.16, 0.04, 0.09]),
        (Sampling(1, top_k=2, seed=0), [0, 0.4, 0, 0.3]),
        (Sampling(1, top_p=0.75, seed=0), [0, 0.4, 0.2, 0.3]),
        (Sampling(1, top_k=99, top_p=1e-9, seed=0), [0, 1, 0, 0]),
        (Sampling(1, min_p=0.6, seed=0), [0, 0.4, 0, 0.3]),
        (Sampling(0.5, min_p=0.2, seed=0), [0, 0.16, 0.04, 0.09]),
        (Sampling(1e-300, seed=0), [0, 1, 0, 0]),
        (Sampling(), [0, 1, 0, 0]),
    ],
)
def test_draws_follow_the_distribution_and_never_reach_padding(settings, weights):
    sample, logits = Sampler(settings, vocab_size=4), torch.tensor([0.1, 0.4, 0.2, 0.3, 50]).log()
    counts = Counter(sample(logits) for _ in range(2000))
    assert set(counts) == {token for token, weight in enumerate(weights) if weight}
    assert [counts[token] / 2000 for token in range(4)] == pytest.approx(
        [w / sum(weights) for w in weights], abs=0.035
    )


def test_streaming_breaks_no_character_and_ends_at_the_second_eos(model):
    tokenizer, pieces = NativeModel(model).tokenizer, []
    runner = Scripted([*tokenizer.encode("日本 🙂 é"), tiny.SECOND_END])
    completion = Engine(runner, tokenizer).complete(Request([5], 99), pieces.append)
    assert [piece for piece in pieces if piece] == list("日本 🙂 é")
    assert (completion.text, completion.stop_reason) == ("日本 🙂 é", "stop_token")


@pytest.mark.parametrize("temperature", [0, 0.8])
def test_a_stop_id_on_a_spare_row_ends_the_answer(model, temperature):
    tokenizer = NativeModel(model).tokenizer
    stop = tokenizer.vocab_size + 5
    rows = stop + 3
    tokenizer = SimpleNamespace(
        vocab_size=tokenizer.vocab_size, stream=tokenizer.stream, stop_ids={stop, rows + 100}
    )
    runner = Scripted([7, stop], height=100)
    runner.vocab_size = rows
    completion = Engine(runner, tokenizer).complete(Request([5], 2, Sampling(temperature)))
    assert (completion.tokens, completion.stop_reason) == ([7], "stop_token")


def test_no_other_spare_row_is_drawn():
    sample = Sampler(Sampling(0), vocab_size=2, stop_ids={3, 9})
    assert sample(torch.tensor([0.0, 2, 50, 1, 50])) == 1
    assert sample(torch.tensor([0.0, 2, 50])) == 1


def test_the_cache_is_reused_only_where_prompts_agree(model):
    tokenizer = NativeModel(model).tokenizer
    shared = Engine(tiny.runner(model, own_kernels=True), tokenizer)
    for prompt in (tiny.IDS[:30], tiny.IDS[:30], tiny.IDS[:50], tiny.IDS[:9] + tiny.IDS[40:], tiny.IDS[3:4]):
        fresh = Engine(tiny.runner(model, own_kernels=True), tokenizer)
        assert shared.complete(Request(prompt, 8)).tokens == fresh.complete(Request(prompt, 8)).tokens


def test_prompts_at_the_edge_of_the_cache(qtool, model):
    def run(count):
        return qtool("generate", model, "--prompt", " the" * count, "--max-seq-length", 32, "--json")

    run(0).refused(2, "prompt is empty")
    run(33).refused(2, "33 tokens", "holds 32")
    for count in (31, 32):
        sample = run(count).json["samples"][0]
        assert (len(sample["tokens"]), sample["stop_reason"]) == (33 - count, "max_seq_length")


def test_a_token_without_a_row_is_refused(qtool, model):
    (model / "tokenizer.json").write_text(tiny.tokenizer_json(515), encoding="utf-8")
    prompt = NativeModel(model).tokenizer.decode([514])
    qtool("generate", model, "--prompt", prompt).refused(2, "token id 514", "512 rows")


def test_logits_that_overflow_get_a_message(qtool, model):
    tiny.edit(model, lambda t: t["model.norm.weight"].fill_(3e38))
    result = qtool("generate", model, "--prompt", "The old man")
    result.refused(2, "not finite")
    assert result.out == ""


@pytest.mark.slow
def test_quantizing_on_the_fly_equals_the_saved_folder(qtool, model):
    assert qtool("quantize", model, "--quant", "int4", "-o", "out").code == 0
    on_the_fly = tokens(generate(qtool, model, "--quantize", "int4"))
    assert on_the_fly == tokens(generate(qtool, "out")) != tokens(generate(qtool, model))


def test_a_prompt_on_stdin(qtool, model, monkeypatch):
    stdin(monkeypatch, "The old man\r\n".encode("utf-16"))
    assert tokens(generate(qtool, model, prompt="-")) == tokens(generate(qtool, model))


def test_chat_remembers_until_cleared(qtool, model, monkeypatch):
    stdin(monkeypatch, b"The old man\n\nThe old man\n/clear\nThe old man\n/bye\nunread\n")
    answers = [
        turn["assistant"] for turn in qtool("chat", model, "--max-new-tokens", 20, "--json").json["turns"]
    ]
    single = generate(qtool, model, "--chat")["samples"][0]["text"]
    assert len(answers) == 3 and answers[0] == answers[2] == single != answers[1]


def test_chat_refuses_bytes_that_are_not_text(qtool, model, monkeypatch):
    stdin(monkeypatch, b"caf\xe9\n")
    qtool("chat", model).refused(2, "UTF-8")


def test_a_long_chat_forgets_its_oldest_turns(qtool, model, monkeypatch):
    stdin(monkeypatch, b"The old man\n" * 6)
    result = qtool("chat", model, "--max-new-tokens", 8, "--max-seq-length", 64, "--json").json
    assert len(result["turns"]) == 6 and any("oldest turns" in each for each in result["warnings"])


@pytest.mark.slow
def test_scores_equal_those_from_the_logits_of_transformers(qtool, model, text):
    assert qtool("quantize", model, "--quant", "int4", "-o", "out").code == 0
    tiny.edit(model, lambda tensors: tensors["model.norm.weight"].mul_(1.1))
    other = tiny.write(model.with_name("other"))
    options = ["--text", text, "--seq-length", 200, "--limit", 2, "--json"]
    scores = qtool("eval", other, "--reference", model, *options).json
    ids = NativeModel(model).tokenizer.encode(text.read_text(encoding="utf-8"))
    middle = -(-len(ids) // 200) // 2 * 200
    windows = [ids[:200], ids[middle : middle + 200]]
    p, q = (torch.cat([tiny.transformers_logits(m, w)[:-1] for w in windows]) for m in (model, other))
    targets = torch.tensor([token for window in windows for token in window[1:]])
    assert (scores["tokens"], scores["top1_agreement"]) == (398, 1)
    assert scores["kl"] == pytest.approx(tiny.kl(p, q), rel=1e-2)
    for key, logits in (("reference_perplexity", p), ("perplexity", q)):
        assert scores[key] == pytest.approx(
            math.exp(torch.nn.functional.cross_entropy(logits, targets)), rel=1e-4
        )
    rounded = qtool("eval", "out", "--reference", other, *options).json
    assert rounded["kl"] > 0.005 and 0.1 < rounded["top1_agreement"] < 0.95


def test_evaluation_fails_rather_than_give_a_meaningless_score(qtool, model, text, tmp_path):
    Path("empty.txt").write_text("\n")
    qtool("eval", model, "--text", "empty.txt").refused(2, "too little text")
    qtool("eval", model, "--text", text, "--seq-length", 257).refused(2, "holds 256")
    other = tiny.write(tmp_path / "other")
    (other / "tokenizer.json").write_text(tiny.tokenizer_json(400), encoding="utf-8")
    qtool("eval", model, "--text", text, "--reference", other).refused(2, "another tokenizer")
    with pytest.raises(CheckError, match="not finite"):
        evaluation.score(Scripted([1, 2], height=math.nan), [1, 2, 3])


def test_bench_runs_the_tokens_that_it_counts(qtool, model, monkeypatch):
    fed, feed = [], Runner.advance_to_cpu
    monkeypatch.setattr(
        Runner, "advance_to_cpu", lambda self, ids, at: (fed.append((len(ids), at)), feed(self, ids, at))
    )
    result = qtool("bench", model, "--prompt-tokens", 30, "--new-tokens", 2, "--repeats", 3, "--json").json
    assert fed == [(30, 0), (1, 30), (1, 31)] * 4
    assert result["decode_tokens_per_second"] == sorted(result["runs"]["decode"])[1]
    qtool("bench", model).refused(2, "640 tokens", "holds 256")


@pytest.mark.parametrize(("top_k", "top_p"), [(0, 1), (40, 1), (0, 0.9), (0, 0.9999), (300, 0.5)])
def test_a_seed_draws_the_tokens_that_a_full_sort_would(top_k, top_p):
    generator = torch.Generator().manual_seed(7)
    sample = Sampler(Sampling(0.8, top_k, top_p, seed=7), 3000)
    for logits in 3 * torch.randn(50, 3000, generator=torch.Generator().manual_seed(0)):
        ids = logits.argsort(descending=True)[: top_k or None] if top_k or top_p < 1 else torch.arange(3000)
        running = (logits[ids].double() / 0.8).softmax(0).cumsum(0)
        running = running[: int((running < top_p).sum()) + 1]
        draw = torch.rand((), dtype=torch.float64, generator=generator) * running[-1]
        assert sample(logits) == ids[(running <= draw).sum()]


def test_the_device_ranks_equal_logits_by_id_as_the_host_does(seed):
    logits = torch.randint(8, (2000,)).float()
    settings = Sampling(temperature=1, top_k=40, seed=0)
    host = Sampler(settings, len(logits))
    device = Sampler(settings, len(logits))
    assert [device.on_device(logits) for _ in range(20)] == [host.on_host(logits) for _ in range(20)]


def test_a_stop_text_ends_the_answer_with_its_own_reason(model):
    tokenizer = NativeModel(model).tokenizer
    runner = Scripted([*tokenizer.encode("日本 🙂 é"), tiny.SECOND_END])
    completion = Engine(runner, tokenizer).complete(Request([5], 99, stops=["本"]))
    assert (completion.text, completion.stop_reason) == ("日", "stop_text")
