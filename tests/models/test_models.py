"""Our decoder against transformers."""

import pytest
import torch
from torch.testing import assert_close

from qtool.errors import InputError
from qtool.models.native import NativeModel
from tests.helpers import tiny
from tests.helpers.rope_settings import LLAMA3, YARN

MODELS = {
    "llama2": ("llama", {"num_key_value_heads": 4, "head_dim": 24}),
    "biases": ("llama", {"attention_bias": True, "mlp_bias": True}),
    "llama3": ("llama", {"rope_theta": 5e5, "rope_scaling": {"rope_type": "llama3", **LLAMA3}}),
    "rope_parameters": ("llama", {"rope_parameters": {"rope_type": "llama3", "rope_theta": 500.0, **LLAMA3}}),
    "linear": ("llama", {"rope_scaling": {"type": "linear", "factor": 4.0}}),
    "dynamic": ("llama", {"rope_scaling": {"type": "dynamic", "factor": 4.0}}),
    "tied": ("llama", {"tie_word_embeddings": True}),
    "mistral": ("mistral", {"sliding_window": 9}),
    "no window": ("mistral", {"sliding_window": None}),
    "qwen2": ("qwen2", {"head_dim": 24, "sliding_window": 9}),
    "qwen2 window": ("qwen2", {"sliding_window": 9, "use_sliding_window": True, "max_window_layers": 1}),
    "qwen3": ("qwen3", {"head_dim": 32, "tie_word_embeddings": True}),
    "yarn": ("qwen3", {"rope_scaling": YARN}),
    "yarn options": (
        "qwen2",
        {"rope_scaling": YARN | {"beta_fast": 4, "mscale": 2.0, "mscale_all_dim": 1.0}},
    ),
    **{name: (name, tiny.FAMILIES[name]) for name in ("gemma2", "gemma3_text", "phi3", "granite", "smollm3")},
    "gemma3 by layer type": (
        "gemma3_text",
        {
            "sliding_window": 9,
            "layer_types": ["full_attention", "sliding_attention"],
            "final_logit_softcapping": 2.0,
            "query_pre_attn_scalar": 16,
            "rope_parameters": {
                "full_attention": {"rope_type": "linear", "factor": 2.0, "rope_theta": 300.0},
                "sliding_attention": {"rope_type": "default", "rope_theta": 20.0},
            },
        },
    ),
    "phi3 short": (
        "phi3",
        tiny.FAMILIES["phi3"] | {"max_position_embeddings": 1024, "original_max_position_embeddings": 256},
    ),
    "phi4": ("phi3", {"head_dim": 24}),
    "smollm3 by interval": ("smollm3", {"no_rope_layer_interval": 2}),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_float_logits_equal_those_of_transformers(tmp_path, name):
    family, changes = MODELS[name]
    folder = tiny.write(tmp_path / "m", family, **changes)
    ids = tiny.IDS * 3
    expected = tiny.transformers_logits(folder, ids)
    short = tiny.transformers_logits(folder, ids[:5])  # LongRoPE gives a short text other factors.
    for fused in (False, True):
        assert_close(tiny.logits(folder, ids, fused), expected, atol=2e-3, rtol=0)
        runner = tiny.runner(folder, fused)
        for start, end in [(0, 20), (20, 21), (21, 22), (22, 150), (150, 151), (0, 1), (1, 5)]:
            wanted = short if end <= len(short) else expected
            assert_close(runner.advance_to_cpu(ids[start:end], start), wanted[end - 1], atol=2e-3, rtol=0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_sixteen_bit_weights_with_large_biases(tmp_path, dtype):
    folder = tiny.write(tmp_path / "m", "qwen2", dtype)
    assert NativeModel(folder).checkpoint.dtype == dtype
    assert tiny.kl(tiny.transformers_logits(folder), tiny.logits(folder, own_kernels=True)) < 1e-4


@pytest.mark.parametrize("head", ["identical", "different", "only"])
def test_a_stored_head_beside_a_tied_embedding_follows_transformers(tmp_path, head):
    def change(tensors):
        embedding = tensors["model.embed_tokens.weight"]
        tensors["lm_head.weight"] = embedding.flip(0) if head == "different" else embedding.clone()
        if head == "only":
            del tensors["model.embed_tokens.weight"]

    folder = tiny.edit(tiny.write(tmp_path / "m", tie_word_embeddings=True), change)
    assert_close(tiny.logits(folder), tiny.transformers_logits(folder), atol=2e-3, rtol=0)
    decoder = tiny.runner(folder).decoder
    assert (decoder.head is decoder.embedding) == (head != "different")


def test_shards_that_transformers_saved_give_the_same_logits(model, tmp_path):
    tiny.transformers_model(model).save_pretrained(tmp_path / "saved", max_shard_size="100KB")
    assert len(list((tmp_path / "saved").glob("*.safetensors"))) > 3
    assert torch.equal(tiny.logits(tmp_path / "saved"), tiny.logits(model))


def test_tensors_are_cast_as_they_are_read(model):
    checkpoint = NativeModel(model, torch.bfloat16).checkpoint
    assert {weight.dtype for weight in checkpoint.values()} == {torch.bfloat16}


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"model_type": "gpt2"}, "'gpt2'.*llama, mistral"),
        ({"rope_scaling": {"rope_type": "proportional"}}, "'proportional'"),
        ({"rope_scaling": {"rope_type": "longrope", "short_factor": [1]}}, "short_factor .* 8 positive"),
        ({"is_causal": False}, "is_causal"),
        ({"model_type": "gemma2", "hidden_activation": "gelu"}, "hidden_activation"),
        ({"model_type": "gemma3_text", "use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ({"model_type": "gemma3_text", "attn_logit_softcapping": 50.0}, "attn_logit_softcapping"),
        ({"rope_scaling": {"type": "linear"}}, "factor in config.json is missing"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"hidden_size": "96"}, "hidden_size in config.json is '96'"),
        ({"num_key_value_heads": 3}, "must divide"),
        ({"num_hidden_layers": 3}, "lacks the tensor model.layers.2"),
        ({"num_hidden_layers": 1}, "holds model.layers.1"),
        ({"intermediate_size": 128}, r"gate_proj.* is \[160, 96\], not \[128, 96\]"),
        ({"quantization_config": {"quant_method": "bitnet"}}, "quantized by bitnet"),
    ],
)
def test_a_config_that_would_give_a_wrong_model_is_refused(model, changes, words):
    with pytest.raises(InputError, match=words):
        NativeModel(tiny.configure(model, **changes))
