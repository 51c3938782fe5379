"""Checkpoints from Meta, torchchat and torchtune, and pickled ones."""

import json
import os
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

from qtool.checkpoint import meta_params
from qtool.checkpoint.reader import Checkpoint
from qtool.errors import InputError
from qtool.formats.stored import Stored
from qtool.models.native import NativeModel
from tests.helpers import layouts, tiny

GPTQ = {"linear:int4-gptq": {"groupsize": 32, "calibration_limit": 6, "calibration_seq_length": 64}}
SAVERS = {
    "one slice": layouts.meta,
    "Llama 3's slices": lambda source, folder: layouts.meta(source, folder, 2),
    "Llama 2's slices": lambda source, folder: layouts.meta(source, folder, 2, embedding_dim=1),
    "torchchat": layouts.torchchat,
    "torchtune": layouts.torchtune,
}


def set_params(folder, **changes):
    (folder / "params.json").write_text(
        json.dumps(json.loads((folder / "params.json").read_text()) | changes)
    )
    return folder


@pytest.mark.slow
@pytest.mark.parametrize("saver", SAVERS)
def test_each_layout_gives_the_originals_tensors(model, tmp_path, saver):
    folder, original = SAVERS[saver](model, tmp_path / "saved"), Checkpoint(model)
    for path in (folder, *(file for file in folder.glob("*.pt*") if "recipe" not in file.name)):
        read = Checkpoint(path)
        assert read.keys() == original.keys() and all(read[name].equal(original[name]) for name in read)
    assert all(read.tensor(name, slice(30, 300)).equal(original[name][30:300]) for name in read)
    assert tiny.logits(folder).equal(tiny.logits(model))


def test_keys_tell_the_layout_whatever_the_file_is_called(model, tmp_path):
    expected = tiny.logits(model)
    save_file(layouts.state(model, layouts.TORCHTUNE), model / "model.safetensors")
    assert tiny.logits(model).equal(expected)
    with pytest.raises(InputError, match="only for Llama and Mistral"):
        NativeModel(tiny.configure(model, model_type="qwen2"))


