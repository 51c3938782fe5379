"""GGUF files of the families with experts, recurrent blocks or other blocks of their own.

llama.cpp runs each file, and transformers is the judge.
"""

from pathlib import Path

import pytest
import torch

from qtool.errors import InputError
from qtool.export.gguf import architecture
from qtool.models.families import read_config
from qtool.models.native import NativeModel
from qtool.numerics.weight import dense
from tests.helpers import families, tiny
from tests.helpers.gguf_files import distance
from tests.helpers.llama_cpp import needs_llama_cpp, run

TEXT = tiny.prose()[:120]
YARN = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 32}
# Three value heads for each key head make the heads' order differ from its inverse.
DELTA_NET = {"linear_key_head_dim": 32, "linear_num_value_heads": 6}
SLIDING, FULL = "sliding_attention", "full_attention"

# Each case is a tiny checkpoint, with the changes under which llama.cpp can run it.
CASES = {
    "granitemoe": ("granitemoe", {}),
    "qwen3_moe": ("qwen3_moe", {}),
    "mixtral": ("mixtral", {"sliding_window": None}),
    "gpt_oss": ("gpt_oss", {"rope_scaling": YARN}),
    "gpt_oss, tied, with another period": (
        "gpt_oss",
        {"rope_scaling": YARN, "tie_word_embeddings": True}
        | {"num_hidden_layers": 3, "layer_types": [SLIDING, SLIDING, FULL]},
    ),
    "glm4_moe": ("glm4_moe", {}),
    "glm4_moe without groups": (
        "glm4_moe",
        {"topk_group": 4, "norm_topk_prob": False, "use_qk_norm": False, "first_k_dense_replace": 0},
    ),
    "qwen3_5": ("qwen3_5", DELTA_NET),
    "qwen3_5_text": ("qwen3_5_text", DELTA_NET | {"linear_num_key_heads": 6}),
    "qwen3_5_moe": ("qwen3_5_moe", DELTA_NET),
    "lfm2": ("lfm2", {}),
    "lfm2, untied": ("lfm2_biased", {"conv_bias": False}),
    "lfm2_vl": ("lfm2_vl", {}),
    "gemma4": ("gemma4", {}),
    "gemma4_text_k_eq_v": ("gemma4_text_k_eq_v", {}),
    "gemma4_unified": ("gemma4_unified", {}),
    "mistral3": ("mistral3", {}),
    "mistral3_ministral3": ("mistral3_ministral3", {}),
    "olmo3": ("olmo3", {}),
    "olmo3, tied, without windows": ("olmo3", {"layer_types": [FULL, FULL], "tie_word_embeddings": True}),
    "glm4": ("glm4", {}),
}
USUAL = ("gpt_oss", "qwen3_5_moe", "gemma4")
# Groups of a whole row span several of DeltaNet's heads, and zero points make the type Q4_1.
SPEC = {
    "linear:int4": {"groupsize": 32},
    "embedding": {"bitwidth": 8},
    "overrides": [{"match": "*.o*_proj", "use": {"linear:int4": {"symmetric": False, "groupsize": 0}}}],
}


def cases(usual):
    return [pytest.param(name, marks=() if name in usual else pytest.mark.thorough) for name in CASES]


def write(folder, case):
    name, changes = CASES[case]
    return families.write(folder, name, **changes)


def assert_same_weights(path, source):
    read, given = NativeModel(path), NativeModel(source)
    assert read.schemes == given.schemes
    for name in given.outline.tensor_shapes:
        found, expected = (dense(each.checkpoint[each.stored_name(name)]) for each in (read, given))
        torch.testing.assert_close(found, expected, atol=1e-3 if given.schemes else 1e-6, rtol=0, msg=name)


@needs_llama_cpp
@pytest.mark.slow
@pytest.mark.parametrize("case", cases(USUAL))
def test_a_float_file_gives_transformers_logits_and_converts_back(qtool, tmp_path, case):
    model = write(tmp_path / "m", case)
    assert qtool("export", model, "-o", "m.gguf").code == 0
    ids, logits = run("m.gguf", TEXT)
    assert ids == NativeModel(model).tokenizer.encode(TEXT) and len(ids) > 32
    expected = families.logits(model, ids)
    assert distance(logits, expected[-1]) < 0.004

    assert distance(tiny.logits(Path("m.gguf"), ids), expected) < 1e-4
    assert qtool("export", "m.gguf", "--format", "hf", "-o", "back").code == 0
    assert distance(families.logits(Path("back"), ids), expected) < 1e-4


@needs_llama_cpp
@pytest.mark.slow
@pytest.mark.parametrize("case", cases(["qwen3_5_moe"]))
def test_a_quantized_file_gives_transformers_logits_and_reads_back(qtool, tmp_path, case):
    model = write(tmp_path / "m", case)
    assert qtool("quantize", model, "--quant", SPEC, "-o", "quantized").code == 0
    assert qtool("export", "quantized", "--format", "hf", "-o", "floats").code == 0
    assert qtool("export", "quantized", "-o", "m.gguf").code == 0
    ids, logits = run("m.gguf", TEXT)
    # llama.cpp rounds the inputs of a quantized product to 8 bits.
    assert distance(logits, families.logits(Path("floats"), ids)[-1]) < 0.04
    assert_same_weights(Path("m.gguf"), Path("quantized"))


@needs_llama_cpp
@pytest.mark.slow
def test_gpt_oss_runs_with_llama_cpps_yarn_and_says_so(qtool, tmp_path):
    model = families.write(tmp_path / "m", "gpt_oss")
    assert "YaRN's ramp" in " ".join(qtool("export", model, "-o", "m.gguf", "--json").json["warnings"])
    ids, logits = run("m.gguf", TEXT)
    rounded = families.logits(tiny.configure(model, rope_scaling=YARN), ids)
    assert distance(logits, rounded[-1]) < 0.004


