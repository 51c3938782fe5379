"""The models that put towers for images or sound around a text model which qtool's decoder runs."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from qtool.checkpoint.config_keys import QUANTIZATION_KEYS
from qtool.models.config_reader import ConfigReader, UnsupportedSettingError

# Loaders take these from the whole model's config, and its text_config may state others.
_OUTER_KEYS = ("bos_token_id", "eos_token_id", "pad_token_id", "dtype", "torch_dtype", *QUANTIZATION_KEYS)
# The first of these that a config has says whether the head is tied. LFM2 has its own word.
TIE_KEYS = ("tie_embedding", "tie_word_embeddings")


@dataclass(frozen=True)
class Wrapper:
    text_types: tuple[str, ...]
    """The types that its text model may have. The first is the default."""
    tied: bool
    """Whether its head is the embedding, where its config does not say."""


WRAPPERS = {
    "qwen3_5": Wrapper(("qwen3_5_text",), tied=False),
    "qwen3_5_moe": Wrapper(("qwen3_5_moe_text",), tied=False),
    "lfm2_vl": Wrapper(("lfm2",), tied=True),
    "gemma4": Wrapper(("gemma4_text",), tied=True),
    "gemma4_unified": Wrapper(("gemma4_unified_text",), tied=True),
    "mistral3": Wrapper(("mistral", "ministral3"), tied=True),
}


def text_config_of(values: Mapping[str, Any]) -> dict[str, Any]:
    """Return the config.json that a model's text model would have alone."""
    family = values["model_type"]
    if family not in WRAPPERS:
        return dict(values)
    wrapper = WRAPPERS[family]
    text = ConfigReader(values).get("text_config", dict, wanted="the text model's settings")
    text_type = text.get("model_type", wrapper.text_types[0])
    if text_type not in wrapper.text_types:
        remedy = f"Use one around a {' or a '.join(wrapper.text_types)}."
        raise UnsupportedSettingError(f"a {family} around a {text_type}", remedy)
    if text_type == "mistral" and text.get("layer_types"):  # transformers reads these only outside a wrapper.
        raise UnsupportedSettingError(f"layer_types in a {family}", "Use a model without them.")

    usually_tied = wrapper.tied or text.get("tie_word_embeddings", False)
    tied = next((values[key] for key in TIE_KEYS if key in values), usually_tied)
    config = {key: value for key, value in text.items() if key not in TIE_KEYS}
    config |= {key: values[key] for key in _OUTER_KEYS if values.get(key) is not None}
    return config | {"model_type": text_type, "tie_word_embeddings": tied}
