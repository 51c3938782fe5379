"""lm-eval's own Hugging Face model is the judge."""

import json
from pathlib import Path

import pytest
from tokenizers import Tokenizer, processors

from qtool import api
from qtool.models.native import NativeModel
from qtool.runtime.runners.base import ArtifactRunner
from tests.helpers import architectures, tiny

pytestmark = pytest.mark.slow

KINDS = {
    "pick": {"output_type": "multiple_choice", "doc_to_choice": "choices", "doc_to_target": "label"},
    "guess": {"output_type": "loglikelihood", "doc_to_target": "answer"},
    "read": {"output_type": "loglikelihood_rolling", "doc_to_target": "question", "num_fewshot": 0},
    "write": {
        "output_type": "generate_until",
        "doc_to_target": "answer",
        "generation_kwargs": {"until": ["e "], "max_gen_toks": 8},
    },
}


@pytest.fixture(params=["no BOS", "BOS"])
def model(tmp_path, request):
    folder = tiny.write(tmp_path / "tiny", vocab_size=tiny.TOKENS)
    if request.param == "BOS":
        tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        tokenizer.post_processor = processors.TemplateProcessing(
            "<|start|> $A", special_tokens=[("<|start|>", tiny.START)]
        )
        tokenizer.save(str(folder / "tokenizer.json"))
        (folder / "tokenizer_config.json").write_text('{"eos_token": "<|end|>", "bos_token": "<|start|>"}')
    return folder


