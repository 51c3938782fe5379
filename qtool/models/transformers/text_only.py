"""Finding the text model in a checkpoint that has towers, by the modules that transformers builds for it."""

import json
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from qtool.checkpoint import stale_settings, weights
from qtool.checkpoint.reader import Checkpoint
from qtool.errors import InputError, option
from qtool.models.text_part import TextPart
from qtool.models.transformers import building
from qtool.models.transformers.bindings import Bindings

# Loaders take these from the whole model's config, and its text_config may state others.
_TOKEN_KEYS = ("bos_token_id", "eos_token_id", "pad_token_id")
_DROPPED = (*stale_settings.KEYS, "auto_map", "_name_or_path", "transformers_version")
_TOWER_KEYS = ("vision_config", "audio_config")


def find_text_part(
    path: Path, params: Path | None, *, trust_remote_code: bool, dequantize: bool
) -> TextPart | None:
    """Return None if the model is a text model already."""
    stored = Checkpoint(path, params=params, keep_names=True, dequantize=dequantize)
    whole = building.build(
        stored.config, stored.folder, dtype=torch.float32, trust_remote_code=trust_remote_code
    )
    family = stored.config["model_type"]
    text_config = whole.config.get_text_config(decoder=True)
    if text_config.model_type == whole.config.model_type:
        if any(stored.config.get(key) for key in _TOWER_KEYS):
            raise _refusal(f"This {family} model's config has no text_config apart from its towers")
        return None
    if text_config.model_type not in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        raise _refusal(
            f"transformers has no class that runs {text_config.model_type}, the text model of this "
            f"{family}, without its towers"
        )
    if stored.quantized:
        raise InputError(
            f"{stored.folder} is quantized already, and its settings name the whole model's modules. "
            f"Give {option('text_only', True)} the float model."
        )

    config = _text_config(whole, text_config, stored.config)
    alone = building.build(config, stored.folder, dtype=torch.float32, trust_remote_code=False)
    # The headers may list more than the checkpoint does, such as the scales of weights that it widens.
    stored_names = {*stored, *weights.source_tensors(path, params, None)}
    return TextPart(config, _text_names(Bindings(whole, stored), alone, stored_names))


def _text_config(
    whole: PreTrainedModel, text_config: PreTrainedConfig, stated: Mapping[str, Any]
) -> dict[str, Any]:
    """Return the stated text_config, with the defaults that the whole model gives it."""
    values = (stated.get("text_config") or {}) | json.loads(text_config.to_json_string())
    config = {key: value for key, value in values.items() if key not in _DROPPED}
    config |= {key: stated[key] for key in _TOKEN_KEYS if stated.get(key) is not None}
    config["architectures"] = [MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[text_config.model_type]]
    config["tie_word_embeddings"] = f"{_head_path(whole)}.weight" in whole.all_tied_weights_keys
    return config


def _text_names(bindings: Bindings, alone: PreTrainedModel, stored_names: Collection[str]) -> dict[str, str]:
    """Return what the text model calls each stored tensor that is not a tower's.

    Only a name's prefix changes, so transformers converts the rest, such as experts, as it did before.
    """
    whole = bindings.model
    # The embedding lies at the same path within the decoder, wherever the decoder lies.
    decoder_alone = f"{alone.base_model_prefix}."
    embedding = f"{_path_of(alone, alone.get_input_embeddings())}.weight".removeprefix(decoder_alone)
    embedding_in_whole = f"{_path_of(whole, whole.get_input_embeddings())}.weight"
    stored_embedding = bindings.direct.get(embedding_in_whole, "")
    if not (embedding_in_whole.endswith(f".{embedding}") and stored_embedding.endswith(f".{embedding}")):
        raise _refusal(f"This {whole.config.model_type} checkpoint holds no {embedding} in its text model")
    decoder = embedding_in_whole.removesuffix(embedding)
    stored_decoder = stored_embedding.removesuffix(embedding)
    head = f"{_head_path(whole)}."
    _check_same_decoder(whole, alone, decoder)

    # Whatever lies beside the decoder and the head, or beside a module around them, serves a tower.
    modules = [f"{path}." for path, _ in whole.named_modules() if path]
    towers = tuple(path for path in modules if not decoder.startswith(path))
    names = {}
    for name in stored_names:
        target, _ = bindings.target_of(name)
        if target.startswith(head):
            names[name] = f"{_head_path(alone)}.{target.removeprefix(head)}"
        elif target.startswith(decoder):
            names[name] = decoder_alone + name.removeprefix(stored_decoder)
        elif target not in bindings.weights and not target.startswith(towers):
            names[name] = name  # The model does not load it. It may be a head that predicts further tokens.
    return names


def _check_same_decoder(whole: PreTrainedModel, alone: PreTrainedModel, decoder: str) -> None:
    """Refuse a model that has another decoder than the one that its text_config's type names."""
    within = whole.get_submodule(decoder.removesuffix("."))
    if type(within) is not type(alone.base_model):
        raise _refusal(
            f"This {whole.config.model_type} model runs its text on {type(within).__name__}, which is not "
            f"what {type(alone).__name__} runs"
        )


def _head_path(model: PreTrainedModel) -> str:
    return _path_of(model, model.get_output_embeddings())


def _path_of(model: PreTrainedModel, module: object) -> str:
    for path, each in model.named_modules():
        if each is module:
            return path
    raise _refusal(f"This {model.config.model_type} model has no single embedding and head for text")


def _refusal(cause: str) -> InputError:
    return InputError(f"{cause}. Leave out {option('text_only', True)}, and the output keeps the towers.")
