"""A checkpoint's config and tensors under Hugging Face's names, whoever saved it. Keys tell the layout."""

import json
import logging
from pathlib import Path
from typing import Any

from qtool.checkpoint import meta_layout, pickles, shards, stale_settings, tensor_names, zeroed_tensors
from qtool.checkpoint.adapter import folders
from qtool.errors import InputError
from qtool.formats.stored import Stored
from qtool.system.output import folder_of
from qtool.system.text import read_json

log = logging.getLogger(__name__)

Found = tuple[dict[str, Any], dict[str, Stored]]


def stated_config(path: Path, params: Path | None = None) -> dict[str, Any] | None:
    """The model's config.json as it is, or None if it has only Meta's params or nothing."""
    file = _config_file(path, params)
    values = read_json(file) if file else None
    return None if values is None or _are_params(values) else values


def read(path: Path, params: Path | None = None, adapted: Path | None = None) -> Found:
    """`params` is a params.json or config.json to use in the place of the folder's; `adapted`, --adapter."""
    file = _config_file(path, params)
    folders.check_holds_model(path, has_config=file is not None)
    values = read_json(file) if file else None
    gemma = str((values or {}).get("model_type")).startswith("gemma")
    slices = [
        zeroed_tensors.guarded(tensor_names.without_wrappers(each), zero_centered_norms=gemma)
        for each in shards.find_slices(_named_by_config(path, values or {}))
    ]
    tensors = folders.base_tensors(path, meta_layout.join(slices), adapted)
    foreign = meta_layout.is_foreign(tensors)
    if foreign:
        values = values or _own_params(next(iter(tensors.values())).file)
        tensors = meta_layout.renamed(tensors)
    else:
        tensors = tensor_names.standard(tensors)
    if values is None:
        raise InputError(f"{folder_of(path)} has no config.json or params.json. Name one with --params-path.")
    config = meta_layout.config_from(values, tensors, file or path) if _are_params(values) else values
    if config.get("model_type") == "gemma3":
        config, tensors = _text_model(config, tensors)
    if foreign:
        tensors = meta_layout.reordered(tensors, config)
    return stale_settings.without_leftovers(config, tensors), tensors


def _config_file(path: Path, params: Path | None) -> Path | None:
    own = (folder_of(path) / name for name in ("config.json", "params.json"))
    return params or next((file for file in own if file.is_file()), None)


def _are_params(values: dict[str, Any]) -> bool:
    return "dim" in values and "hidden_size" not in values


def _named_by_config(path: Path, values: dict[str, Any]) -> Path:
    """A config may tell transformers which of a folder's files to load."""
    name = values.get("transformers_weights")
    if not name or not shards.names_folder(path):
        return path
    file = next((each for each in folder_of(path).iterdir() if each.name == name), None)
    if file is None:
        raise InputError(
            f"transformers_weights in config.json names {name}, which is not beside it. "
            "Fetch that file, or name the file to use."
        )
    return file


def _own_params(file: Path) -> dict[str, Any] | None:
    """llama2.c, whose small models torchchat tests with, saves them beside the weights."""
    found = pickles.load(file).get("model_args") if shards.is_pickle(file) else None
    return found if isinstance(found, dict) else None


def _text_model(config: dict[str, Any], tensors: dict[str, Stored]) -> Found:
    if not isinstance(text := config.get("text_config"), dict):
        raise InputError("config.json of this Gemma 3 has no text_config. Download the model again.")
    kept = {name: stored for name, stored in tensors.items() if not tensor_names.is_for_images(name)}
    if len(kept) < len(tensors):
        log.warning("This Gemma 3's vision tower is left out, so the result takes text and no images.")
    shared = ("eos_token_id", "dtype", "torch_dtype", "tie_word_embeddings", *stale_settings.KEYS)
    own = {"model_type": "gemma3_text", "architectures": ["Gemma3ForCausalLM"]}
    found = text | {key: config[key] for key in shared if config.get(key) is not None} | own
    for key in stale_settings.KEYS:
        if isinstance(found.get(key), dict):
            found[key] = json.loads(tensor_names.text_name(json.dumps(found[key])))
    return found, kept
