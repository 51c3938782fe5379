"""Tensors and files as trainers name them, add to them and leave them behind."""

import re
import shutil

import pytest
import torch
from safetensors.torch import load_file

from qtool.checkpoint.reader import Checkpoint
from qtool.errors import InputError
from qtool.models.native import NativeModel
from tests.helpers import tiny

RENAMED = {
    "torch.compile": lambda name: f"_orig_mod.{name}",
    "compiled blocks": lambda name: re.sub(r"(layers\.\d+\.)", r"\1_orig_mod.", name),
    "DDP": lambda name: f"module.{name}",
    "FSDP": lambda name: re.sub(r"(^|layers\.\d+\.)", r"\1_fsdp_wrapped_module.", name),
    "checkpointing": lambda name: name.replace(".mlp.", "._checkpoint_wrapped_module.mlp."),
    "PEFT": lambda name: "base_model.model." + name.replace("q_proj.", "q_proj.base_layer."),
    "Lightning": lambda name: f"model.{name}",
    "TRL": lambda name: f"pretrained_model.{name}",
    "no prefix": lambda name: name.removeprefix("model."),
}


def rename(folder, new_name):
    def change(tensors):
        renamed = {new_name(name): tensor for name, tensor in tensors.items()}
        tensors.clear()
        tensors.update(renamed)

    return tiny.edit(folder, change)


@pytest.mark.slow
@pytest.mark.parametrize("trainer", RENAMED)
def test_a_wrappers_names_give_the_same_model(model, trainer):
    expected = tiny.logits(model)
    assert tiny.logits(rename(model, RENAMED[trainer])).equal(expected)


@pytest.mark.parametrize("key", ["model_state_dict", "module"])
def test_weights_inside_a_trainers_pickle(model, key):
    expected = tiny.logits(model)
    state = load_file(model / "model.safetensors") | {"model.norm._extra_state": None}
    torch.save({key: state, "epoch": 3, "optimizer": {"lr": 0.1}}, model / "last.pt")
    assert tiny.logits(model / "last.pt").equal(expected)


@pytest.mark.parametrize("prefix, words", [("_orig_mod.", "either could be"), ("ema.", "two models")])
def test_two_models_in_one_file_are_refused(model, prefix, words):
    tiny.edit(model, lambda tensors: tensors.update({prefix + name: t * 2 for name, t in tensors.items()}))
    with pytest.raises(InputError, match=words):
        NativeModel(model)


def test_tensors_outside_the_language_model_are_left_out_and_named(qtool, model):
    expected = tiny.transformers_logits(model)
    extra = {
        "v_head.summary.weight": torch.ones(1, 96),
        "model.layers.0.mlp.up_proj.input_quantizer._amax": torch.ones(1),
        "model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(8),
        "model.layers.0.self_attn.q_proj.bias": torch.zeros(64),
    }
    tiny.configure(tiny.edit(model, lambda tensors: tensors.update(extra)), architectures=["FSDPLlama"])
    (warning,) = qtool("export", model, "--format", "hf", "-o", "out", "--json").json["warnings"]
    assert "v_head.summary.weight" in warning and "_amax" in warning and "inv_freq" not in warning
    assert tiny.transformers_logits("out").equal(expected)
    assert tiny.transformers_model("out").config.architectures == ["LlamaForCausalLM"]


def test_a_trained_bias_that_the_config_lacks_is_refused(tmp_path):
    model = tiny.configure(tiny.family(tmp_path / "m", "llama"), mlp_bias=False)
    with pytest.raises(InputError, match=r"proj\.bias, for which its config\.json has no place"):
        NativeModel(model)


def test_a_classifier_is_refused_for_its_missing_head(model):
    with pytest.raises(InputError, match="a classifier or a bare decoder"):
        NativeModel(rename(model, lambda name: name.replace("lm_head", "score")))


def save_shards(model, folder, *, trained):
    loaded = tiny.transformers_model(model)
    if trained:
        loaded.model.layers[1].self_attn.v_proj.weight.data += 0.01
    loaded.save_pretrained(folder, max_shard_size="300KB")
    for file in folder.glob("model*"):
        shutil.copy(file, model)


def test_an_old_single_file_beside_newer_shards_is_refused(model, tmp_path):
    save_shards(model, tmp_path / "newer", trained=True)
    with pytest.raises(InputError, match=r"both model\.safetensors and model\.safetensors\.index\.json"):
        NativeModel(model)
    assert tiny.logits(model / "model.safetensors.index.json").equal(tiny.logits(tmp_path / "newer"))
    next(model.glob("model-00002*")).unlink()
    with pytest.raises(InputError, match=r"both model\.safetensors and"):
        NativeModel(model)


def test_second_copies_and_an_index_without_shards_are_harmless(model, tmp_path):
    expected = tiny.logits(model)
    save_shards(model, tmp_path / "same", trained=False)
    halves = {name: tensor.half() for name, tensor in load_file(model / "model.safetensors").items()}
    torch.save(halves, model / "pytorch_model.bin")
    assert tiny.logits(model).equal(expected)
    for file in model.glob("model-*"):
        file.unlink()
    (model / "pytorch_model.bin").write_text("version https://git-lfs.github.com/spec/v1\noid x\n")
    assert tiny.logits(model).equal(expected)


def test_a_pickle_of_another_save_is_refused_unless_the_config_chooses(model):
    tensors = load_file(model / "model.safetensors")
    torch.save({name: tensor * 2 for name, tensor in tensors.items()}, model / "pytorch_model.bin")
    with pytest.raises(InputError, match=r"both model\.safetensors and pytorch_model\.bin"):
        NativeModel(model)
    tiny.configure(model, transformers_weights="model.safetensors")
    assert Checkpoint(model)["lm_head.weight"].equal(tensors["lm_head.weight"])


@pytest.mark.parametrize("height", [0, 1000])
def test_weights_that_were_not_gathered_are_refused_as_such(model, height):
    tiny.edit(model, lambda tensors: tensors.update({"model.embed_tokens.weight": torch.ones(height)}))
    with pytest.raises(InputError, match="without gathering"):
        NativeModel(model)


@pytest.mark.parametrize(
    "files, remedy",
    [
        (["pytorch_model_fsdp_0/__0_0.distcp"], "merge-weights"),
        (["global_step9/zero_pp_rank_0_mp_rank_00_model_states.pt"], "zero_to_fp32"),
        (["checkpoint-90/config.json", "checkpoint-100/config.json"], "checkpoint-100"),
    ],
)
def test_a_folder_whose_weights_lie_below_it_says_what_to_do(model, files, remedy):
    (model / "model.safetensors").unlink()
    for name in files:
        (model / name).parent.mkdir()
        (model / name).touch()
    with pytest.raises(InputError, match=remedy):
        NativeModel(model)
