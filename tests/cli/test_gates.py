import json
import math
import sys
from pathlib import Path

import pytest

from qtool.evaluate.scores import Scores, failed_gates
from qtool.runtime.runners.base import EagerRunner
from tests.helpers import tiny


@pytest.fixture
def compare(qtool, model, text, tmp_path):
    worse = tiny.edit(tiny.write(tmp_path / "worse"), lambda tensors: tensors["lm_head.weight"].mul_(2))
    return lambda *options: qtool("eval", worse, "--reference", model, "--text", text, "--limit", 1, *options)


@pytest.mark.slow
@pytest.mark.parametrize(("flag", "score"), [("--max-kl", "kl"), ("--max-ppl-ratio", "perplexity_ratio")])
def test_a_gate_fails_just_over_its_limit_and_still_gives_the_scores(compare, flag, score):
    scores = compare("--json").json
    assert scores["perplexity_ratio"] == pytest.approx(scores["perplexity"] / scores["reference_perplexity"])
    assert compare(flag, scores[score], "--json").json == scores
    plain, as_json = (compare(flag, scores[score] * 0.999, *more) for more in ([], ["--json"]))
    plain.refused(4, flag, "more bits")
    assert f"{scores[score]:.4f}" in plain.out
    failed = json.loads(as_json.out)
    assert failed.pop("error")["exit_code"] == as_json.code == 4 and failed == scores | {"ok": False}


def test_a_limit_of_zero_is_a_limit_and_every_failure_is_named(compare):
    compare("--max-kl", 0, "--max-ppl-ratio", 0).refused(4, "--max-kl 0", "--max-ppl-ratio 0")


@pytest.mark.parametrize("flag", ["--max-kl", "--max-ppl-ratio"])
def test_a_gate_that_cannot_work_is_refused_before_any_file_is_read(qtool, flag):
    qtool("eval", "absent", "--text", "absent", flag, 1).refused(2, flag, "--reference")
    qtool("eval", "absent", "--tasks", "a", "--reference", "absent", flag, 1).refused(2, flag, "--text")
    for limit in ("nan", "inf", "-0.1"):
        qtool("eval", "absent", "--text", "absent", "--reference", "absent", flag, limit).refused(
            2, "from 0 up"
        )


def test_a_gate_never_passes_without_a_score(qtool, compare, model, monkeypatch):
    assert len(failed_gates(Scores(1, 1, 1.0, kl=math.nan), 9, 9)) == 2
    Path("empty.txt").touch()
    compare("--max-kl", 9, "--text", "empty.txt").refused(2, "too little text")
    every = EagerRunner.every_logit
    monkeypatch.setattr(EagerRunner, "every_logit", lambda *given: (x * math.nan for x in every(*given)))
    result = compare("--max-kl", 9, "--json")
    result.refused(4, "not finite")
    assert not json.loads(result.out)["ok"]
    (model / "tokenizer.json").write_text(tiny.tokenizer_json(400), encoding="utf-8")
    compare("--max-kl", 9).refused(2, "another tokenizer")


def test_given_ids_are_scored_as_they_are(qtool, model):
    Path("ids.jsonl").write_text(json.dumps({"input_ids": tiny.IDS}))
    loss = -tiny.logits(model)[:-1].log_softmax(-1)[range(63), tiny.IDS[1:]].mean()
    scores = qtool("eval", model, "--text", "ids.jsonl", "--json").json
    assert scores["perplexity"] == pytest.approx(float(loss.exp()), rel=1e-3)


def test_tasks_are_refused_before_any_work(qtool, monkeypatch):
    qtool("eval", "absent").refused(2, "--text", "--tasks")
    qtool("eval", "absent", "--tasks", ",").refused(2, "--tasks is empty")
    qtool("eval", "absent", "--text", "absent", "--num-fewshot", 0).refused(2, "are for --tasks")
    monkeypatch.setitem(sys.modules, "lm_eval", None)
    qtool("eval", "absent", "--tasks", "hellaswag").refused(3, "pip install 'qtool[lm-eval]'")
