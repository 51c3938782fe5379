"""A family is a function from config.json to a DecoderConfig. Defaults are those of transformers."""

from collections.abc import Mapping
from typing import Any

from qtool.errors import InputError
from qtool.models.config import DecoderConfig
from qtool.models.families.gemma import gemma2, gemma3_text
from qtool.models.families.llamas import granite, llama, mistral, smollm3
from qtool.models.families.phi import phi3
from qtool.models.families.qwen import qwen2, qwen3
from qtool.models.fields import Fields

FAMILIES = {
    family.__name__: family
    for family in (llama, mistral, qwen2, qwen3, gemma2, gemma3_text, phi3, granite, smollm3)
}


def read_config(values: Mapping[str, Any]) -> DecoderConfig:
    family = values.get("model_type")
    if not isinstance(family, str) or family not in FAMILIES:
        raise InputError(
            f"config.json has the model_type {family!r}, an architecture that qtool does not know. "
            f"Use a model of one of these: {', '.join(FAMILIES)}."
        )
    return FAMILIES[family](Fields(values))
