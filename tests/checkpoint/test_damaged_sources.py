"""Sources whose headers are right and whose data is not, and sources that change while they are read."""

import os
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from qtool import api
from qtool.checkpoint.reader import Checkpoint
from qtool.errors import InputError
from qtool.models.native import NativeModel
from tests.helpers import tiny

WEIGHTS = "model.safetensors"
QUERY = "model.layers.0.self_attn.q_proj.weight"


def blank(file, start, stop=1.0):
    """Write zeros over a share of the file."""
    data = bytearray(file.read_bytes())
    first = int(start * len(data))
    last = int(stop * len(data))
    data[first:last] = bytes(last - first)
    file.write_bytes(data)


def read_all(folder, **options):
    return dict(Checkpoint(folder, **options))


def write_adapter(folder):
    folder.mkdir()
    factors = {}
    for layer in range(2):
        module = f"base_model.model.model.layers.{layer}.self_attn.q_proj"
        factors[f"{module}.lora_A.weight"] = torch.rand(4, 96)
        factors[f"{module}.lora_B.weight"] = torch.zeros(64, 4)
    save_file(factors, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text('{"r": 4, "lora_alpha": 8}')
    return folder


def test_a_source_whose_second_half_is_zeros_is_refused(qtool, model):
    blank(model / WEIGHTS, 0.5)
    qtool("quantize", model, "--quant", "int4", "-o", "out").refused(2, WEIGHTS, "zeros", "cut off")
    qtool("generate", model, "--prompt", "a").refused(2, WEIGHTS, "zeros")
    assert not Path("out").exists()


@pytest.mark.slow
@pytest.mark.parametrize("family", ["llama", "gemma2", "phi3"])
@pytest.mark.parametrize("start, stop", [(0.9, 1), (0.99, 1), (0.9999, 1), (0.1, 0.11), (0.6, 0.61)])
def test_zeros_that_start_inside_a_tensor_are_found(tmp_path, family, start, stop):
    model = tiny.family(tmp_path / "m", family)
    blank(model / WEIGHTS, start, stop)
    with pytest.raises(InputError, match="has zeros"):
        read_all(model)


def test_a_shard_that_holds_only_the_head(model):
    tensors = {name: tensor.clone() for name, tensor in load_file(model / WEIGHTS).items()}
    save_file({"lm_head.weight": tensors.pop("lm_head.weight")}, model / "head.safetensors")
    save_file(tensors, model / "rest.safetensors")
    (model / WEIGHTS).unlink()
    blank(model / "head.safetensors", 0.97)
    with pytest.raises(InputError, match=r"lm_head\.weight in .*head\.safetensors has zeros"):
        read_all(model)


@pytest.mark.slow
def test_a_quantized_shard_and_an_adapter_that_were_cut_off(qtool, model, tmp_path):
    assert qtool("quantize", model, "--quant", "int4", "-o", "out").code == 0
    blank(next(Path("out").glob("model-00002-*")), 0.95)
    with pytest.raises(InputError, match=r"model-00002-.* has zeros"):
        read_all(Path("out"))
    adapter = write_adapter(tmp_path / "lora")
    assert read_all(model, adapter=adapter)[QUERY].equal(read_all(model)[QUERY])
    blank(adapter / "adapter_model.safetensors", 0.5)
    with pytest.raises(InputError, match=r"adapter_model\.safetensors has zeros"):
        read_all(model, adapter=adapter)


@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_zeros_that_real_models_have_are_read(tmp_path, family):
    wholly_zero = ("bias", "1.self_attn.o_proj.weight", "1.mlp.down_proj.weight")
    if family == "gemma2":
        wholly_zero += ("norm.weight",)

    def change(tensors):
        for name, tensor in tensors.items():
            if name.endswith(wholly_zero):
                tensor.zero_()
            elif name.endswith(("embed_tokens.weight", "lm_head.weight", "up_proj.weight")):
                tensor[-40:] = 0
                tensor[20:25] = 0
            elif name.endswith("gate_proj.weight"):
                tensor[tensor.abs() < 0.1] = 0

    model = tiny.edit(tiny.family(tmp_path / "m", family), change)
    found = read_all(model)
    assert all(found[name].equal(tensor) for name, tensor in load_file(model / WEIGHTS).items())


def test_a_tokenizer_that_is_far_too_small_is_refused(qtool, tmp_path):
    model = tiny.write(tmp_path / "m", vocab_size=49152, hidden_size=64, num_hidden_layers=1)
    (model / "tokenizer.json").write_text(tiny.tokenizer_json(512), encoding="utf-8")
    qtool("quantize", model, "--quant", "int4").refused(2, "only 512 tokens", "49152 rows")
    padded = tiny.write(tmp_path / "padded", vocab_size=2048)
    assert NativeModel(padded).tokenizer.vocab_size == tiny.TOKENS


def test_a_tokenizer_that_lacks_the_models_stop_tokens_is_refused(tmp_path):
    model = tiny.write(tmp_path / "m", vocab_size=4096, hidden_size=64, num_hidden_layers=1)
    (model / "generation_config.json").write_text('{"eos_token_id": [4000, 4002]}')
    with pytest.raises(InputError, match="another model's"):
        _ = NativeModel(model).tokenizer


def other_model(model):
    return tiny.edit(Path(shutil.copytree(model, model.with_name("other"))), lambda t: t[QUERY].mul_(2))


def overwrite_keeping_the_time(file, other):
    before = file.stat()
    file.write_bytes(other.read_bytes())
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))


CHANGES = {
    "renamed over": lambda file, other: other.replace(file),
    "overwritten": lambda file, other: shutil.copyfile(other, file),
    "overwritten with its time kept": overwrite_keeping_the_time,
    "removed": lambda file, other: file.unlink(),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_file_that_changes_is_named(model, change):
    other = other_model(model)
    checkpoint = Checkpoint(model)
    CHANGES[change](model / WEIGHTS, other / WEIGHTS)
    with pytest.raises(InputError, match=r"model\.safetensors was changed"):
        checkpoint["lm_head.weight"]


def test_a_link_or_a_new_mode_is_no_change(model):
    checkpoint = Checkpoint(model)
    expected = checkpoint[QUERY]
    os.link(model / WEIGHTS, model.parent / "backup")
    (model / WEIGHTS).chmod(0o444)
    assert checkpoint[QUERY].equal(expected)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["pickle", "adapter", "gguf"])
def test_any_file_of_weights_is_watched(model, tmp_path, kind):
    if kind == "pickle":
        torch.save(load_file(model / WEIGHTS), file := model / "pytorch_model.bin")
        checkpoint = Checkpoint(file)
    elif kind == "adapter":
        file = write_adapter(tmp_path / "lora") / "adapter_model.safetensors"
        checkpoint = Checkpoint(model, adapter=file)
    else:
        file = api.export(model, quant="int4", output=tmp_path / "m.gguf").path
        checkpoint = Checkpoint(file)
    checkpoint[QUERY]
    with file.open("ab") as stream:
        stream.write(b"more")
    with pytest.raises(InputError, match=f"{file.name} was changed"):
        checkpoint[QUERY]


def test_a_run_stops_when_its_source_is_replaced(model, tmp_path):
    other = other_model(model)

    def replace_after_a_block(stage, done, total):
        if stage == "Quantizing" and done == 2:
            (other / WEIGHTS).replace(model / WEIGHTS)

    with pytest.raises(InputError, match=r"model\.safetensors was changed"):
        api.quantize(model, "int4", tmp_path / "out", progress=replace_after_a_block)
    assert not (tmp_path / "out").exists()
