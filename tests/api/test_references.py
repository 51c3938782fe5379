"""What `eval` compares a model with, and what its report gives away."""

import logging
from pathlib import Path

import pytest
import torch

from qtool import api
from qtool.evaluate.report.paths import without_folders
from tests.helpers import tiny

INT8 = {"linear:int8": {}}


def write_adapter(base, folder, seed):
    """Returns PEFT's own merge of the adapter that it saves."""
    from peft import LoraConfig, get_peft_model

    torch.manual_seed(seed)
    config = LoraConfig(r=4, target_modules=["q_proj", "down_proj"], init_lora_weights=False)
    adapted = get_peft_model(tiny.transformers_model(base), config)
    adapted.save_pretrained(folder)
    return adapted.merge_and_unload()


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """A base, two adapters, PEFT's merge of the first, and an output that was made with the first."""
    root = tmp_path_factory.mktemp("references")
    base = tiny.write(root / "base")
    merged = write_adapter(base, root / "lora", seed=0).state_dict()
    write_adapter(base, root / "other", seed=1)
    tiny.edit(tiny.write(root / "merged"), lambda tensors: tensors.update(merged))
    api.quantize(base, INT8, root / "out", adapter=root / "lora")
    return root


@pytest.fixture
def evaluate(qtool, text):
    return lambda *arguments: qtool("eval", *arguments, "--text", text, "--limit", 1, "--json")


@pytest.mark.slow
def test_the_reference_gets_the_adapter(evaluate, made):
    wanted = evaluate(made / "merged").json["perplexity"]
    assert evaluate(made / "base").json["perplexity"] != pytest.approx(wanted, rel=0.01)
    against_base = ["--reference", made / "base", "--adapter", made / "lora"]
    for model in ([made / "out"], [made / "base", "--quant", INT8], [made / "base", "--dtype", "bf16"]):
        found = evaluate(*model, *against_base).json
        assert found["reference_perplexity"] == pytest.approx(wanted, rel=1e-3)
        assert found["kl"] < 0.01


@pytest.mark.slow
def test_a_reference_without_the_outputs_adapter_is_refused(evaluate, made, text):
    against_base = [made / "out", "--reference", made / "base"]
    evaluate(*against_base).refused(2, "made with the adapter lora", "--adapter")
    evaluate(*against_base, "--adapter", made / "other").refused(2, "SHA-256")
    loaded = api.load(made / "out")
    assert (
        api.evaluate(loaded, text, reference=made / "base", adapter=made / "lora", limit=1).scores.kl < 0.01
    )


@pytest.mark.slow
def test_an_adapter_is_never_given_twice(evaluate, made):
    api.export(made / "base", output="float", format="hf", adapter=made / "lora")
    assert evaluate(made / "out", "--reference", "float").json["kl"] < 0.01
    evaluate(made / "out", "--reference", "float", "--adapter", made / "lora").refused(2, "Leave out")
    for merged in ("float", made / "merged"):
        assert evaluate(made / "base", "--adapter", made / "lora", "--reference", merged).json["kl"] < 1e-4


@pytest.mark.slow
def test_an_adapters_folder_stands_for_the_model_with_it(evaluate, made):
    lora = made / "lora"
    assert evaluate(made / "out", "--reference", lora).json["kl"] < 0.01
    assert evaluate(lora, "--dtype", "bf16", "--reference", made / "base").json["kl"] < 0.01
    assert evaluate(lora, "--dtype", "bf16", "--reference", made / "other").json["kl"] > 0.05
    evaluate(lora, "--reference", lora, "--max-kl", 1).refused(2, "both lora")


@pytest.mark.slow
def test_an_adapter_alone_is_measured_against_its_base(evaluate, made):
    alone = [made / "base", "--adapter", made / "lora", "--reference", made / "base"]
    evaluate(*alone, "--max-kl", 0.01).refused(4, "--max-kl")


@pytest.mark.slow
@pytest.mark.parametrize("gate", ["--max-kl", "--max-ppl-ratio"])
def test_a_gate_never_compares_a_model_with_itself(evaluate, model, monkeypatch, gate):
    monkeypatch.setenv("QTOOL_MODEL", str(model))
    Path("link").symlink_to(model)
    gated = ["--reference", model, gate, 2]
    evaluate(*gated).refused(2, "No MODEL was given", "could not fail")
    evaluate("", *gated).refused(2, "name is empty")
    for same in ([model], ["link"], [model / "model.safetensors"], [model, "--dtype", "float32"]):
        evaluate(*same, *gated).refused(2, "could not fail")
    assert evaluate("--quant", INT8, *gated).json["kl"] > 0
    assert evaluate(model, "--dtype", "bf16", *gated).json["kl"] > 0


def test_the_default_model_is_never_compared_with_itself(evaluate, model, monkeypatch):
    monkeypatch.chdir(model)
    evaluate("--reference", model).refused(2, "No MODEL was given", "nothing to compare")
    assert evaluate(".", "--reference", model).json["kl"] == 0


def test_a_gate_never_compares_a_loaded_model_with_itself(model, text):
    loaded = api.load(model)
    with pytest.raises(api.InputError, match="could not fail"):
        api.evaluate(loaded, text, reference=loaded, max_kl=1)


def test_a_report_holds_no_absolute_path(model, text, tmp_path):
    twin = tmp_path / "my notes" / text.name
    twin.parent.mkdir()
    twin.write_text(tiny.prose()[6000:9000], encoding="utf-8")

    def warn(*_):
        logging.getLogger("qtool").warning("See %s and /srv/private/x.json.", twin)

    api.evaluate(model, [text, twin], limit=1, report=tmp_path / "report.html", progress=warn)
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert "See text.txt and x.json." in page and "text.txt (2)" in page
    assert tmp_path.name not in page and "my notes" not in page


def test_what_is_no_path_is_kept():
    message = "See https://example.com/a/b for Qwen/Qwen3 and/or 3/4/5."
    assert without_folders(message, []) == message
