"""The names and the config of a Gemma 3 that takes images, around the text model that qtool's decoder runs.

Its checkpoints come in two layouts, and an output keeps the source's:

    as Google publishes them    language_model.model.layers    language_model.lm_head    vision_tower
    as transformers' modules    model.language_model.layers    lm_head                   model.vision_tower
"""

import re
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from qtool.checkpoint.config_keys import QUANTIZATION_KEYS
from qtool.models.config import HEAD

_ARCHITECTURE = "Gemma3ForConditionalGeneration"
_DECODER = re.compile(r"^model\.(?=(layers|embed_tokens|norm|rotary_emb)\b)")
# Loaders take these from the whole model's config, and not from its text_config.
_SHARED_KEYS = ("eos_token_id", "dtype", "torch_dtype", "tie_word_embeddings")
_DROPPED = (*QUANTIZATION_KEYS, "auto_map", "transformers_weights")


class Gemma3Wrapper:
    def __init__(self, config: Mapping[str, Any], tower_tensors: Collection[str]) -> None:
        """`config` is the whole model's config.json."""
        self._config = config
        self._is_named_as_modules = all(name.startswith("model.") for name in tower_tensors)

    def saved_name(self, name: str) -> str:
        """Return what a folder calls a module or a tensor of the text model. Others keep their names."""
        if self._is_named_as_modules:
            return _module_name(name)
        is_text = _DECODER.match(name) or name.partition(".")[0] == HEAD
        return f"language_model.{name}" if is_text else name

    def loader_names(self, linears: Iterable[str], tower_linears: Iterable[str]) -> dict[str, str]:
        """Return each linear's name in transformers, by its name in a folder."""
        names = {self.saved_name(module): _module_name(module) for module in linears}
        for module in tower_linears:
            # transformers 4 and vLLM have a module vision_model in the tower, and transformers 5 has not.
            in_version_5 = "model." + module.removeprefix("model.").replace("vision_model.", "")
            in_version_4 = in_version_5.replace("vision_tower.", "vision_tower.vision_model.")
            names[in_version_4] = in_version_4
            names[module] = in_version_5
        return names

    def config(self, text_config: Mapping[str, Any]) -> dict[str, Any]:
        """Return the whole model's config, given the config.json that its text model would have alone."""
        config = {key: value for key, value in self._config.items() if key not in _DROPPED}
        config |= {key: text_config[key] for key in _SHARED_KEYS if key in text_config}
        config["architectures"] = [_ARCHITECTURE]
        config["text_config"] = {key: value for key, value in text_config.items() if key != "architectures"}
        if isinstance(config.get("vision_config"), dict):
            dtypes = {key: config[key] for key in ("dtype", "torch_dtype") if key in config["vision_config"]}
            config["vision_config"] = config["vision_config"] | dtypes
        return config


def _module_name(name: str) -> str:
    return _DECODER.sub("model.language_model.", name)
