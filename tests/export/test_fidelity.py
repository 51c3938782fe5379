"""Every output is measured against its original, and refused if it is too far."""

import json
import re
import shlex
from pathlib import Path

import pytest
import torch

from qtool import api
from qtool.errors import CheckError
from qtool.export.fidelity import held_out
from qtool.export.fidelity.measure import Divergence
from qtool.models.native import NativeModel
from qtool.quantize.calibration.selection import CORPUS
from tests.helpers import tiny

INT2 = {"linear:int2": {"groupsize": 32}}


def transformers_kl(original, changed):
    """The mean KL and the top-1 agreement on the held-out text, with both models run by transformers."""
    passages = held_out.sequences(NativeModel(original))
    logits = []
    for folder in (original, changed):
        model = tiny.transformers_model(folder)
        with torch.no_grad():
            logits.append(torch.cat([model(torch.tensor([ids])).logits[0] for ids in passages]))
    agreement = (logits[0].argmax(-1) == logits[1].argmax(-1)).float().mean()
    return tiny.kl(*logits), float(agreement)


def fragile(folder):
    """A model whose sharp head turns int2's error into a KL over 1."""
    return tiny.edit(tiny.write(folder), lambda tensors: tensors["lm_head.weight"].mul_(8))


def overflowing(folder, dtype=torch.bfloat16, **sizes):
    """A model whose weights all fit float16, and whose last feed-forward activations do not."""

    def change(tensors):
        for name in ("gate_proj", "up_proj"):
            tensors[f"model.layers.1.mlp.{name}.weight"].mul_(400)

    return tiny.edit(tiny.write(folder, dtype=dtype, **sizes), change)


@pytest.mark.slow
@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_the_kl_is_the_one_that_transformers_finds(tmp_path, family):
    model = tiny.family(tmp_path / "m", family)
    spec = {"linear:int4": {"groupsize": 32}, "embedding": {"bitwidth": 8}}
    written = api.export(model, spec, tmp_path / "out", format="hf")
    kl, agreement = transformers_kl(model, written.path)
    assert kl > 1e-4
    assert written.verification["kl"] == pytest.approx(kl, rel=2e-3)
    assert written.verification["top1_agreement"] == pytest.approx(agreement, abs=0.003)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["gemma3_text", "granite"])
@pytest.mark.parametrize("spec", [{"linear:a8w4dq": {}}, {"linear:fp8": {}, "kv_cache": {}}])
def test_the_kl_counts_the_rounding_of_activations_and_of_the_cache(tmp_path, family, spec):
    model = tiny.family(tmp_path / "m", family)
    (tmp_path / "text.txt").write_text(tiny.prose()[:3000], encoding="utf-8")
    calibration = tmp_path / "text.txt" if "kv_cache" in spec else None
    written = api.quantize(model, spec, tmp_path / "out", calibration=calibration)
    passages = held_out.sequences(NativeModel(model))
    expected, found = (
        torch.cat([tiny.logits(folder, ids) for ids in passages]) for folder in (model, written.path)
    )
    assert written.verification["kl"] == pytest.approx(tiny.kl(expected, found), rel=0.03)
    assert written.verification["rounding_kl"] > 0


def test_slices_of_the_vocabulary_give_the_whole_kl(seed):
    a = 5 * torch.randn(40, 1000)
    b = a + torch.randn(40, 1000)
    divergence = Divergence()
    for pair in zip(a.split(300, 1), b.split(300, 1), strict=True):
        divergence.add(*pair)
    assert divergence.kl() == pytest.approx(tiny.kl(a, b), rel=1e-4)
    assert divergence.top1_agreement() == pytest.approx(float((a.argmax(1) == b.argmax(1)).float().mean()))


@pytest.mark.slow
def test_the_figure_is_in_the_summary_the_json_and_the_manifest_and_survives_a_conversion(qtool, model):
    result = qtool("quantize", model, "--quant", "int4", "-o", "first", "--json")
    kl = result.json["verification"]["kl"]
    assert 0 < kl < 1
    assert re.search(rf"KL +{kl:.3g} from the original: \w+", result.err)
    assert json.loads(Path("first/qtool.json").read_text())["verification"]["kl"] == kl
    assert qtool("export", "first", "-o", "second.gguf", "--json").json["verification"]["kl"] == kl
    assert f"{kl:.3g} from the original" in qtool("inspect", "second.gguf").out
    qtool("export", "first", "-o", "third.gguf", "--max-kl", kl / 2).refused(4, "over --max-kl")