@pytest.fixture
def tasks(tmp_path, monkeypatch):
    import datasets

    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    (folder := tmp_path / "tasks").mkdir()
    words = tiny.prose().split()
    rows = [
        {
            "question": " ".join(words[at : at + 9]),
            "answer": " " + words[at + 9],
            "choices": words[at + 9 : at + 12],
            "label": at % 3,
        }
        for at in range(0, 160, 20)
    ]
    (folder / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    files = dict.fromkeys(("test", "train"), str(folder / "rows.jsonl"))
    for name, kind in KINDS.items():
        task = {
            "task": name,
            "dataset_path": "json",
            "dataset_kwargs": {"data_files": files, "cache_dir": str(tmp_path / "cache")},
            "test_split": "test",
            "training_split": "train",
            "doc_to_text": "question",
        }
        (folder / f"{name}.yaml").write_text(json.dumps(task | kind))
    return folder


def judge(folder, length):
    from lm_eval.models.huggingface import HFLM
    from transformers import PreTrainedTokenizerFast

    tokenizer = PreTrainedTokenizerFast.from_pretrained(folder)
    return HFLM(tiny.transformers_model(folder), tokenizer=tokenizer, max_length=length, device="cpu")


def adapter(runner, folder, length):
    from qtool.evaluate.lm_eval_model import RunnerLM

    return RunnerLM(runner, NativeModel(folder).tokenizer, length)


def ask(lm, kind, arguments):
    from lm_eval.api.instance import Instance

    return getattr(lm, kind)([Instance(kind, {}, each, index) for index, each in enumerate(arguments)])


class LastLogitOnly(ArtifactRunner):
    """As an artifact is."""

    def __init__(self, runner):
        self.runner, self.vocab_size, self.max_seq_length = runner, runner.vocab_size, 48

    def forward(self, tokens, input_pos):
        return self.runner.advance_to_cpu(tokens[0].tolist(), int(input_pos[0]))[None]


def test_every_kind_of_request_gets_the_judges_answer(model, caplog):
    theirs, text = judge(model, 48), tiny.prose()
    prompts = [
        (text[at : at + size], {"until": until, "max_gen_toks": 12})
        for at, size, until in [(0, 30, []), (0, 50, ["e", "t"]), (99, 400, ["\n"]), (0, 30, "a")]
    ]
    written = ask(theirs, "generate_until", prompts)
    pairs = [
        (text[:40], " the"),
        ("", "It was"),
        (text[:400], " and so"),
        (text[:40], " a b c"),
        ("A ", "cat"),
    ]
    pairs += [(text[at : at + 30], each) for at in range(0, 99, 33) for each in (" the", " of", "!")]
    scores = ask(theirs, "loglikelihood", pairs)
    texts = [(text[:20],), (text[:400],)]
    totals = ask(theirs, "loglikelihood_rolling", texts)
    for runner in (tiny.runner(model), LastLogitOnly(tiny.runner(model))):
        ours = adapter(runner, model, 48)
        assert ask(ours, "generate_until", prompts) == written and any(written)
        assert ask(ours, "loglikelihood", pairs) == [(pytest.approx(p, abs=1e-3), g) for p, g in scores]
        assert ask(ours, "loglikelihood_rolling", texts) == pytest.approx(totals, rel=1e-5)
    assert "lost their start" in caplog.text
    merged, empty = ask(ours, "loglikelihood", [("a th", "e"), ("a", "")])
    assert merged[0] < 0 and empty == (0, True)


@pytest.mark.parametrize("model", ["no BOS"], indirect=True)
def test_a_context_is_run_once_for_all_its_answers(model, monkeypatch):
    runner, fed = tiny.runner(model), []
    feed = runner.advance_to_cpu
    monkeypatch.setattr(runner, "advance_to_cpu", lambda ids, start: (fed.append(len(ids)), feed(ids, start)))
    best = int(tiny.logits(model)[-1].argmax())
    requests = [(None, context, [token]) for token in (best, best - 1) for context in (tiny.IDS, [5] * 9)]
    scores = adapter(runner, model, 256)._loglikelihood_tokens(requests)
    assert sorted(fed) == [8, 63] and (scores[0][1], scores[2][1]) == (True, False)


def test_a_recurrent_model_goes_back_to_the_context_for_each_answer(tmp_path):
    from qtool.evaluate.lm_eval_model import RunnerLM

    folder = architectures.write(tmp_path / "m", "qwen3_5_text", vocab_size=tiny.TOKENS)
    loaded = api.load(folder)
    pairs = [(tiny.prose()[:length], answer) for length in (40, 60) for answer in (" the end", " of it", "!")]
    expected = ask(judge(folder, 48), "loglikelihood", pairs)
    found = ask(RunnerLM(loaded.runner, loaded.tokenizer, 48), "loglikelihood", pairs)
    assert found == [(pytest.approx(score, abs=1e-3), greedy) for score, greedy in expected]


def test_the_command_gives_the_judges_metrics(qtool, model, tasks, monkeypatch):
    from lm_eval import evaluator
    from lm_eval.tasks import TaskManager

    monkeypatch.setenv("DISABLE_MULTIPROC", "1")
    monkeypatch.setattr(evaluator, "add_env_info", lambda results: None)
    options = ["--tasks", ",".join(KINDS), "--include-path", tasks, "--num-fewshot", 2, "--limit", 5]
    ours = qtool("eval", model, *options, "--reference", model, "--json").json
    manager = TaskManager(include_path=tasks, include_defaults=False)
    theirs = evaluator.simple_evaluate(
        judge(model, 256), tasks=list(KINDS), task_manager=manager, num_fewshot=2, limit=5, bootstrap_iters=0
    )
    assert ours["reference_tasks"] == ours["tasks"] and set(ours["tasks"]) == set(KINDS)
    for name, metrics in theirs["results"].items():
        expected = {k.removesuffix(",none"): v for k, v in metrics.items() if "," in k and "stderr" not in k}
        expected |= {"samples": 5, "num_fewshot": 0 if name == "read" else 2}
        assert {key: ours["tasks"][name][key] for key in expected} == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize("model", ["no BOS"], indirect=True)
def test_tasks_beside_a_text_and_their_failures(qtool, model, tasks, text):
    run = ["eval", model, "--include-path", tasks, "--limit", 1, "--tasks"]
    lines = qtool(*run, "pick", "--text", text, "--quant", {"linear:int8": {}}).out.splitlines()
    assert [line.split()[0] for line in lines if line][:5] == [
        "sequences",
        "tokens",
        "perplexity",
        "task",
        "pick",
    ]
    qtool(*run, "write", "--seq-length", 8).refused(2, "up to 8 tokens", "--seq-length")
    qtool(*run, "pick", "--num-fewshot", 99).refused(2, "--num-fewshot")
    qtool(*run, "helaswag").refused(2, "Did you mean 'hellaswag'")
    qtool("eval", model, "--tasks", "pick", "--include-path", "absent").refused(2, "not a folder")
    risky = json.loads((tasks / "write.yaml").read_text()) | {"unsafe_code": True}
    (tasks / "write.yaml").write_text(json.dumps(risky))
    qtool(*run, "write").refused(2, "runs code")
    remote = {"task": "pick", "dataset_path": "acme/absent", "test_split": "test"}
    (tasks / "pick.yaml").write_text(json.dumps(remote))
    qtool(*run, "pick").refused(3, "acme/absent", "network")
    Path(tasks / "rows.jsonl").unlink()
    qtool(*run, "guess").refused(2, "cannot load guess", "rows.jsonl")
