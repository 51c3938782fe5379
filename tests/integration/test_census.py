"""Every type of causal language model in transformers is quantized, or is refused early by its cause.

The tables below are the source of the count and of the exceptions that the manual gives.
"""

import pytest

from qtool import api
from qtool.errors import InputError

pytest.importorskip("transformers")

from tests.helpers import census

# CI runs these, one for each of the ten families that are most in demand.
SAMPLE = (
    "qwen3_5",
    "qwen3_5_moe",
    "gemma4",
    "qwen3_vl_moe",
    "nemotron_h",
    "gpt_oss",
    "deepseek_v4",
    "glm4_moe_lite",
    "glm5_next",
    "kimi_k25",
)

_DRAFTER = "It drafts tokens from another model's states, and cannot run alone."
_MUSIC = "It continues several codebooks of sound, and has no default config."
NOT_BUILT = {
    "gemma3n": "Its tower needs timm. gemma3n_text is its text model.",
    "gemma4_assistant": _DRAFTER,
    "gemma4_unified_assistant": _DRAFTER,
    "musicgen": _MUSIC,
    "musicgen_melody": _MUSIC,
}

# Each of these is a part of the message with which the type is refused.
_CONV1D = "is a transposed linear (Conv1D), which transformers cannot load quantized"
_OWN_KIND = "is a matrix in a module of its own kind"
_CONVERTED_HEAD = "transformers converts lm_head.weight as it loads"
REFUSED = {
    "blt": "is a matrix outside the blocks",
    "dbrx": f"ffn.experts.mlp.w1 {_OWN_KIND}",
    "dots3_note": "transformers cannot join a tower's",
    "gpt-sw3": _CONV1D,
    "gpt2": _CONV1D,
    "hrm_text": "is a linear that transformers converts as it loads",
    "inkling2_loop_text": _CONVERTED_HEAD,
    "inkling2_text": _CONVERTED_HEAD,
    "jetmoe": f"mlp.input_linear {_OWN_KIND}",
    "llama4": f"experts.gate_up_proj {_OWN_KIND}",
    "llama4_text": f"experts.gate_up_proj {_OWN_KIND}",
    "openai-gpt": _CONV1D,
    "rwkv": "changes its own weights as it runs",
}

# These work, but over a fifth of their blocks' weights may stay float.
_SHARED_BLOCK = "Its attention and MLP are shared by several blocks."
PARTLY_QUANTIZED = {
    "ergo": "transformers converts its shared experts as it loads.",
    "inkling_text": "Its shared experts are no linears.",
    "lara_mini": "transformers splits its linear attention's projections as it loads.",
    "xlm": "Its attention lies in a list beside the blocks.",
    "xlnet": "Its attention has no linears.",
    "zamba": _SHARED_BLOCK,
    "zamba2": _SHARED_BLOCK,
}
_MOST = 0.8
_HALF = 0.5

# transformers loads these types' experts only as floats, so a folder for it leaves them so.
FUSED_EXPERTS = {
    "aria_text",
    "ergo",
    "gemma4",
    "gemma4_text",
    "gpt_oss",
    "granitemoe",
    "granitemoe_swa",
    "granitemoehybrid",
    "granitemoeshared",
    "hy_v4",
    "inkling_text",
    "lara_mini",
    "minimax_m3_vl_text",
    "qwen3_vl_moe",
    "zaya",
}

WORKING = [name for name in census.TYPES if name not in NOT_BUILT and name not in REFUSED]


def marked(types, sample):
    marks = {True: [pytest.mark.slow], False: [pytest.mark.slow, pytest.mark.thorough]}
    return [pytest.param(name, marks=marks[name in sample]) for name in types]


@pytest.mark.parametrize("model_type", marked(WORKING, SAMPLE))
def test_transformers_loads_both_folders_with_the_expected_logits(model_type, tmp_path):
    original = census.Original(census.write(tmp_path / "float", model_type))
    result = census.check(original, tmp_path)
    assert result.quantized_share >= (_HALF if model_type in PARTLY_QUANTIZED else _MOST)
    assert result.loads_experts == (model_type not in FUSED_EXPERTS)


@pytest.mark.parametrize("model_type", marked(REFUSED, ["gpt2", "llama4_text"]))
def test_a_dry_run_refuses_by_the_real_cause(model_type, tmp_path):
    folder = census.write(tmp_path / "float", model_type)
    for spec in (census.ROUNDING, census.GPTQ):
        with pytest.raises(InputError) as refused:
            api.quantize(folder, spec, tmp_path / "out", consumer="transformers", dry_run=True)
        assert REFUSED[model_type] in str(refused.value)


def test_nine_in_ten_of_the_types_that_can_be_built_work():
    assert {*NOT_BUILT, *REFUSED} <= set(census.TYPES)
    assert {*SAMPLE, *PARTLY_QUANTIZED, *FUSED_EXPERTS} <= set(WORKING)
    assert len(WORKING) >= 0.9 * (len(WORKING) + len(REFUSED))