@pytest.mark.slow
def test_a_second_quantization_counts_the_loss_of_the_first(qtool, model):
    api.export(model, INT2, "floats", format="hf")
    api.export("floats", "int4", "again", format="hf")
    result = qtool("quantize", "again", "--quant", "int8", "-o", "out", "--json")
    kl, _ = transformers_kl(model, Path("again"))
    assert result.json["verification"]["kl"] == pytest.approx(kl, rel=0.1)
    assert re.search(r"KL +about", result.err)
    assert "is about" in Path("out/README.md").read_text()


@pytest.mark.slow
def test_floats_from_another_tools_checkpoint_never_pass_for_the_original(qtool, model):
    api.export(model, "int4", "theirs", format="gptq")
    Path("theirs/qtool.json").unlink()
    assert api.export("theirs", output="floats", format="hf").verification["kl"] is None
    assert api.export("floats", output="out.gguf").verification["kl"] is None
    assert "counts only what this run loses" in qtool("quantize", "floats", "--quant", "int8").err


@pytest.mark.slow
def test_a_conversion_that_rounds_no_activations_has_the_kl_of_the_weights(qtool, model):
    first = api.quantize(model, {"linear:fp8": {}}, "first").verification
    second = api.export("first", output="second", format="hf").verification
    kl, _ = transformers_kl(model, Path("second"))
    assert second["kl"] == pytest.approx(kl, rel=2e-3)
    assert second["kl"] < 0.8 * first["kl"]
    assert api.export("first", output="third", format="compressed-tensors").verification["kl"] == first["kl"]


@pytest.mark.slow
def test_a_rounded_cache_leaves_no_kl_in_a_float_folder(qtool, model, text):
    assert api.quantize(model, {"kv_cache": {}}, "first", calibration=text).verification["kl"] > 0
    assert api.export("first", output="second", format="hf").verification["kl"] == 0


@pytest.mark.slow
def test_a_conversion_to_pte_counts_its_rounding_and_no_advice_repeats_the_spec(qtool, model):
    pytest.importorskip("executorch")
    weights_kl = api.quantize(model, "int8", "first").verification["kl"]
    arguments = ["-o", "out.pte", "--max-kl", 1.2 * weights_kl, "--json"]
    converted = qtool("export", "first", *arguments)
    direct = qtool("export", model, "--quant", "int8", *arguments)
    for refusal in (converted, direct):
        refusal.refused(4, "No closer spec fits")
    kl = json.loads(direct.out)["verification"]["kl"]
    assert json.loads(converted.out)["verification"]["kl"] == pytest.approx(kl, rel=0.15)


def test_an_unverified_conversion_claims_no_kl(qtool, tmp_path):
    api.export(overflowing(tmp_path / "m"), output="first", format="hf")
    result = qtool("export", "first", "--format", "hf", "--dtype", "fp16", "--no-verify", "-o", "second")
    assert "not measured" in result.err
    assert "KL" not in Path("second/README.md").read_text()


def test_the_advice_gives_the_linears_no_fewer_bits(qtool, model):
    spec = {"linear:int8": {}, "embedding": {"bitwidth": 4}}
    qtool("quantize", model, "--quant", spec, "--max-kl", 1e-4).refused(4, '{"linear:int8": {}}')


@pytest.mark.slow
@pytest.mark.parametrize("command", [["quantize", "-o", "out"], ["export", "-o", "out", "--format", "hf"]])
def test_a_ruined_model_is_exit_4_with_a_better_spec_and_its_work_is_kept(qtool, tmp_path, text, command):
    model = fragile(tmp_path / "m")
    refusal = qtool(*command, model, "--quant", INT2, "--json")
    refusal.refused(4, "a ruined model", "over --max-kl 1", "are kept")
    kl = json.loads(refusal.out)["verification"]["kl"]
    assert kl > 1
    assert not Path("out").exists()

    accepted = qtool(*command, model, "--quant", INT2, "--max-kl", "none", "--json")
    assert accepted.json["verification"]["kl"] == kl
    assert "after 2 of 2 blocks" in accepted.err
    assert any("a ruined model" in warning for warning in accepted.json["warnings"])

    advice = re.search(r"--quant '(.*?)'", refusal.err)[1]
    better = qtool(*command, model, "--quant", advice, "--calibration", text, "--force", "--json")
    assert better.json["verification"]["kl"] < kl / 2


def test_a_ruined_model_is_refused_before_any_compiler_runs(qtool, tmp_path):
    result = qtool("export", fragile(tmp_path / "m"), "--quant", INT2, "-o", "out.so")
    result.refused(4, "a ruined model")
    assert "compil" not in result.err.partition("Error:")[2].lower()


