"""The Python verbs."""

import json
import logging
import shlex
import threading
from pathlib import Path

import pytest
import torch

from qtool import api
from qtool.system.progress import timed
from tests.helpers import tiny
from tests.helpers.quantizing import GPTQ, contents


@pytest.mark.slow
def test_the_verbs_work_together_and_print_nothing(model, text, capfd, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    calls = []
    written = api.quantize(model, GPTQ, "mine", progress=lambda *call: calls.append(call))
    exported = api.export(written.path, output=Path("mine.gguf"))
    answer = api.generate(exported.path, "The man", chat=True, max_new_tokens=6)
    scores = api.evaluate("mine", text, reference=model, limit=2)
    assert capfd.readouterr() == ("", "")
    assert calls == [
        (task, done, total)
        for task, total in (("Quantizing", 4), ("Measuring", 8))
        for done in range(total + 1)
    ]

    done = api.quantize(str(model), json.dumps(GPTQ), "again")
    assert contents("again") == contents("mine") and done.manifest == json.loads(
        Path("mine/qtool.json").read_text()
    )
    assert (
        answer.text
        == api.generate("mine.gguf", [{"role": "user", "content": "The man"}], max_new_tokens=6).text
    )
    assert scores.scores.tokens == 510 and 0 < scores.scores.kl < 0.1


def test_the_commands_call_the_verbs(qtool, model, text, monkeypatch):
    for verb, arguments in {
        "quantize": ["quantize", "--quant", "int4"],
        "export": ["export"],
        "generate": ["generate", "--prompt", "a"],
        "evaluate": ["eval", "--text", text],
        "load": ["chat"],
    }.items():

        def refuse(*_, verb=verb, **__):
            raise api.InputError(f"reached {verb}")

        monkeypatch.setattr(api, verb, refuse)
        qtool(*arguments, model).refused(2, f"reached {verb}")


@pytest.mark.slow
def test_a_loaded_model_serves_many_calls_with_no_stale_cache(qtool, model, text):
    loaded, prompt = api.load(model, quant="int8", max_seq_length=64), "The man who kept the lighthouse"
    assert (loaded.max_seq_length, loaded.manifest["label"]) == (64, "int8-channel")
    expected, pieces = api.generate(model, prompt, quant="int8", max_new_tokens=9).text, []
    assert (
        api.generate(loaded, prompt, max_new_tokens=9, on_text=pieces.append).text
        == expected
        == "".join(pieces)
    )
    assert api.evaluate(loaded, text, reference=loaded, limit=2).scores.kl == 0
    assert api.generate(loaded, prompt, max_new_tokens=9).text == expected
    with pytest.raises(api.InputError, match="loaded already, so dtype"):
        api.generate(loaded, prompt, dtype="fp16")


def test_an_interrupted_step_leaves_no_false_record_of_the_cache(model, monkeypatch):
    runner = tiny.runner(model)
    runner.advance_to_cpu(tiny.IDS[:9], 0)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(runner.decoder, "hidden", lambda *_: 1 / 0)
        runner.advance_to_cpu(tiny.IDS[20:30], 4)
    assert (
        runner.cached_prefix_length(tiny.IDS)
        == 4
        == runner.cached_prefix_length(tiny.IDS[:4] + tiny.IDS[20:])
    )


@pytest.mark.slow
def test_warnings_come_back_with_the_result(qtool, model, monkeypatch):
    monkeypatch.setattr(logging.getLogger("qtool"), "propagate", False)
    assert "weight-only" in api.load(model, quant="fp8").warnings[0]
    assert "cut short" in api.generate(model, "a", max_seq_length=3).warnings[0]


def test_a_dry_run_writes_nothing(qtool, model):
    plan = api.export(model, "int4", format="AWQ", dry_run=True)
    assert (plan.path, len(plan.plan), list(Path().iterdir())) == (Path("tiny-int4-g32-awq"), 14, [])


@pytest.mark.slow
def test_a_failed_gate_carries_the_scores(qtool, model, text):
    with pytest.raises(api.CheckError) as raised:
        api.evaluate(model, [text], quant="int4", reference=model, limit=1, max_kl=1e-9)
    assert raised.value.exit_code == 4 and raised.value.found["kl"] > 1e-9


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda m: api.quantize(m, "int4", tensor_parallel=2), TypeError, "tensor_parallel"),
        (lambda m: api.generate(m, "a", tempreature=1), TypeError, "tempreature"),
        (lambda m: api.generate(m, "a", max_new_tokens=0), api.InputError, "max_new_tokens is 0"),
        (lambda m: api.quantize(m, "desktop", batch_size=0), api.InputError, "batch_size is 0"),
        (lambda m: api.quantize(m, None), api.InputError, "no spec"),
        (lambda m: api.quantize(m, {}), api.InputError, "quantizes nothing"),
        (lambda m: api.load(Path("llama3")), api.InputError, "does not exist"),
        (lambda m: api.load(m, calibration="a.txt"), api.InputError, "no use"),
        (lambda m: api.evaluate(m, "a.txt", seq_length=1), api.InputError, "from 2"),
    ],
)
def test_bad_arguments(qtool, model, call, error, words):
    with pytest.raises(error, match=words):
        call(model)


