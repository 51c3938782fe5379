"""`compare`: its figures, its refusals and its page."""

import json
import math
import re
import statistics
from pathlib import Path

import pytest
from safetensors.torch import load_file, save_file

from qtool import api
from qtool.evaluate.report.scatter import HEIGHT, Measurement, scatter
from qtool.evaluate.scores import Window, kl_standard_error
from qtool.system.output import size_on_disk
from tests.helpers import tiny
from tests.helpers.quantizing import GPTQ


def window(kl, tokens):
    return Window(start=[], tokens=tokens, loss=0, reference_loss=0, kl=kl * tokens, agreed=0)


def test_the_standard_error_is_that_of_the_windows_means():
    means = [0.1, 0.4, 0.2, 0.9]
    expected = statistics.stdev(means) / math.sqrt(len(means))
    assert kl_standard_error([window(mean, 50) for mean in means]) == pytest.approx(expected)
    assert kl_standard_error([window(0.3, 5), window(0.3, 500)]) == pytest.approx(0)
    assert kl_standard_error([window(0.3, 500)]) is None


@pytest.mark.parametrize("kls", [[0.0], [0.1, 0.1], [0.0, 3e-4, 12.0]])
def test_every_dot_lies_inside_the_plot_and_a_closer_model_lies_lower(kls):
    plot = scatter([Measurement(90 + 10 * index, kl, 2 * kl) for index, kl in enumerate(kls)])
    assert all(0 <= dot.top <= dot.y <= dot.bottom <= HEIGHT for dot in plot.dots)
    assert [dot.y for dot in plot.dots] == sorted((dot.y for dot in plot.dots), reverse=True)
    assert all(plot.x_ticks[0][0] < dot.x < plot.x_ticks[-1][0] for dot in plot.dots)


@pytest.mark.slow
def test_each_row_has_the_figures_that_the_other_commands_give(qtool, model, text):
    name = '<b>"m"&'
    api.quantize(model, "int8", name)
    scoring = ["--text", text, "--limit", 4, "--seq-length", 64]
    specs = ["--quant", "int4", "--quant", GPTQ, "--quant", "q8_0", "--calibration", text]
    outputs = ["--keep", "kept", "--report", "page.html", "--json"]
    found = qtool("compare", model, *specs, Path(name).absolute(), *scoring, *outputs).json

    rounded, calibrated, gguf, file = found["rows"]
    assert [Path(row["path"]).name for row in found["rows"]] == ["spec-1", "spec-2", "spec-3.gguf", name]
    for row in found["rows"]:
        scores = qtool("eval", row["path"], "--reference", model, *scoring, "--json").json
        assert row["kl"] == pytest.approx(scores["kl"], rel=1e-4)
        assert row["top1_agreement"] == scores["top1_agreement"] and found["tokens"] == scores["tokens"]
        assert row["size_bytes"] == size_on_disk(Path(row["path"]))
        assert 0 < row["kl_standard_error"] < row["kl"] and row["decode_tokens_per_second"] > 0
    assert max(file["kl"], gguf["kl"]) < calibrated["kl"] < rounded["kl"] and found["original"]["kl"] == 0
    manifest = qtool("inspect", calibrated["path"], "--json").json["manifest"]
    assert manifest["calibration"]["source"] == ["a local file"]

    page = Path("page.html").read_text()
    assert page.count("<circle") == 4 and f"{rounded['kl']:.4f}" in page
    assert "<b>" not in page and "&lt;b&gt;" in page
    assert str(model.parent) not in page and not re.search(r"<script|https?://", page)


@pytest.mark.slow
def test_a_model_that_fails_loses_no_other_row_and_nothing_is_left_behind(
    qtool, model, tmp_path, monkeypatch
):
    broken = tiny.write(tmp_path / "broken")
    tensors = load_file(broken / "model.safetensors")
    tensors["model.norm.weight"].fill_(3e38)
    save_file(tensors, broken / "model.safetensors")
    (temporary := tmp_path / "temporary").mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(temporary))

    result = qtool("compare", model, broken, "--quant", "int4", "--report", "page.html", "--json")
    result.refused(4, "broken", "not finite")
    good, bad = json.loads(result.out)["rows"]
    assert good["kl"] > 0 and good["path"] is None and bad["kl"] is None
    assert "not finite" in Path("page.html").read_text()
    assert not list(temporary.glob("qtool-*"))


def test_bad_input_is_refused_before_any_spec_is_written(qtool, model, text, tmp_path):
    def refused(*arguments, words):
        qtool("compare", model, *arguments).refused(2, *words)
        assert not Path("kept").exists()

    first = ["--keep", "kept", "--quant", "int4"]
    refused(words=["nothing to compare"])
    refused(model, "--keep", "kept", words=["--keep", "--quant"])
    refused(*first, "--limit", 2, words=["--limit", "--text"])
    refused(*first, "--quant", {"linear:int4": {"groupsize": 56}}, words=["56", "does not divide"])
    refused(*first, "--quant", {"precision": {"dtype": "bf16"}}, words=["quantizes nothing"])
    refused(*first, "--calibration", text, words=["no spec is calibrated"])
    refused(*first, "--text", text, "--seq-length", 5000, words=["--seq-length"])
    refused(*first, "--text", text, "--report", text, "--force", words=["would replace the input"])
    refused(*first, "./absent.gguf", words=["absent.gguf"])

    long = tiny.write(tmp_path / "long", max_position_embeddings=4096)
    compiled = ["--format", "so", "--text", text, "--seq-length", 3000]
    qtool("compare", long, *first, *compiled).refused(2, "--seq-length", "2048")

    other = tiny.write(tmp_path / "other")
    tokenizer = json.loads((other / "tokenizer.json").read_text())
    vocabulary = tokenizer["model"]["vocab"]
    vocabulary["a"], vocabulary["b"] = vocabulary["b"], vocabulary["a"]
    (other / "tokenizer.json").write_text(json.dumps(tokenizer))
    refused(*first, other, words=["other", "another tokenizer"])