@pytest.mark.slow
def test_running_a_spec_has_the_same_gate(qtool, tmp_path):
    arguments = ["generate", fragile(tmp_path / "m"), "--prompt", "a", "--max-new-tokens", 1]
    qtool(*arguments, "--quant", INT2).refused(4, "a ruined model")
    assert qtool(*arguments, "--quant", INT2, "--max-kl", "none").code == 0
    qtool(*arguments, "--max-kl", 0.1).refused(2, "there is no --quant")
    with pytest.raises(CheckError, match="a ruined model"):
        api.load(tmp_path / "m", quant=INT2)


@pytest.mark.slow
@pytest.mark.parametrize(
    "command",
    [
        ["quantize", "--quant", "int8"],
        ["export", "--format", "hf"],
        ["export", "--format", "gguf"],
        ["generate", "--quant", "int8", "--prompt", "a", "--max-new-tokens", 1],
        ["generate", "--prompt", "a", "--max-new-tokens", 1],
        ["eval", "--text", "text.txt", "--quant", "int8"],
        ["eval", "--text", "text.txt"],
    ],
)
def test_activations_that_overflow_float16_are_refused(qtool, tmp_path, command):
    Path("text.txt").write_text(tiny.prose()[:500], encoding="utf-8")
    model = overflowing(tmp_path / "m")
    qtool(*command, model, "--dtype", "fp16").refused(4, "65,504", "bf16", "layers.1.mlp")
    assert qtool(*command, model, "--dtype", "bf16", "--json").code == 0


@pytest.mark.slow
def test_a_consumer_that_would_choose_float16_never_gets_that_model_in_it(qtool, tmp_path):
    model = overflowing(tmp_path / "m", hidden_size=128, intermediate_size=256, head_dim=32)
    arguments = ["export", model, "--quant", "int8", "--for", "tgi", "--json"]
    qtool(*arguments, "--format", "gptq").refused(4, "65,504", "--format compressed-tensors")
    assert qtool(*arguments).json["summary"]["serve_command"].endswith("--dtype bfloat16")


def test_eval_refuses_a_checkpoint_that_is_stored_so(qtool, tmp_path, text):
    qtool("eval", overflowing(tmp_path / "m", torch.float16), "--text", text).refused(4, "65,504", "bf16")


def test_transformers_overflows_on_that_model_too(tmp_path):
    model = tiny.transformers_model(overflowing(tmp_path / "m"), torch.float16)
    assert not model(torch.tensor([tiny.IDS])).logits.isfinite().all()


@pytest.mark.parametrize("limit", ["-1", "nan", "inf", "some", ""])
def test_a_limit_that_is_no_number_is_exit_2(qtool, model, limit):
    qtool("quantize", model, "--quant", "int4", f"--max-kl={limit}").refused(2, "--max-kl", "none")


def test_a_limit_that_nothing_would_be_held_to_is_refused(qtool, model):
    arguments = ["quantize", model, "--quant", "int4", "-o", "out", "--no-verify"]
    qtool(*arguments, "--max-kl", 0.1).refused(2, "--no-verify")
    assert "not measured" in qtool(*arguments).err
    qtool("export", "out", "-o", "out.gguf", "--max-kl", 0.1).refused(2, "records no KL")
    assert qtool("export", "out", "-o", "out.gguf", "--json").json["verification"]["kl"] is None


def test_the_held_out_text_shares_no_phrase_with_the_calibration_corpus():
    def phrases(files):
        found = set()
        for file in files:
            for line in file.read_text(encoding="utf-8").splitlines():
                row = json.loads(line)
                text = row.get("text") or " ".join(message["content"] for message in row["messages"])
                words = re.findall(r"\w+", text.lower())
                found |= {tuple(words[start : start + 8]) for start in range(len(words) - 7)}
        return found

    ours = phrases([held_out.FILE])
    assert len(ours) > 400
    assert not ours & phrases(CORPUS.glob("*.jsonl"))


@pytest.mark.slow
def test_the_next_command_of_a_chat_model_chats(qtool, model):
    def next_command(name):
        result = qtool("quantize", model, "--quant", "int8", "-o", name, "--json")
        return shlex.split(result.json["summary"]["next_command"])

    command = next_command("chat")
    assert "--chat" in command
    assert qtool(*command[1:], "--max-new-tokens", 1).code == 0
    (model / "chat_template.jinja").unlink()
    assert "--chat" not in next_command("base")


@pytest.mark.parametrize(
    "arguments",
    [
        ["quantize", "--quant", "int4", "--quant", "int8"],
        ["quantize", "--quant", "int4", "--quantize=int8"],
        ["quantize", "--quant", "int4", "-o", "a", "--output", "b"],
        ["generate", "--prompt", "a", "--prompt", "b"],
    ],
)
def test_a_second_value_never_replaces_the_first(qtool, model, arguments):
    qtool(*arguments, model).refused(2, "was given 2 times")
