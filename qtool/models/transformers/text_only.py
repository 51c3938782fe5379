"""Finding the text model in a checkpoint that has towers, by the modules that transformers builds for it."""

import json
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from qtool.checkpoint import weights
from qtool.checkpoint.config_keys import QUANTIZATION_KEYS
from qtool.checkpoint.reader import Checkpoint
from qtool.errors import InputError, option
from qtool.models.text_part import TextPart
from qtool.models.transformers import building
from qtool.models.transformers.bindings import Bindings
from qtool.models.transformers.forward_pass import ForwardPass
from qtool.models.transformers.made_up import MadeUpWeights
from qtool.models.transformers.naming import Naming
from qtool.models.transformers.skeleton import Skeleton
from qtool.models.whole_checkpoint import open_whole

# Loaders take these from the whole model's config, and its text_config may state others.
_TOKEN_KEYS = ("bos_token_id", "eos_token_id", "pad_token_id")
_DROPPED = (*QUANTIZATION_KEYS, "auto_map", "_name_or_path", "transformers_version")
_IDS = (7, 10, 13, 16, 19)
_TOWER_KEYS = ("vision_config", "audio_config")


def find_text_part(
    path: Path, params: Path | None, *, adapter: Path | None, trust_remote_code: bool, dequantize: bool
) -> TextPart | None:
    """Return None if the model is a text model already."""
    stored = open_whole(path, None, params=params, adapter=adapter, dequantize=dequantize)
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
    stored_names = {*stored, *weights.source_tensors(path, params, adapter)}
    text_part = TextPart(config, _text_names(Bindings(whole, stored), alone, stored_names))
    if not torch.allclose(_logits(whole, stored), _logits(alone, text_part.view_of(stored)), atol=1e-4):
        raise _refusal(
            f"In transformers, this {family} model gives other logits for a text than its "
            f"{text_config.model_type} model does alone"
        )
    return text_part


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


class _WeightsByShape(ForwardPass):
    """Made-up weights that depend only on their shapes, so that models with other names get the same ones."""

    def __init__(self, blanks: Mapping[str, Tensor]) -> None:
        self._keys = {name: f"{blank.shape} {blank.dtype}" for name, blank in blanks.items()}
        self._weights = MadeUpWeights({self._keys[name]: blank for name, blank in blanks.items()})

    def tensor(self, name: str) -> Tensor:
        return self._weights.tensor(self._keys[name])

    def linear(self, name: str, x: Tensor) -> Tensor:
        return self._weights.linear(self._keys[name], x)

    def rows(self, name: str, ids: Tensor) -> Tensor:
        return self._weights.rows(self._keys[name], ids)


def _logits(model: PreTrainedModel, stored: Checkpoint) -> Tensor:
    """Run a few tokens on made-up weights. A whole model may scale or cap its logits in a way of its own."""
    naming = Naming(model, stored)
    with building.refusing(f"run this {model.config.model_type} model on text alone"):
        logits = Skeleton(model, naming.sources, torch.device("cpu")).run(
            torch.tensor([_IDS]), _WeightsByShape(naming.blanks)
        )
    assert logits is not None
    return logits


def _head_path(model: PreTrainedModel) -> str:
    return _path_of(model, model.get_output_embeddings())


def _path_of(model: PreTrainedModel, module: object) -> str:
    for path, each in model.named_modules():
        if each is module:
            return path
    raise _refusal(f"This {model.config.model_type} model has no single embedding and head for text")


def _refusal(cause: str) -> InputError:
    return InputError(f"{cause}. Leave out {option('text_only', True)}, and the output keeps the towers.")
