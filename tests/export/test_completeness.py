"""A folder has every tensor and file of its source, and one that has not is never published."""

import json
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from qtool.formats.stored import Stored
from qtool.models import extra_files, saving
from qtool.models.native import NativeModel
from tests.helpers import architectures, tiny, wrappers

INT8 = {"linear:int8": {}}
DRAFT = "mtp.fc.weight"


def tensors_of(folder):
    files = Path(folder).glob("*.safetensors")
    return {name: tensor for file in files for name, tensor in load_file(file).items()}


def assert_nothing_is_lost(source, output):
    """Each tensor must be unchanged, unless the output has scales for it."""
    written = tensors_of(output)
    for name, tensor in tensors_of(source).items():
        if f"{name}_scale" not in written:
            assert written[name].dtype == tensor.dtype and written[name].equal(tensor), name


def with_draft(folder, rows=8):
    return tiny.edit(folder, lambda tensors: tensors.update({DRAFT: torch.randn(rows, 64)}))


@pytest.mark.slow
@pytest.mark.parametrize(
    "family",
    [
        "gemma3",
        "qwen3_5",
        *(
            pytest.param(family, marks=pytest.mark.thorough)
            for family in ("gemma4", "idefics3", "mistral3", "qwen3_vl")
        ),
    ],
)
def test_a_model_keeps_its_towers_and_loads_as_what_it_was(qtool, tmp_path, family):
    source = wrappers.write(tmp_path / "m", family)
    assert (
        qtool("quantize", source, "--quant", INT8, "--for", "transformers", "-o", "out", "--no-verify").code
        == 0
    )
    assert_nothing_is_lost(source, "out")
    assert Path("out/preprocessor_config.json").is_file()
    assert 0 < tiny.kl(wrappers.text_logits(source), wrappers.text_logits("out")) < 0.005


@pytest.mark.slow
@pytest.mark.parametrize("as_published", [True, False])
def test_gemma_3_sees_a_picture_after_quantizing_and_converting(qtool, tmp_path, as_published, seed):
    source = wrappers.write(tmp_path / "m", "gemma3", save_original_format=as_published)
    spec = {"linear:int8": {"groupsize": 32}}
    assert qtool("quantize", source, "--quant", spec, "-o", "out", "--no-verify").code == 0
    assert qtool("export", "out", "--format", "hf", "-o", "floats", "--no-verify").code == 0
    assert tensors_of("floats").keys() == tensors_of(source).keys()

    ids = torch.tensor([[wrappers.IMAGE_TOKEN] * 4 + tiny.IDS[:12]])
    picture, other_picture = torch.randn(2, 1, 3, 8, 8)
    with torch.no_grad():
        expected = wrappers.load(source)(input_ids=ids, pixel_values=picture).logits
        for folder in ("out", "floats"):
            model = wrappers.load(folder)
            assert tiny.kl(expected, model(input_ids=ids, pixel_values=picture).logits) < 0.001
            assert tiny.kl(expected, model(input_ids=ids, pixel_values=other_picture).logits) > 0.01


@pytest.mark.slow
def test_a_gguf_says_that_it_holds_text_only(qtool, tmp_path):
    source = wrappers.write(tmp_path / "m", "gemma3")
    written = qtool("export", source, "--quant", INT8, "-o", "out.gguf", "--no-verify", "--json").json
    assert any("takes text and no images" in warning for warning in written["warnings"])
    assert tiny.kl(wrappers.text_logits(source), tiny.logits(Path("out.gguf"))) < 0.001


@pytest.mark.slow
@pytest.mark.parametrize("format", ["gptq", pytest.param("awq", marks=pytest.mark.thorough)])
def test_gemma_3_keeps_its_tower_in_another_format(qtool, tmp_path, format):
    source = wrappers.write(tmp_path / "m", "gemma3", torch.float16)
    spec = {"linear:int4": {"groupsize": 32, "symmetric": format == "gptq"}}
    assert qtool("export", source, "--quant", spec, "--format", format, "-o", "out", "--no-verify").code == 0
    assert qtool("export", "out", "--format", "hf", "-o", "floats", "--no-verify").code == 0
    written = tensors_of("floats")
    for name, tensor in tensors_of(source).items():
        assert written[name].equal(tensor) or name.startswith("language_model.model.layers.")


