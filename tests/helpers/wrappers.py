"""Tiny random checkpoints of models that have towers around a text model, which transformers writes."""

import json

import torch

from tests.helpers import architectures, tiny

IMAGE_TOKEN = 510
_SIGLIP = {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "image_size": 8,
    "patch_size": 4,
}
_QWEN_TOWER = {
    "depth": 1,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_heads": 2,
    "out_hidden_size": 64,
    "patch_size": 4,
    "num_position_embeddings": 16,
}
_MROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 2, 2]}}
_GEMMA4_TOWER = {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "position_embedding_size": 16,
}
_GEMMA4_AUDIO = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "output_proj_dims": 32}
# Each family has its text model's settings, and then its own.
SETTINGS = {
    "gemma3": (
        {"sliding_window": 9, "query_pre_attn_scalar": 16},
        {"vision_config": _SIGLIP, "mm_tokens_per_image": 4, "image_token_index": IMAGE_TOKEN},
    ),
    "gemma4": (
        architectures.SETTINGS["gemma4_text"] | {"pad_token_id": 0},
        {"vision_config": _GEMMA4_TOWER, "audio_config": _GEMMA4_AUDIO},
    ),
    "idefics3": ({"model_type": "llama"}, {"vision_config": _SIGLIP, "pad_token_id": 0}),
    "llava": ({"model_type": "granite", "logits_scaling": 4.0}, {"vision_config": _SIGLIP}),
    "mistral3": ({"model_type": "mistral"}, {"vision_config": _SIGLIP | {"model_type": "pixtral"}}),
    "qwen3_5": (architectures.SETTINGS["qwen3_5_text"], {"vision_config": _QWEN_TOWER}),
    "qwen3_5_moe": (architectures.SETTINGS["qwen3_5_moe_text"], {"vision_config": _QWEN_TOWER}),
    "qwen3_vl": (_MROPE, {"vision_config": _QWEN_TOWER | {"deepstack_visual_indexes": [0]}}),
}


def write(folder, family, dtype=torch.float32, **saving):
    from transformers import AutoConfig, AutoModelForImageTextToText

    text, whole = json.loads(json.dumps(SETTINGS[family]))  # Some configs change what they are given.
    config = AutoConfig.for_model(family, text_config=architectures.SIZES | text, **whole)
    model = architectures.randomize(AutoModelForImageTextToText.from_config(config))
    model.to(dtype).save_pretrained(folder, **saving)
    (folder / "preprocessor_config.json").write_text('{"do_resize": false}')
    return architectures.add_tokenizer(folder)


def load(folder):
    """Load the whole model in transformers, which must find each of its weights."""
    from transformers import AutoModelForImageTextToText

    model, report = AutoModelForImageTextToText.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True
    )
    assert not report["missing_keys"] and not report["unexpected_keys"]
    return model


@torch.no_grad()
def text_logits(folder):
    return load(folder)(input_ids=torch.tensor([tiny.IDS])).logits[0]
