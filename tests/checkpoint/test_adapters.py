"""LoRA adapters, against PEFT."""

import json

import pytest
import torch
from safetensors.torch import load_file
from torch.testing import assert_close

from qtool.checkpoint.reader import Checkpoint
from qtool.errors import InputError
from qtool.models.native import NativeModel
from tests.helpers import layouts, tiny

pytestmark = [pytest.mark.usefixtures("seed"), pytest.mark.filterwarnings("ignore::UserWarning")]
VARIANTS = {
    "plain": ("llama", {"target_modules": "all-linear"}),
    "rsLoRA, by layer": (
        "mistral",
        {
            "use_rslora": True,
            "rank_pattern": {"v_proj": 2},
            "alpha_pattern": {"layers.1.self_attn.q_proj": 3},
        },
    ),
    "tables": ("llama", {"target_modules": ["embed_tokens", "lm_head", "k_proj"]}),
    "whole modules": ("llama", {"modules_to_save": ["lm_head", "input_layernorm"], "bias": "all"}),
    "stacked": ("phi3", {"target_modules": ["qkv_proj", "gate_up_proj"]}),
}


def train(model, folder, **options):
    from peft import LoraConfig, get_peft_model

    config = LoraConfig(**{"r": 4, "lora_alpha": 6, "target_modules": ["q_proj", "v_proj"]} | options)
    adapted = get_peft_model(tiny.transformers_model(model), config)
    for parameter in adapted.parameters():
        parameter.data += parameter.requires_grad * 0.05 * torch.randn_like(parameter)
    adapted.save_pretrained(folder)
    return adapted.eval().requires_grad_(False)


def merged(qtool, model, adapter):
    manifest = qtool("export", model, "--adapter", adapter, "--format", "hf", "-o", "out", "--json").json[
        "manifest"
    ]
    assert manifest["adapter"]["name"] == adapter.name
    return tiny.transformers_logits("out")


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.slow
def test_the_merge_is_pefts(qtool, tmp_path, variant):
    family, options = VARIANTS[variant]
    model = tiny.family(tmp_path / "m", family)
    expected = (
        train(model, tmp_path / "lora", **options).merge_and_unload()(torch.tensor([tiny.IDS])).logits[0]
    )
    assert_close(merged(qtool, model, tmp_path / "lora"), expected, atol=1e-3, rtol=0)
    assert (tiny.logits(model) - expected).abs().max() > 0.1


def test_an_adapted_head_leaves_its_tied_embedding_alone(qtool, tmp_path):
    model = tiny.family(tmp_path / "m", "qwen2")
    expected = train(model, tmp_path / "lora", target_modules=["lm_head"])(torch.tensor([tiny.IDS])).logits[0]
    assert_close(merged(qtool, model, tmp_path / "lora"), expected, atol=1e-3, rtol=0)


def test_torchtunes_adapter_equals_pefts(model, tmp_path):
    train(model, peft := tmp_path / "peft", target_modules="all-linear")
    tensors = load_file(peft / "adapter_model.safetensors")
    tensors = {key.removeprefix("base_model.model.").lower(): tensor for key, tensor in tensors.items()}
    folder = layouts.meta(model, tmp_path / "meta")  # it saves an adapter beside the model
    torch.save(layouts.renamed(tensors, layouts.TORCHTUNE, 16), folder / "adapter_0.pt")
    (folder / "adapter_config.json").write_text(json.dumps({"r": 4, "lora_alpha": 6, "peft_type": "LORA"}))
    expected = Checkpoint(model, adapter=peft)
    for base in (model, folder):
        found = Checkpoint(base, adapter=folder)
        assert all(found[name].equal(expected[name]) for name in expected)
    with pytest.raises(InputError, match=r"add `adapter=.* name .*consolidated\.00\.pth"):
        NativeModel(folder)
    assert tiny.logits(folder / "consolidated.00.pth").equal(tiny.logits(model))
    assert tiny.logits(folder.rename(tmp_path / "epoch_0")).equal(tiny.logits(model))


@pytest.mark.slow
@pytest.mark.parametrize(
    "change, words",
    [
        ({"use_dora": True}, "use_dora"),
        ({"peft_type": "IA3"}, "does not fit"),
        ({"peft_type": "XLORA"}, "peft_type"),
        ({"peft_type": "PREFIX_TUNING"}, "virtual tokens"),
        ({"task_type": "SEQ_CLS"}, "task_type"),
        ({"alora_invocation_tokens": [5]}, "only after some tokens"),
        ({"init_lora_weights": "pissa_niter_4"}, "init_lora_weights .* changed the base"),
        ({"init_lora_weights": "loftq"}, "init_lora_weights .* changed the base"),
        ({"layer_replication": [[0, 2], [1, 3]]}, "layer_replication .* does not fit"),
        ({"a_later_idea": True}, "a_later_idea"),
        ({"r": 8}, "does not fit"),
        ({"lora_alpha": None}, "lora_alpha"),
        ({"lora_alpha": True}, "lora_alpha"),
        ({"use_rslora": "false"}, "use_rslora .* true or false"),
    ],
)
def test_a_variant_that_is_not_built_is_refused(model, tmp_path, change, words):
    train(model, folder := tmp_path / "lora")
    file = folder / "adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | change))
    with pytest.raises(InputError, match=words):
        NativeModel(model, adapter=folder)


@pytest.mark.slow
def test_it_is_merged_before_quantizing(qtool, model, tmp_path):
    expected = train(model, folder := tmp_path / "lora")(torch.tensor([tiny.IDS])).logits[0]
    assert qtool("quantize", model, "--adapter", folder, "--quant", "int8", "-o", "int8").code == 0
    assert tiny.kl(expected, tiny.logits(tmp_path / "work/int8")) < tiny.kl(expected, tiny.logits(model)) / 20
    qtool(
        "generate", tiny.write(tmp_path / "other", hidden_size=64), "--adapter", folder, "--prompt", "a"
    ).refused(2, "does not fit")


def test_its_own_chat_template_is_used(model, tmp_path):
    train(model, folder := tmp_path / "lora")
    (folder / "chat_template.jinja").write_text("{{ messages[0].content }}!")
    assert NativeModel(model, adapter=folder).tokenizer.chat_template.endswith("!")


def test_torchtunes_weights_are_neither_passed_over_nor_merged_twice(model, tmp_path):
    train(model, model / "lora")
    (model / "lora/adapter_model.safetensors").rename(model / "adapter_model.safetensors")
    (model / "adapter_config.json").write_text(json.dumps({"r": 4, "lora_alpha": 6}))
    torch.save(load_file(model / "model.safetensors"), model / "hf_model_0001_0.pt")
    with pytest.raises(InputError, match=r"a fine-tune, hf_model_0001_0\.pt"):
        NativeModel(model)
    with pytest.raises(InputError, match="Leave out `adapter`"):
        NativeModel(model / "hf_model_0001_0.pt", adapter=model)