@pytest.mark.parametrize("family", ["llama", "olmo2"])
def test_heads_that_predict_further_tokens_are_kept(qtool, tmp_path, family):
    source = tiny.configure(
        with_draft(architectures.write(tmp_path / "m", family)), num_nextn_predict_layers=1
    )
    extra_block = {
        "model.layers.2.eh_proj.weight": torch.randn(64, 128),
        "model.layers.2.hnorm.weight": torch.ones(64),
    }
    tiny.edit(source, lambda tensors: tensors.update(extra_block))
    assert qtool("quantize", source, "--quant", INT8, "-o", "out", "--no-verify").code == 0
    assert_nothing_is_lost(source, "out")
    assert {DRAFT, *extra_block} <= json.loads(Path("out/model.safetensors.index.json").read_text())[
        "weight_map"
    ].keys()
    assert json.loads(Path("out/config.json").read_text())["num_nextn_predict_layers"] == 1


def test_a_value_head_is_kept_outside_the_index(qtool, model):
    tiny.edit(model, lambda tensors: tensors.update({"v_head.summary.weight": torch.randn(1, 96)}))
    result = qtool("export", model, "--quant", INT8, "--format", "compressed-tensors", "-o", "out", "--json")
    assert "unused.safetensors" in result.json["warnings"][0]
    assert_nothing_is_lost(model, "out")
    assert "v_head" not in Path("out/model.safetensors.index.json").read_text()


@pytest.mark.parametrize("family", ["llama", "olmo2"])
def test_a_large_copied_tensor_is_never_held_whole(qtool, tmp_path, monkeypatch, family):
    monkeypatch.setattr(saving, "_COPIED_SHARD_ELEMENTS", 1000)
    monkeypatch.setattr("qtool.checkpoint.streaming._ELEMENTS_AT_ONCE", 1000)
    source = with_draft(architectures.write(tmp_path / "m", family), rows=100)
    sizes = []
    read = Stored.read

    def recorded(stored, *arguments, **keywords):
        tensor = read(stored, *arguments, **keywords)
        if stored.name == DRAFT:
            sizes.append(tensor.numel())
        return tensor

    monkeypatch.setattr(Stored, "read", recorded)
    arguments = ["--quant", INT8, "--format", "compressed-tensors", "--no-verify"]
    assert qtool("export", source, *arguments, "-o", "out").code == 0
    assert_nothing_is_lost(source, "out")
    assert max(sizes) <= 1000


def forget_the_copied_tensors(monkeypatch):
    open_model = NativeModel.__init__

    def forgetful(model, *arguments, **keywords):
        open_model(model, *arguments, **keywords)
        model.outline = replace(model.outline, copied={})

    monkeypatch.setattr(NativeModel, "__init__", forgetful)


def round_the_copied_tensors(monkeypatch):
    monkeypatch.setattr(saving, "_read_copied", lambda checkpoint, name: checkpoint[name].half().float())


def forget_the_files(monkeypatch):
    monkeypatch.setattr(extra_files.ExtraFiles, "copy_to", lambda files, folder: None)


def empty_the_files(monkeypatch):
    monkeypatch.setattr(extra_files.shutil, "copyfile", lambda source, copy: copy.touch())


@pytest.mark.parametrize(
    ("fault", "finding"),
    [
        (forget_the_copied_tensors, f"lacks the source's tensor {DRAFT}"),
        (round_the_copied_tensors, f"{DRAFT} differs"),
        (forget_the_files, "lacks the source's file processor_config.json"),
        (empty_the_files, "processor_config.json differs"),
    ],
)
def test_a_folder_that_has_lost_something_is_not_published(qtool, model, monkeypatch, fault, finding):
    (with_draft(model) / "processor_config.json").write_text("{}")
    fault(monkeypatch)
    qtool("quantize", model, "--quant", INT8, "-o", "out", "--no-verify").refused(4, finding)
    assert not Path("out").exists()
