"""A checkpoint's config and tensors under Hugging Face's names, whoever saved it. Keys tell the layout."""

import json
import logging
import re
from pathlib import Path
from typing import Any

from qtool.errors import InputError
from qtool.formats import adapter, meta, pickles, shards
from qtool.formats.stored import Stored
from qtool.output import folder_of
from qtool.text import read_json

log = logging.getLogger(__name__)

Found = tuple[dict[str, Any], dict[str, Stored]]
_TUNED = ("hf_model_", "meta_model_", "torchtune_model_", "ft-model")


def read(path: Path, params: Path | None = None, adapted: Path | None = None) -> Found:
    """`params` is a params.json or config.json to use in the place of the folder's; `adapted`, --adapter."""
    folder = folder_of(path)
    file = params or next(
        (f for name in ("config.json", "params.json") if (f := folder / name).is_file()), None
    )
    beside = (folder / adapter.CONFIG).is_file()
    if beside and path.is_dir() and not adapted:
        _check_not_pefts(folder, file is not None)
    values = read_json(file) if file else None
    tensors = meta.join(shards.find_slices(path))
    _check_tuned(path, {tensor.file for tensor in tensors.values()}, beside, adapted)
    if foreign := meta.is_foreign(tensors):
        values = values or _own_params(next(iter(tensors.values())).file)
        tensors = meta.renamed(tensors)
    if values is None:
        raise InputError(f"{folder} has no config.json or params.json. Name one with --params-path.")
    config = (
        meta.config_from(values, tensors, file or path)
        if "dim" in values and "hidden_size" not in values
        else values
    )
    if config.get("model_type") == "gemma3":
        return _text_model(config, tensors)
    return config, meta.reordered(tensors, config) if foreign else tensors


def _check_not_pefts(folder: Path, has_config: bool) -> None:
    """torchtune saves the adapter beside the merged weights. What PEFT saves is never merged."""
    whole = has_config and any(not file.name.startswith("adapter") for file in shards.weight_files(folder))
    if not whole or "inference_mode" in read_json(folder / adapter.CONFIG):
        raise InputError(
            f"{folder} holds a LoRA adapter. Name its base model, and give this folder to --adapter."
        )


def _check_tuned(path: Path, chosen: set[Path], beside: bool, adapted: Path | None) -> None:
    """torchtune may save into the base model's folder. Only names tell its weights from the base's."""
    folder = folder_of(path)
    tuned = {file for file in shards.weight_files(folder) if file.name.startswith(_TUNED)}
    if path.is_dir() and tuned and not tuned & chosen:
        raise InputError(
            f"{folder} holds both {min(chosen).name} and a fine-tune, {min(tuned).name}. "
            "Name the file to use, or move the others away."
        )
    merged = bool(tuned & chosen) or re.fullmatch(r"epoch_\d+", folder.resolve().name)
    if beside and merged and adapted and folder.resolve() in (adapted.resolve(), adapted.resolve().parent):
        raise InputError(f"torchtune has merged the adapter in {folder} already. Leave out --adapter.")
    if beside and not merged and not adapted and path.is_dir():
        log.warning("The adapter in %s is taken to be merged already. If it is not, add --adapter.", folder)


def _own_params(file: Path) -> dict[str, Any] | None:
    """llama2.c, whose small models torchchat tests with, saves them beside the weights."""
    found = pickles.load(file).get("model_args") if shards.is_pickle(file) else None
    return found if isinstance(found, dict) else None


def _text_model(config: dict[str, Any], tensors: dict[str, Stored]) -> Found:
    if not isinstance(text := config.get("text_config"), dict):
        raise InputError("config.json of this Gemma 3 has no text_config. Download the model again.")
    log.info("Only the text model is read, without the part for images.")
    shared = ("eos_token_id", "dtype", "torch_dtype", "quantization_config", "tie_word_embeddings")
    own = {"model_type": "gemma3_text", "architectures": ["Gemma3ForCausalLM"]}
    found = text | {key: config[key] for key in shared if config.get(key) is not None} | own
    if isinstance(settings := found.get("quantization_config"), dict):
        found["quantization_config"] = json.loads(adapter.text_name(json.dumps(settings)))
    return found, adapter.text_part(tensors)