@pytest.mark.slow
def test_the_summary_gives_sizes_bits_worst_layers_and_a_command_that_runs(qtool, tmp_path):
    model = tiny.write(tmp_path / "m", dtype=torch.bfloat16)
    result = qtool("quantize", model, "--quant", GPTQ, "--output=-it's out", "--json")
    summary, layers = result.json["summary"], result.json["manifest"]["layers"]
    weights = tiny.transformers_model(model).num_parameters()
    assert (summary["source_bytes"], summary["block_bits_per_weight"]) == (2 * weights, 4.5)
    assert summary["bits_per_weight"] == pytest.approx(
        8 * sum(map(len, contents("-it's out").values())) / weights, abs=1e-3
    )
    assert (
        list(summary["worst_layers"].values())
        == sorted((r["output_error"] for r in layers.values()), reverse=True)[:3]
    )
    for words in ("before", "4.50 in the blocks", *summary["worst_layers"], "none", summary["next_command"]):
        assert words in result.err
    assert qtool(*shlex.split(summary["next_command"])[1:], "--max-new-tokens", 1).code == 0


def test_work_without_steps_reports_its_seconds_and_ends_at_its_total():
    calls, ticked = [], threading.Event()
    with timed(lambda *call: (calls.append(call), call[1] and ticked.set()), "Waiting", 0.2):
        assert ticked.wait(60)
    assert calls[0] == ("Waiting", 0, 1) and 0 < calls[1][1] < calls[1][2] and calls[-1] == ("Waiting", 1, 1)


@pytest.mark.slow
def test_longrope_scores_depend_on_neither_a_report_nor_loading_first(qtool, tmp_path, text):
    model = tiny.family(tmp_path / "m", "phi3", original_max_position_embeddings=32)
    expected = api.evaluate(model, text, seq_length=32, limit=2).scores
    assert api.evaluate(model, text, seq_length=32, limit=2, report=model / "r.html").scores == expected
    assert (
        api.evaluate(
            api.load(model), text, seq_length=32, limit=2, report=model / "r.html", force=True
        ).scores
        == expected
    )


@pytest.mark.slow
def test_a_calibration_outlives_a_failed_check_of_its_output(qtool, model):
    arguments = ["quantize", model, "--quant", {"linear:int8-sq": GPTQ["linear:int4-gptq"]}, "-o", "out"]
    qtool(*arguments, "--max-kl", 0).refused(4, "over --max-kl 0", "are kept")
    assert not Path("out").exists() and "after 2 of 2 blocks" in qtool(*arguments, "--no-verify").err


@pytest.mark.slow
@pytest.mark.parametrize(
    ("spec", "format", "bits"), [(None, "gguf", 16), ("int4", "awq", 4.5), ("int4", "hf", 16)]
)
def test_bits_are_those_of_the_output(qtool, model, spec, format, bits):
    source = api.quantize(model, spec).path if spec else model
    assert api.export(source, format=format, dtype="bf16", progress=None).block_bits_per_weight == bits


def test_a_default_name_is_plain(qtool, model):
    assert api.quantize(model.rename("My model (v2)"), "int4").path == Path("My-model-v2-int4-g32")


def test_a_system_message_that_the_template_refuses_stops_chat_before_the_load(qtool, model):
    (model / "chat_template.jinja").write_text("{{ raise_exception('no') if messages | length > 1 }}")
    result = qtool("chat", model, "--system", "a")
    assert result.code == 2 and "refuses these messages" in result.err and "Loading" not in result.err
