"""A checkpoint's config and tensors in Hugging Face's layout, whichever program saved it."""

import json
from pathlib import Path
from typing import Any

from qtool.checkpoint import (
    discovery,
    meta_layout,
    meta_params,
    mlx_layout,
    pickles,
    stale_settings,
    tensor_names,
    zeroed_tensors,
)
from qtool.checkpoint.adapter import folders
from qtool.checkpoint.config_keys import QUANTIZATION_KEYS
from qtool.checkpoint.headers import is_pickle
from qtool.errors import InputError, option
from qtool.formats.stored import FLOATS, Stored
from qtool.system.output import folder_of
from qtool.system.text import read_json

ConfigAndTensors = tuple[dict[str, Any], dict[str, Stored]]

# A model with images states these for the whole, and its text_config may not.
_OUTER_KEYS = ("eos_token_id", "dtype", "torch_dtype", "tie_word_embeddings", *QUANTIZATION_KEYS)


def stated_config(path: Path, params: Path | None = None) -> dict[str, Any] | None:
    """Return the model's config.json as it is, or None if it has only Meta's params.json, or nothing."""
    file = _config_file(path, params)
    if file is None:
        return None
    values = read_json(file)
    return None if meta_params.are_params(values) else mlx_layout.text_config(values)


def read(
    path: Path, params: Path | None = None, adapter: Path | None = None, *, keep_names: bool = False
) -> ConfigAndTensors:
    """Return the config and the lazy tensors of the checkpoint at `path`, which is a folder or a file.

    `params` is a params.json or config.json to use in the place of the folder's. `adapter` is the one that
    the caller will merge. It is needed here only to see that none is passed over, or merged twice.
    With `keep_names`, the tensors are not renamed for qtool's own decoder.
    """
    config_file = _config_file(path, params)
    folders.check_holds_model(path, has_config=config_file is not None)
    config = read_json(config_file) if config_file else None
    tensors = folders.base_tensors(path, _saved_tensors(path, config or {}, keep_names), adapter)
    if config is not None:
        config, tensors = mlx_layout.standard(config, tensors, warn=True)
    if keep_names and config is not None:
        return stale_settings.without_stale_settings(config, tensors), tensors

    has_meta_keys = meta_layout.has_meta_keys(tensors)
    if has_meta_keys:
        config = config or _params_inside(next(iter(tensors.values())).file)
        tensors = meta_layout.renamed(tensors)
    else:
        tensors = tensor_names.standard(tensors)

    if config is None:
        raise InputError(
            f"{folder_of(path)} has no config.json or params.json. Name one with {option('params_path')}."
        )
    if meta_params.are_params(config):
        config = meta_params.config_from(config, tensors, config_file or path)
    if config.get("model_type") == "gemma3":
        config = _gemma3_text_config(config, tensors)
    if has_meta_keys:
        tensors = meta_layout.reordered(tensors, config)
    return stale_settings.without_stale_settings(config, tensors), tensors


def source_tensors(path: Path, params: Path | None, adapter: Path | None) -> dict[str, Stored]:
    """Return all that the headers list of the model, under its saved names less any wrappers' prefixes."""
    files = _named_by_config(path, stated_config(path, params) or {})
    slices = [tensor_names.without_wrappers(tensors) for tensors in discovery.find_slices(files)]
    tensors = folders.base_tensors(path, meta_layout.join_slices(slices), adapter)
    config_file = _config_file(path, params)
    return mlx_layout.standard(read_json(config_file), tensors)[1] if config_file else tensors


def _config_file(path: Path, params: Path | None) -> Path | None:
    candidates = (folder_of(path) / name for name in ("config.json", "params.json"))
    return params or next((file for file in candidates if file.is_file()), None)


def _saved_tensors(path: Path, config: dict[str, Any], is_foreign: bool) -> dict[str, Stored]:
    """Return the tensors under their saved names, less any wrappers' prefixes, with Meta's slices joined."""
    # Of a family that qtool's decoder lacks, it is not known whether the norms are centred on zero.
    zero_centered = is_foreign or str(config.get("model_type")).startswith("gemma")
    slices = []
    for tensors in discovery.find_slices(_named_by_config(path, config)):
        unwrapped = tensor_names.without_wrappers(tensors)
        slices.append(
            zeroed_tensors.guarded(unwrapped, zero_centered_norms=zero_centered, is_foreign=is_foreign)
        )
    return meta_layout.join_slices(slices)


def _named_by_config(path: Path, config: dict[str, Any]) -> Path:
    """A config may tell transformers which of a folder's files to load."""
    name = config.get("transformers_weights")
    if not name or not discovery.means_whole_folder(path):
        return path
    file = next((entry for entry in folder_of(path).iterdir() if entry.name == name), None)
    if file is None:
        raise InputError(
            f"transformers_weights in config.json names {name}, which is not beside it. "
            "Fetch that file, or name the file to use."
        )
    return file


def _params_inside(file: Path) -> dict[str, Any] | None:
    """llama2.c, whose small models torchchat tests with, saves the params in the pickle of the weights."""
    if not is_pickle(file):
        return None
    params = pickles.load(file).get("model_args")
    return params if isinstance(params, dict) else None


def _gemma3_text_config(config: dict[str, Any], tensors: dict[str, Stored]) -> dict[str, Any]:
    """Return the config of the language model in a Gemma 3 that takes images too."""
    if not isinstance(config.get("text_config"), dict):
        raise InputError("config.json of this Gemma 3 has no text_config. Download the model again.")
    text_config = dict(config["text_config"])
    text_config |= {key: config[key] for key in _OUTER_KEYS if config.get(key) is not None}
    text_config |= {"model_type": "gemma3_text", "architectures": ["Gemma3ForCausalLM"]}
    tower_floats = [
        name.removesuffix(".weight")
        for name, stored in tensors.items()
        if tensor_names.is_for_images(name) and name.endswith(".weight") and stored.dtype in FLOATS
    ]
    for key in QUANTIZATION_KEYS:
        if isinstance(text_config.get(key), dict):
            # A quantization's settings name modules at any depth, so they are renamed in its JSON text.
            settings = json.loads(tensor_names.text_name(json.dumps(text_config[key])))
            if isinstance(settings.get("ignore", []), list):
                # Other tools list the tower's linears by their names in memory, and not in the files.
                settings["ignore"] = [*settings.get("ignore", []), *tower_floats]
            text_config[key] = settings
    return text_config