@needs_llama_cpp
@pytest.mark.thorough
def test_delta_net_heads_that_are_not_whole_blocks_keep_their_output_float(qtool, tmp_path):
    model = families.write(tmp_path / "m", "qwen3_5_text", linear_value_head_dim=16)
    assert qtool("quantize", model, "--quant", "q8_0", "-o", "quantized").code == 0
    qtool("export", "quantized", "-o", "m.gguf").refused(2, "linear_attn.out_proj", "whole blocks")

    assert "whole blocks" in qtool("export", model, "--quant", "q8_0", "-o", "m.gguf").err
    schemes = NativeModel(Path("m.gguf")).schemes
    assert "model.layers.0.linear_attn.in_proj_z" in schemes
    assert "model.layers.0.linear_attn.out_proj" not in schemes
    ids, logits = run("m.gguf", TEXT)
    assert distance(logits, families.logits(model, ids)[-1]) < 0.04


@pytest.mark.thorough
@pytest.mark.parametrize("case", ["granitemoe", "gpt_oss", "qwen3_5_moe", "gemma4", "glm4"])
def test_a_bfloat16_file_is_quantized_as_its_source_is_and_generates(qtool, tmp_path, case):
    name, changes = CASES[case]
    model = families.write(tmp_path / "m", name, torch.bfloat16, **changes)
    for source, options, path in [
        (model, [], "float.gguf"),
        (model, ["--quant", SPEC], "direct.gguf"),
        ("float.gguf", ["--quant", SPEC], "again.gguf"),
    ]:
        command = ("export", source, *options, "-o", path, "--json")
        estimated = qtool(*command, "--dry-run").json["estimated_bytes"]
        assert qtool(*command).json["size_bytes"] == pytest.approx(estimated, rel=0.02)
    assert_same_weights(Path("again.gguf"), Path("direct.gguf"))
    assert qtool("generate", "again.gguf", "--prompt", "a", "--max-new-tokens", 3).code == 0


@needs_llama_cpp
@pytest.mark.thorough
def test_gptq_goes_straight_to_a_file_of_experts(qtool, tmp_path):
    model = write(tmp_path / "m", "granitemoe")
    spec = {"linear:int4-gptq": {"groupsize": 32, "calibration_limit": 4, "calibration_seq_length": 64}}
    assert qtool("export", model, "--quant", spec, "-o", "m.gguf").code == 0
    assert qtool("export", "m.gguf", "--format", "hf", "-o", "floats").code == 0
    ids, logits = run("m.gguf", TEXT)
    assert distance(logits, families.logits(Path("floats"), ids)[-1]) < 0.04


@pytest.mark.thorough
def test_experts_of_different_types_are_refused(qtool, tmp_path):
    spec = {"linear:int4": {"groupsize": 32}, "overrides": [{"match": "*.experts.1.*", "use": None}]}
    model = families.write(tmp_path / "m", "qwen3_moe")
    result = qtool("export", model, "--quant", spec, "-o", "m.gguf")
    result.refused(2, "experts.1")
    assert "Quantizing" not in result.err


@pytest.mark.parametrize(
    "name, changes, words",
    [
        ("qwen3_moe", {"norm_topk_prob": False}, "norm_topk_prob"),
        ("qwen3_moe", {"mlp_only_layers": [0]}, "mlp_only_layers"),
        ("qwen3_moe", {"mlp_only_layers": [0, 1]}, "no experts"),
        ("qwen3_moe", {"attention_bias": True}, "a bias in"),
        ("qwen3_moe", {"num_experts": 513, "num_hidden_layers": 1}, "more than 512 experts"),
        ("qwen3_moe", {"rope_scaling": YARN | {"truncate": False}}, "yarn"),
        ("gpt_oss", {"swiglu_limit": 5.0}, "swiglu_limit"),
        ("gpt_oss", {"attention_bias": False}, "attention_bias"),
        ("gpt_oss", {"layer_types": [FULL, SLIDING]}, "layer_types"),
        ("gpt_oss", {"layer_types": [FULL, FULL]}, "no sliding window"),
        ("gpt_oss", {"rope_scaling": YARN | {"beta_fast": 16.0}}, "yarn"),
        ("qwen3_5_text", {}, "linear_key_head_dim"),
        ("qwen3_5_text", {"layer_types": [FULL, "linear_attention", FULL]}, "layer_types"),
        ("qwen3_5_text", {"attention_bias": True}, "a bias in"),
        ("lfm2_biased", {}, "a bias in"),
        ("gemma4_text", {"layer_types": [SLIDING, FULL, SLIDING, SLIDING, FULL]}, "num_kv_shared_layers"),
        ("gemma4_text", {"attention_bias": True}, "a bias in"),
        ("olmo3", {"head_dim": 16}, "head_dim"),
        ("olmo3", {"rope_theta": 1e4}, "rope_theta"),
        ("olmo3", {"attention_bias": True}, "a bias in"),
    ],
)
def test_a_setting_that_llama_cpp_would_ignore_is_refused(name, changes, words):
    config = read_config(families.config_of(name, **changes))
    with pytest.raises(InputError, match=f"llama.cpp cannot run .*{words}.*Export another format"):
        architecture.check(config, tied=config.tied)


@pytest.mark.slow
def test_the_refusal_comes_before_any_work(qtool, tmp_path):
    model = families.write(tmp_path / "m", "qwen3_moe_mixed")
    result = qtool("export", model, "--quant", "q4_0", "-o", "m.gguf")
    result.refused(2, "mlp_only_layers")
    assert "Quantizing" not in result.err and not list(Path().iterdir())
