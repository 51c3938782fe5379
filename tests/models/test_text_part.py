"""--text-only gives the text model within a model that has towers, as transformers judges it."""

import json
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

from qtool.models.messages import decode_address, encode_address
from qtool.models.opening import open_address, open_pretrained
from tests.helpers import tiny, wrappers
from tests.helpers.quantizing import GPTQ

pytestmark = pytest.mark.slow

INT8 = {"linear:int8": {}}


def thorough(*values):
    return pytest.param(*values, marks=pytest.mark.thorough)


@pytest.mark.parametrize(
    ("family", "text_family"),
    [
        ("gemma3", "gemma3_text"),
        ("mistral3", "mistral"),
        ("qwen3_5_moe", "qwen3_5_moe_text"),
        thorough("gemma4", "gemma4_text"),
        thorough("idefics3", "llama"),
        thorough("qwen3_5", "qwen3_5_text"),
    ],
)
def test_the_text_model_has_the_whole_models_logits(qtool, tmp_path, family, text_family):
    source = wrappers.write(tmp_path / "m", family)
    assert qtool("export", source, "--text-only", "--format", "hf", "-o", "out", "--no-verify").code == 0
    assert json.loads(Path("out/config.json").read_text())["model_type"] == text_family
    assert not Path("out/preprocessor_config.json").exists()
    assert_close(tiny.transformers_logits("out"), wrappers.text_logits(source))


@pytest.mark.parametrize("family", ["idefics3", thorough("qwen3_5")])
def test_the_text_model_is_calibrated_and_keeps_its_draft_head(qtool, tmp_path, family):
    source = wrappers.write(tmp_path / "m", family)
    expected = wrappers.text_logits(source)
    tiny.edit(source, lambda tensors: tensors.update({"mtp.fc.weight": torch.ones(64, 128)}))
    assert (
        qtool("quantize", source, "--text-only", "--quant", GPTQ, "--for", "transformers", "-o", "out").code
        == 0
    )
    assert "mtp.fc.weight" in Path("out/model.safetensors.index.json").read_text()

    from transformers import AutoModelForCausalLM

    found = AutoModelForCausalLM.from_pretrained("out")(torch.tensor([tiny.IDS])).logits[0].detach()
    assert 0 < tiny.kl(expected, found) < 0.1


def test_a_family_without_a_class_for_its_text_model_is_refused_by_name(qtool, tmp_path):
    source = wrappers.write(tmp_path / "m", "qwen3_vl")
    qtool("quantize", source, "--text-only", "--quant", "int8").refused(2, "qwen3_vl_text", "--text-only")


def test_a_text_model_that_computes_otherwise_alone_is_refused(qtool, tmp_path):
    """Granite divides its logits by a constant, and LLaVA around it does not."""
    source = wrappers.write(tmp_path / "m", "llava")
    qtool("quantize", source, "--text-only", "--quant", "int8").refused(2, "other logits", "granite")


def test_another_rank_opens_the_same_text_model(tmp_path):
    model = open_pretrained(wrappers.write(tmp_path / "m", "idefics3"), text_only=True)
    assert open_address(decode_address(encode_address(model.address))).outline == model.outline


def test_a_file_can_hold_the_text_model_of_a_family_that_the_decoder_lacks(qtool, tmp_path):
    source = wrappers.write(tmp_path / "m", "idefics3")
    arguments = ["export", source, "--quant", INT8, "-o", "out.gguf", "--no-verify"]
    qtool(*arguments).refused(2, "--text-only for the llama model")
    assert qtool("quantize", source, "--quant", INT8, "-o", "whole", "--no-verify").code == 0
    qtool("export", "whole", "-o", "out.gguf").refused(2, "Start from the float model and pass --text-only")
    assert qtool(*arguments, "--text-only").code == 0
    assert tiny.kl(wrappers.text_logits(source), tiny.logits(Path("out.gguf"))) < 0.001
