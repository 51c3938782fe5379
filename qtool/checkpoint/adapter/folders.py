"""Folders that hold an adapter: finding its weights, its base model, and whether it is merged already."""

import re
from dataclasses import dataclass
from pathlib import Path

from qtool.checkpoint import discovery, duplicates
from qtool.checkpoint.headers import is_pickle, read_header
from qtool.errors import InputError, option
from qtool.formats.stored import Stored
from qtool.hub import names
from qtool.system.output import folder_of
from qtool.system.text import read_json

CONFIG = "adapter_config.json"

_TORCHTUNE_FILES = ("hf_model_", "meta_model_", "torchtune_model_", "ft-model")
_TORCHTUNE_FOLDER = re.compile(r"(epoch|step)_\d+")
_PEFT_TENSOR = re.compile(
    r"\.(lora_|modules_to_save\.|original_module\.|token_adapter\.|ia3_l|hada_w|lokr_w|vera_|oft_R)"
)


@dataclass(frozen=True)
class BaseModel:
    """The path or Hub id of the model that an adapter was trained on."""

    name: str
    revision: str | None


def base_of(path: Path) -> BaseModel | None:
    """Return the base model of a folder that holds only an adapter, and None for any other path."""
    if not path.is_dir() or not (path / CONFIG).is_file() or _has_own_weights(path):
        return None
    settings = read_json(path / CONFIG)
    name = settings.get("base_model_name_or_path")
    remedy = f"Name its base model, and give this folder to {option('adapter')}."
    if not name or not isinstance(name, str):
        raise InputError(f"{path} holds a LoRA adapter, and its {CONFIG} names no base model. {remedy}")
    if names.local(name):
        return BaseModel(name, revision=None)
    if not names.HUB_ID.fullmatch(name):
        raise InputError(f"{path} holds a LoRA adapter for {name}, which is not on this machine. {remedy}")
    revision = settings.get("revision")
    return BaseModel(name, revision=str(revision) if revision else None)


def _has_own_weights(folder: Path) -> bool:
    """Beside an adapter, FSDP saves its state again for resuming, and TRL saves a value head."""
    files = [file for file in discovery.model_files(folder) if file.name != "pytorch_model_fsdp.bin"]
    if [file.name for file in files] == ["pytorch_model.bin"] and not (folder / "config.json").is_file():
        return not all(name.startswith("v_head.") for name in read_header(files[0]))
    return bool(files)


def weights_file(path: Path) -> Path:
    """Return an adapter's file of weights, given that file, its config or its folder."""
    folder = folder_of(path)
    if not path.exists() or not (folder / CONFIG).is_file():
        raise InputError(f"There is no {CONFIG} at {path}. Give {option('adapter')} the adapter's folder.")
    if path.is_file() and path.name != CONFIG:
        return path
    remedy = f"Give {option('adapter')} the file of weights itself."
    files = [file for file in discovery.weight_files(folder) if file.name.startswith("adapter")]
    if not files:
        raise InputError(f"{folder} holds no adapter_model.safetensors. {remedy}")
    preferred = folder / "adapter_model.safetensors"
    if preferred not in files:
        if len({file.stem for file in files}) > 1:
            raise InputError(f"{folder} holds several adapters. {remedy}")
        return files[0]
    older = folder / "adapter_model.bin"
    comparable = older in files and is_pickle(older)
    if comparable and not duplicates.same_weights(read_header(preferred), read_header(older)):
        raise InputError(f"{preferred.name} and {older.name} in {folder} are different adapters. {remedy}")
    return preferred


def check_holds_model(path: Path, *, has_config: bool) -> None:
    """Refuse a folder that holds an adapter and no model."""
    if path.is_dir() and (path / CONFIG).is_file() and not (has_config and _has_own_weights(path)):
        raise InputError(
            f"{path} holds a LoRA adapter. Name its base model, and give this folder to {option('adapter')}."
        )


def base_tensors(path: Path, tensors: dict[str, Stored], adapter: Path | None) -> dict[str, Stored]:
    """Return the model's own tensors, once it is certain that no adapter is passed over or merged twice."""
    folder = folder_of(path)
    files = {stored.file for stored in tensors.values()}
    merges_own_adapter = adapter is not None and folder_of(adapter).resolve() == folder.resolve()
    adapter_names = [name for name in tensors if _PEFT_TENSOR.search(name)]
    if adapter_names:
        return _without_adapter(tensors, adapter_names, adapter)
    torchtune_files = {
        file for file in discovery.weight_files(folder) if file.name.startswith(_TORCHTUNE_FILES)
    }
    if path.is_dir() and torchtune_files and not torchtune_files & files:
        raise InputError(
            f"{folder} holds both {min(files).name} and a fine-tune, {min(torchtune_files).name}. "
            "Name the file to use, or move the others away."
        )
    if not (folder / CONFIG).is_file():
        return tensors
    # torchtune saves merged weights beside the adapter. Only its names tell them from a base model's.
    by_peft = "inference_mode" in read_json(folder / CONFIG)
    in_torchtune_folder = not by_peft and _TORCHTUNE_FOLDER.fullmatch(folder.resolve().name)
    merged = bool(torchtune_files & files) or in_torchtune_folder
    if merged and merges_own_adapter:
        raise InputError(
            f"torchtune has merged the adapter in {folder} already. Leave out {option('adapter')}."
        )
    if not merged and not merges_own_adapter and discovery.means_whole_folder(path):
        raise InputError(
            f"{folder} holds a model and a LoRA adapter, and nothing says whether the adapter is merged. "
            f"If it is not, add {option('adapter', str(folder))}. "
            f"If it is, name {min(files)} in the place of the folder."
        )
    return tensors


def _without_adapter(
    tensors: dict[str, Stored], adapter_names: list[str], adapter: Path | None
) -> dict[str, Stored]:
    """A PEFT model's whole state dict is both a base model and an adapter."""
    file = tensors[adapter_names[0]].file
    if adapter is None or adapter.resolve() not in {tensors[name].file.resolve() for name in adapter_names}:
        raise InputError(
            f"{file} holds an adapter that is not merged, such as {adapter_names[0]}. "
            f"Put its {CONFIG} beside it, and add {option('adapter', str(file))}."
        )
    # PEFT keeps the base model's tensors of a module that it has wrapped under these names.
    plain = {
        re.sub(r"\.(original_module|token_adapter)\.", ".", name): stored for name, stored in tensors.items()
    }
    return {
        name: stored
        for name, stored in plain.items()
        if not _PEFT_TENSOR.search(name) and ".trainable_tokens_" not in name
    }
