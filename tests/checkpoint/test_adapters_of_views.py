"""Adapters of the families that transformers' modules quantize, against PEFT."""

import json
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

from qtool import api
from qtool.models.native import NativeModel
from qtool.models.opening import open_for_running
from tests.helpers import architectures, families, tiny
from tests.helpers.quantizing import GPTQ

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("seed"), pytest.mark.filterwarnings("ignore")]

EVERY_LINEAR = {"target_modules": "all-linear"}
TABLES = {"target_modules": ["embed_tokens", "q_proj"], "modules_to_save": ["lm_head"]}
GEMMA4_LINEARS = {"target_modules": r".*language_model.*(_proj|_gate|_projection)"}


def thorough(*values):
    return pytest.param(*values, marks=pytest.mark.thorough)


def train(model, folder, **options):
    from peft import LoraConfig, get_peft_model

    config = LoraConfig(**{"r": 4, "lora_alpha": 6, "target_modules": ["q_proj", "v_proj"]} | options)
    adapted = get_peft_model(model, config)
    for parameter in adapted.parameters():
        parameter.data += parameter.requires_grad * 0.05 * torch.randn_like(parameter)
    adapted.save_pretrained(folder)
    return adapted.eval().requires_grad_(False)


def logits_of(model):
    return model(input_ids=torch.tensor([tiny.IDS]), use_cache=False).logits[0]


def run(folder, **options):
    return torch.cat(list(api.load(folder, **options).runner.every_logit(tiny.IDS)))


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("qwen3_5", EVERY_LINEAR),
        ("mistral3_ministral3", TABLES),
        thorough("gemma4", GEMMA4_LINEARS),
        thorough("gemma4", TABLES | {"target_modules": ["embed_tokens", "per_layer_input_gate"]}),
        thorough("mistral3", EVERY_LINEAR),
        thorough("lfm2", EVERY_LINEAR | {"use_dora": True}),
        thorough("lfm2", TABLES),
        thorough("glm4", EVERY_LINEAR),
        thorough("granitemoe", {}),
        thorough("gpt_oss", {"bias": "lora_only"}),
    ],
)
def test_running_and_a_folder_have_pefts_logits(tmp_path, name, options):
    base = families.write(tmp_path / "m", name)
    lora = tmp_path / "lora"
    expected = logits_of(train(families.load(base), lora, **options))
    assert (tiny.logits(base) - expected).abs().max() > 0.1

    assert isinstance(open_for_running(base, adapter=lora), NativeModel)
    assert_close(run(base, adapter=lora), expected, atol=2e-3, rtol=0)
    api.export(base, output=tmp_path / "out", format="hf", adapter=lora, verify=False)
    assert_close(families.logits(tmp_path / "out"), expected, atol=2e-3, rtol=0)


@pytest.mark.parametrize("name", ["qwen3_5", thorough("mistral3")])
def test_a_folders_tower_has_the_adapter_too(tmp_path, name):
    base = families.write(tmp_path / "m", name)
    expected = train(families.load(base), tmp_path / "lora", **EVERY_LINEAR).merge_and_unload()
    api.export(base, output=tmp_path / "out", format="hf", adapter=tmp_path / "lora", verify=False)
    assert_close(families.load(tmp_path / "out").state_dict(), expected.state_dict())


@pytest.mark.thorough
@pytest.mark.parametrize("text_only", [False, True])
@pytest.mark.parametrize("name", ["qwen3_5", "mistral3", "mistral3_ministral3"])
def test_added_tokens_and_an_untied_head_reach_a_quantized_folder(tmp_path, name, text_only):
    base = families.write(tmp_path / "m", name)
    model = families.load(base)
    model.resize_token_embeddings(544, mean_resizing=False)
    expected = logits_of(train(model, tmp_path / "lora", modules_to_save=["embed_tokens", "lm_head"]))
    api.quantize(base, "int8", tmp_path / "out", adapter=tmp_path / "lora", text_only=text_only)
    assert ("text_config" in json.loads((tmp_path / "out/config.json").read_text())) != text_only
    assert 0 < tiny.kl(expected, tiny.logits(tmp_path / "out")) < 0.005


def test_what_cannot_be_merged_is_refused_before_any_work(qtool, tmp_path):
    base = families.write(tmp_path / "m", "qwen3_moe")
    train(families.load(base), tmp_path / "experts", target_parameters=["mlp.experts.down_proj"])
    arguments = ["--quant", GPTQ, "-o", "out", "--adapter"]
    qtool("quantize", base, *arguments, tmp_path / "experts").refused(2, "fused experts", "merge_and_unload")

    train(families.load(base), tmp_path / "lora")
    other = architectures.write(tmp_path / "olmo2", "olmo2")
    qtool("quantize", other, *arguments, tmp_path / "lora").refused(2, "olmo2", "merge_and_unload")
    assert not list(Path().iterdir())

    api.quantize(base, "int8", tmp_path / "int8", verify=False)
    result = qtool("generate", tmp_path / "int8", "--prompt", "a", "--adapter", tmp_path / "lora")
    result.refused(2, "original float model")
