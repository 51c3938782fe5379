"""A dry run, and a refusal that config and headers allow, download no weights."""

import gc
import json
import tempfile
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from qtool import api, hub
from qtool.api.sources import find_source
from qtool.models.native import NativeModel
from tests.helpers import tiny

REPO = "acme/tiny"
GPTQ = {"linear:int4-gptq": {"groupsize": 32, "calibration_limit": 4}}
UNEVEN = {"linear:int4": {"groupsize": 48}}


@pytest.fixture
def publish(stand_in, qtool, tmp_path, monkeypatch):
    (tmp_path / "scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "scratch"))
    return lambda folder, name=REPO: stand_in.publish(
        name, {f.name: f.read_bytes() for f in folder.iterdir()}
    )


def share_sent(server):
    """The share of the published weights' bytes that has been served."""
    sizes = {
        name: len(data) for name, data in server.blobs.values() if name.endswith((".safetensors", ".bin"))
    }
    return sum(server.sent.get(name, 0) for name in sizes) / sum(sizes.values())


def pickled(folder):
    torch.save(load_file(folder / "model.safetensors"), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    return folder


def lora(folder, base):
    folder.mkdir()
    rows, columns = load_file(base / "model.safetensors")["model.layers.0.self_attn.q_proj.weight"].shape
    name = "base_model.model.model.layers.0.self_attn.q_proj.lora_{}.weight"
    tensors = {name.format("A"): torch.ones(2, columns) / 99, name.format("B"): torch.ones(rows, 2)}
    save_file(tensors, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": 2, "lora_alpha": 4, "base_model_name_or_path": REPO}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return folder


@pytest.mark.slow
def test_a_preview_opens_as_the_model_does_and_leaves_nothing(stand_in, publish, model, tmp_path):
    publish(model)
    preview = find_source(REPO)
    assert NativeModel(preview.path).checkpoint.shapes == NativeModel(model).checkpoint.shapes
    assert share_sent(stand_in) < 0.01 and not hub.cached()
    assert (preview.path / "model.safetensors").stat().st_size == 0
    del preview
    gc.collect()
    assert not list((tmp_path / "scratch").iterdir())


@pytest.mark.parametrize("ranges", [True, False])
def test_a_tensor_that_is_read_from_a_preview_is_the_true_one(stand_in, publish, model, ranges):
    publish(model)
    stand_in.honour_ranges = ranges
    preview = find_source(REPO)
    name = "model.layers.1.mlp.up_proj.weight"
    assert torch.equal(
        NativeModel(preview.path).checkpoint[name], load_file(model / "model.safetensors")[name]
    )


def test_the_commit_that_was_checked_is_the_one_downloaded(stand_in, publish, model):
    commit = publish(model)
    preview = find_source(REPO)
    wanted = {file.name: file.read_bytes() for file in model.iterdir()}
    publish(tiny.configure(model, rope_theta=5.0))
    whole = hub.complete(preview)
    assert whole.revision == commit and whole == hub.where(REPO)
    assert {file.name: file.read_bytes() for file in whole.path.iterdir()} == wanted
    assert stand_in.sent["tokenizer.json"] == len(wanted["tokenizer.json"])


@pytest.mark.parametrize("save", [Path, pickled])
def test_download_refuses_a_family_that_cannot_be_read(stand_in, publish, qtool, model, save):
    publish(save(tiny.configure(model, model_type="made_up")))
    qtool("download", REPO).refused(2, "made_up")
    assert share_sent(stand_in) < 0.01 and not hub.cached()


def test_download_refuses_what_the_headers_show(stand_in, publish, qtool, model):
    publish(tiny.edit(model, lambda tensors: tensors.pop("model.norm.weight")))
    qtool("download", REPO).refused(2, REPO, "model.norm.weight")
    (model / "model.safetensors").write_bytes((model / "model.safetensors").read_bytes()[:-100])
    publish(model)
    qtool("download", REPO).refused(2, REPO, "cut short")
    assert share_sent(stand_in) < 0.02


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen2", "phi3"])
def test_good_pickles_are_downloaded(publish, qtool, tmp_path, family):
    folder = pickled(tiny.family(tmp_path / "source", family))
    publish(folder)
    assert torch.equal(tiny.logits(Path(qtool("download", REPO, "--json").json["path"])), tiny.logits(folder))


@pytest.mark.slow
@pytest.mark.parametrize("format", ["compressed-tensors", "gptq"])
def test_a_quantized_model_is_previewed_from_its_bookkeeping_alone(stand_in, publish, model, format):
    publish(api.export(model, {"linear:int4": {"groupsize": 32}}, "out", format=format).path)
    preview = find_source(REPO)
    assert NativeModel(preview.path).schemes == NativeModel(Path("out")).schemes
    assert share_sent(stand_in) < 0.05


@pytest.mark.slow
@pytest.mark.parametrize("save", [Path, pickled])
def test_a_dry_run_plans_from_headers_what_it_would_from_the_weights(stand_in, publish, qtool, model, save):
    publish(save(model))
    for command, *rest in (["quantize"], ["export", "--format", "gguf"]):
        arguments = [*rest, "--quant", GPTQ, "-o", "out", "--dry-run", "--json"]
        remote = qtool(command, REPO, *arguments).json
        local = qtool(command, model, *arguments).json
        for key in ("plan", "estimated_bytes", "calibration"):
            assert remote[key] == local[key]
    assert share_sent(stand_in) < 0.02 and not hub.cached()


@pytest.mark.slow
def test_a_dry_run_of_an_adapter_fetches_neither_it_nor_its_base(stand_in, publish, qtool, model, tmp_path):
    publish(model)
    publish(lora(tmp_path / "lora", model), "acme/lora")
    assert qtool("quantize", "acme/lora", "--quant", "int8", "--dry-run", "--json").json["plan"]
    assert share_sent(stand_in) < 0.02 and not hub.cached()
    api.export("acme/lora", output="from-hub", format="hf")
    api.export(model, output="from-disk", format="hf", adapter=tmp_path / "lora")
    assert torch.equal(tiny.logits(Path("from-hub")), tiny.logits(Path("from-disk")))


def test_a_pickled_adapter_is_downloaded(publish, qtool, model, tmp_path):
    publish(model)
    folder = lora(tmp_path / "lora", model)
    torch.save(load_file(folder / "adapter_model.safetensors"), folder / "adapter_model.bin")
    (folder / "adapter_model.safetensors").unlink()
    publish(folder, "acme/lora")
    assert Path(qtool("download", "acme/lora", "--json").json["path"], "adapter_model.bin").is_file()


def test_an_adapter_beside_a_model_is_not_passed_over(stand_in, publish, qtool, model, tmp_path):
    for file in lora(tmp_path / "lora", model).iterdir():
        file.rename(model / file.name)
    publish(model)
    qtool("download", REPO).refused(2, "whether the adapter is merged")
    assert share_sent(stand_in) == 0


def test_an_index_that_outlived_its_shards_is_passed_over(publish, qtool, model):
    index = {"weight_map": {"model.norm.weight": "model-00001-of-00002.safetensors"}}
    (model / "model.safetensors.index.json").write_text(json.dumps(index))
    publish(model)
    assert torch.equal(tiny.logits(Path(qtool("download", REPO, "--json").json["path"])), tiny.logits(model))


REFUSALS = {
    "a group size": (["quantize", REPO, "--quant", UNEVEN], "48"),
    "an output that exists": (["quantize", REPO, "--quant", "int8", "-o", "text.txt"], "text.txt"),
    "a calibration file": (["quantize", REPO, "--quant", GPTQ, "--calibration", "no.csv"], "no.csv"),
    "an adapter": (["quantize", REPO, "--quant", "int8", "--adapter", "no-lora"], "no-lora"),
    "a format": (["export", REPO, "--quant", {"linear:fp8": {}}, "-o", "a.gguf"], "cannot hold FP8"),
    "a context": (["export", REPO, "-o", "a.so", "--max-seq-length", 10**6], "--max-seq-length"),
    "a prompt": (["generate", REPO, "--prompt", "the " * 5000], "prompt"),
    "a spec to run": (["generate", REPO, "--prompt", "a", "--quant", UNEVEN], "48"),
    "ranks": (["generate", REPO, "--prompt", "a", "--tensor-parallel", 3], "3"),
    "a window": (["eval", REPO, "--text", "text.txt", "--seq-length", 10**6], "--seq-length"),
    "a column": (["eval", REPO, "--text", "text.txt#body"], "body"),
    "a report": (["eval", REPO, "--text", "text.txt", "--report", "text.txt"], "text.txt"),
    "a spec to score": (
        ["eval", "local", "--text", "text.txt", "--quant", UNEVEN, "--reference", REPO],
        "48",
    ),
    "a reference": (["eval", REPO, "--text", "text.txt", "--reference", "./absent"], "absent"),
    "a gate": (["eval", REPO, "--text", "text.txt", "--reference", REPO, "--max-kl", 1], "could not fail"),
}


@pytest.mark.slow
@pytest.mark.parametrize("wrong", REFUSALS)
def test_a_refusal_downloads_no_weights(stand_in, publish, qtool, model, text, wrong):
    publish(model)
    text.rename("text.txt")
    Path("local").symlink_to(model)
    arguments, word = REFUSALS[wrong]
    qtool(*arguments).refused(2, word)
    assert share_sent(stand_in) < 0.02 and not hub.cached()


@pytest.mark.slow
@pytest.mark.parametrize("command", ["quantize", "generate", "eval"])
def test_work_is_done_on_the_real_weights(stand_in, publish, qtool, model, text, command):
    publish(model)
    arguments, result = {
        "quantize": (["--quant", "int8", "-o", "out", "--force"], lambda found: found["verification"]),
        "generate": (["--prompt", "The", "--max-new-tokens", 8], lambda found: found["samples"][0]["text"]),
        "eval": (["--text", text, "--limit", 1, "--reference", model], lambda found: found),
    }[command]
    remote = qtool(command, REPO, *arguments, "--json").json
    assert result(remote) == result(qtool(command, model, *arguments, "--json").json)
    assert 1 <= share_sent(stand_in) < 1.05
