"""config.json as people edit it and leave it, and as outputs carry it."""

import json
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

from qtool.errors import InputError
from qtool.models.families import FAMILIES, read_config
from qtool.models.native import NativeModel
from qtool.models.saved_config import config_for
from tests.helpers import tiny

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
LINEAR = {"type": "linear", "factor": 4.0}


def as_version_5_saves(model):
    config = tiny.transformers_model(model).config.to_dict()
    assert "rope_theta" not in config and "rope_scaling" not in config
    (model / "config.json").write_text(json.dumps(config))
    return model


@pytest.mark.parametrize("family, block", [("qwen3", YARN), ("smollm3", LINEAR), ("gemma3_text", LINEAR)])
def test_a_pasted_scaling_block_keeps_theta(tmp_path, family, block):
    kind = {"rope_type": block.get("rope_type", "linear")}
    meant = tiny.family(tmp_path / "meant", family, rope_theta=300.0, rope_scaling=block | kind)
    given = as_version_5_saves(tiny.family(tmp_path / "given", family, rope_theta=300.0, rope_scaling=None))
    tiny.configure(given, rope_scaling=block)
    assert_close(tiny.logits(given), tiny.transformers_logits(meant), atol=2e-3, rtol=0)


SAVED = {
    "llama": {"rope_theta": 300.0},
    "qwen3": {"rope_theta": 300.0, "rope_scaling": YARN},
    "mistral": {"rope_scaling": {"type": "dynamic", "factor": 2.0}},
    "gemma3_text": {"rope_theta": 300.0, "rope_local_base_freq": 20.0},
    "phi3": {"rope_theta": 300.0},
    "smollm3": {},
}


@pytest.mark.slow
@pytest.mark.parametrize("family", SAVED)
def test_a_saved_config_has_both_spellings_and_each_is_enough(tmp_path, family):
    model = as_version_5_saves(tiny.family(tmp_path / "m", family, **SAVED[family]))
    expected = tiny.transformers_logits(model)
    opened = NativeModel(model)
    saved = config_for(opened, opened.confirm_tied())
    assert saved["dtype"] == saved["torch_dtype"] == "float32"
    old_keys = ("rope_theta", "rope_scaling", "rope_local_base_freq")
    new_keys = ("rope_parameters", "layer_types") if family == "gemma3_text" else ("rope_parameters",)
    for unread in ((), old_keys, new_keys):
        config = {key: value for key, value in saved.items() if key not in unread}
        (model / "config.json").write_text(json.dumps(config))
        assert tiny.transformers_logits(model).equal(expected)
        assert read_config(config) == opened.config
    if family == "phi3":  # Version 4 refuses any other key.
        assert saved["rope_scaling"].keys() == {"type", "short_factor", "long_factor"}


@pytest.mark.parametrize("family", FAMILIES)
def test_a_saved_config_names_transformers_own_class(tmp_path, family):
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    saved = config_for(NativeModel(tiny.write(tmp_path / "m", family)), tied=False)
    assert saved["architectures"] == [MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[family]]


def test_a_saved_config_names_no_local_path(model):
    training = {"_name_or_path": "runs/private", "data": "/home/private/rows", "runs": [{"in": "/private"}]}
    tiny.configure(model, _name_or_path="/home/private/base", training=training)
    assert "private" not in json.dumps(config_for(NativeModel(model), tied=False))


def test_ministral_has_a_window_in_some_layers(tmp_path):
    kinds = ["full_attention", "sliding_attention"]
    model = tiny.write(tmp_path / "m", "ministral", sliding_window=9, layer_types=kinds)
    assert_close(tiny.logits(model), tiny.transformers_logits(model), atol=2e-3, rtol=0)


@pytest.mark.parametrize(
    "classes",
    [
        {"AutoModelForCausalLM": "modeling_damped.DampedForCausalLM"},
        {"AutoModelForCausalLM": "org/other--modeling_llama.LlamaForCausalLM"},
        {"AutoModel": "modeling_bidirectional.Encoder"},
        {"AutoConfig": "configuration_own.OwnConfig"},
    ],
)
def test_custom_code_under_a_known_model_type_is_refused(model, classes):
    with pytest.raises(InputError, match=r"auto_map in config\.json"):
        NativeModel(tiny.configure(model, auto_map=classes))


def test_phis_published_code_is_transformers_own(tmp_path, caplog):
    classes = {
        "AutoConfig": "configuration_phi3.Phi3Config",
        "AutoModelForCausalLM": "microsoft/Phi-3-mini-4k-instruct--modeling_phi3.Phi3ForCausalLM",
    }
    model = NativeModel(tiny.family(tmp_path / "m", "phi3", auto_map=classes))
    assert "auto_map" not in config_for(model, tied=False)
    assert "auto_map in config.json names" in caplog.text


@pytest.mark.parametrize("family", ["lfm2_moe", "internlm2"])
def test_an_unknown_family_is_refused_as_that_whatever_its_keys(model, family):
    tiny.edit(
        model, lambda tensors: tensors.update({"model.layers.0.feed_forward.w1.weight": torch.ones(2, 2)})
    )
    with pytest.raises(InputError, match=f"model_type '{family}', an architecture that qtool does not know"):
        NativeModel(tiny.configure(model, model_type=family))


@pytest.mark.slow
@pytest.mark.parametrize(
    "left",
    [
        {"quantization_config": {"quant_method": "bitsandbytes", "load_in_4bit": True}},
        {"quantization_config": {"load_in_8bit": True}},
        {"quantization_config": {"quant_method": "gptq", "bits": 4, "group_size": 32}},
        {"compression_config": {"quant_method": "compressed-tensors", "format": "pack-quantized"}},
    ],
)
def test_leftover_settings_over_float_weights_are_dropped(qtool, model, left):
    expected = tiny.transformers_logits(model)
    result = qtool("export", tiny.configure(model, **left), "--format", "hf", "-o", "out", "--json").json
    assert any(next(iter(left)) in warning for warning in result["warnings"])
    assert not left.keys() & json.loads(Path("out/config.json").read_text()).keys()
    assert tiny.transformers_logits("out").equal(expected)


def test_floats_with_only_some_of_the_parts_of_bitsandbytes_are_refused(model):
    tiny.edit(model, lambda tensors: tensors.update({"lm_head.weight.absmax": torch.ones(8)}))
    with pytest.raises(InputError, match="quantized by bitsandbytes, but the checkpoint lacks"):
        NativeModel(tiny.configure(model, quantization_config={"quant_method": "bitsandbytes"}))