@pytest.mark.slow
@pytest.mark.parametrize("form", ["one", "indexed", "loose", "before torch 1.6", "wrapped"])
def test_pickled_weights(model, form):
    expected, tensors = tiny.logits(model), load_file(model / "model.safetensors")
    (model / "model.safetensors").unlink()
    torch.save({"lr": 1}, model / "training_args.bin")
    if form in ("indexed", "loose"):
        files = {name: f"pytorch_model-0000{1 + ('layers.1' in name)}-of-00002.bin" for name in tensors}
        for file in set(files.values()):
            torch.save({name: t for name, t in tensors.items() if files[name] == file}, model / file)
        if form == "indexed":
            (model / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": files}))
    else:
        saved = {"model": tensors, "step": 3} if form == "wrapped" else tensors
        torch.save(saved, model / "pytorch_model.bin", _use_new_zipfile_serialization="before" not in form)
    assert tiny.logits(model).equal(expected)


@pytest.mark.parametrize("hidden, layers, factor", [(4096, 32, 8.0), (2048, 16, 32.0), (3072, 28, 32.0)])
def test_scaled_rope_has_its_releases_factor(hidden, layers, factor):
    table = Stored(Path("consolidated.00.pth"), "table", (128256, hidden), "BF16", fetch=None)
    tensors = {"model.embed_tokens.weight": table, "model.layers.0.mlp.gate_proj.weight": table}
    params = {"dim": hidden, "n_layers": layers, "n_heads": 32, "use_scaled_rope": True}
    assert meta_params.config_from(params, tensors, "params.json")["rope_scaling"]["factor"] == factor


def test_scaled_rope_of_another_size_needs_its_factor(tmp_path):
    scaling = {"rope_type": "llama3", "factor": 16.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
    scaling["original_max_position_embeddings"] = 8192
    model = tiny.write(
        tmp_path / "m", rope_scaling=scaling, tie_word_embeddings=True, max_position_embeddings=131072
    )
    folder = set_params(layouts.meta(model, tmp_path / "meta"), use_scaled_rope=True)
    with pytest.raises(InputError, match="Add rope_scale_factor"):
        NativeModel(folder)
    assert NativeModel(set_params(folder, rope_scale_factor=16.0)).config == NativeModel(model).config


@pytest.mark.slow
def test_params_may_lie_elsewhere_or_inside_the_pickle(qtool, model, tmp_path):
    folder = layouts.torchchat(model, tmp_path / "chat")
    params, options = (
        (folder / "params.json").rename(tmp_path / "mine.json"),
        ["--prompt", "The", "--max-new-tokens", 6],
    )
    qtool("generate", folder, *options).refused(2, "--params-path")
    assert qtool("inspect", layouts.meta(model, tmp_path / "meta"), "--json").json["format"] == "meta"
    expected = qtool("generate", model, *options).out
    assert qtool("generate", folder, *options, "--params-path", params).out == expected
    assert qtool("generate", folder, *options, "--params-path", model / "config.json").out == expected
    tensors = {f"_orig_mod.{key}": tensor for key, tensor in layouts.state(model, layouts.META).items()}
    torch.save({"model": tensors, "model_args": layouts.params(model)}, folder / "model.pth")
    assert qtool("generate", folder, *options).out == expected


FAULTS = {
    "lacks consolidated.00.pth": lambda f: (f / "consolidated.00.pth").unlink(),
    "q_proj.weight .* not": lambda f: (f / "consolidated.01.pth").unlink(),
    "cut short": lambda f: os.truncate(f / "consolidated.01.pth", 9000),
    "not slices of one model": lambda f: torch.save({"a": torch.ones(1)}, f / "consolidated.01.pth"),
    "not a tensor": lambda f: torch.save({"a": "b"}, f / "consolidated.01.pth"),
    "sets moe": lambda f: set_params(f, moe={"num_experts": 8}),
    "n_heads .* 'four'": lambda f: set_params(f, n_heads="four"),
    "use_scaled_rope in .*params.json is 'false'": lambda f: set_params(f, use_scaled_rope="false"),
    "rope_scaling in .*params.json is 'none'": lambda f: set_params(f, rope_scaling="none"),
    "norm_eps in .*params.json is 'n/a'": lambda f: set_params(f, norm_eps="n/a"),
    "n_kv_heads in .*params.json is '2'": lambda f: set_params(f, n_kv_heads="2"),
}


@pytest.mark.parametrize("words", FAULTS)
def test_a_fault_is_named(model, tmp_path, words):
    FAULTS[words](folder := layouts.meta(model, tmp_path / "meta", 2))
    with pytest.raises(InputError, match=words):
        NativeModel(folder)


@pytest.mark.thorough
@pytest.mark.parametrize("release, rows", [("llama3", 128256), ("llama2", 32000)])
def test_torchchats_line_with_the_real_tokenizer(qtool, tmp_path, release, rows):
    if not (data := os.environ.get("QTOOL_TEST_DATA")):
        pytest.skip("QTOOL_TEST_DATA is not set")
    model = tiny.write(tmp_path / "m", vocab_size=rows, hidden_size=64, num_hidden_layers=1)
    folder = layouts.torchchat(model, tmp_path / "chat")
    for file in folder.glob("tokenizer*"):
        file.unlink()
    shutil.copyfile(Path(data, "tokenizers", release, "tokenizer.model"), folder / "tokenizer.model")
    source = ["--checkpoint-path", folder / "model.pth"]
    assert (
        qtool("export", *source, "--dtype", "bf16", "--quant", GPTQ, "--output-dso-path", "model.so").code
        == 0
    )
    result = qtool(
        "generate", "--dso-path", "model.so", "--chat", "--prompt", "Hi", "--max-new-tokens", 3, "--json"
    )
    assert len(result.json["samples"][0]["tokens"]) == 3

    from transformers import AutoTokenizer

    assert qtool("export", *source, "--format", "hf", "-o", "hf").code == 0
    assert_close(tiny.transformers_logits("hf"), tiny.logits(model), atol=2e-3, rtol=0)
    ours, theirs, text = (
        NativeModel(folder).tokenizer,
        AutoTokenizer.from_pretrained("hf"),
        tiny.prose()[:9000] + " 東京 🦙 12345",
    )
    assert theirs.encode(text) == ours.encode(text)
    messages = [{"role": "user", "content": "Hi"}]
    assert theirs.apply_chat_template(messages, add_generation_prompt=True)["input_ids"] == ours.encode_chat(
        messages
    )
