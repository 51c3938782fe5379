"""Choosing which of a repository's files make up the model."""

import re
from collections.abc import Callable, Collection
from dataclasses import dataclass

from qtool.errors import InputError, option
from qtool.hub.extras import is_licence
from qtool.system.text import decode_json
from qtool.tokenizers.files import NAMES as TOKENIZER_FILES
from qtool.tokenizers.files import TEMPLATE_FOLDER

CONFIG = "config.json"
INDEX = "model.safetensors.index.json"
OWN_INDEX = "qtool.safetensors.index.json"  # A folder that only qtool can load has this one.
WEIGHTS = "model.safetensors"
PICKLED = "pytorch_model.bin"
PICKLED_INDEX = "pytorch_model.bin.index.json"
ADAPTER_CONFIG = "adapter_config.json"
VOCABULARIES = ("tokenizer.json", "tokenizer.model", "vocab.json")

_WEIGHTS_BY_PREFERENCE = (INDEX, OWN_INDEX, WEIGHTS, PICKLED_INDEX, PICKLED)
_ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
_COMPANIONS = (
    *TOKENIZER_FILES,
    "hf_quant_config.json",
    "qtool.json",
    "qtool.scales",
    "quant_config.json",
    "quantize_config.json",
)
_NAMED_TEMPLATE = re.compile(r"additional_chat_templates/[^/\\:]+\.jinja")


@dataclass(frozen=True)
class File:
    """A file of a repository, as the Hub lists it."""

    name: str
    size: int
    digest: str
    """Its name among the cache's blobs: SHA-256 for a large file, else git's SHA-1."""


def select(repo: str, names: Collection[str], read: Callable[[str], bytes]) -> list[str]:
    """Return the small files that a model needs, and then one copy of the weights.

    `read` is called only for an index.
    """
    small = sorted(name for name in names if _is_small(name))
    weights = next((name for name in _WEIGHTS_BY_PREFERENCE if name in names), None)
    adapter = next((name for name in _ADAPTER_WEIGHTS if name in names), None)
    if adapter and ADAPTER_CONFIG in names:
        if weights and CONFIG in names:
            raise InputError(
                f"{repo} holds a model and a LoRA adapter, and nothing says whether the adapter is merged. "
                f"Give a {option('revision')} that has only one, or fetch it with 'hf download' and name the "
                "folder."
            )
        return [*small, ADAPTER_CONFIG, adapter]
    if weights is None:
        raise InputError(f"{repo} {_instead_of_weights(names)}")
    if CONFIG not in names:
        raise InputError(f"{repo} has no {CONFIG}. Name a repository in the Hugging Face format.")
    if weights in (WEIGHTS, PICKLED):
        return [*small, weights]
    return [*small, *_indexed_weights(repo, names, index=weights, index_data=read(weights))]


def _indexed_weights(repo: str, names: Collection[str], *, index: str, index_data: bytes) -> list[str]:
    """Return the index and its shards, or the single file that has replaced them."""
    shards = _shards(repo, index, index_data)
    single = PICKLED if index == PICKLED_INDEX else WEIGHTS
    if single in names and not any(shard in names for shard in shards):  # The index outlived its shards.
        return [single]
    if single in names and single not in shards:
        raise InputError(
            f"{repo} holds both {single} and the shards that {index} names, and either may be the older. "
            f"Give a {option('revision')} that has only one, or fetch the right one with 'hf download'."
        )
    for shard in shards:
        if shard not in names:
            raise InputError(
                f"{repo} lacks {shard}, which its {index} names. Try another {option('revision')}."
            )
    return [index, *shards]


def is_weights(name: str) -> bool:
    return name.endswith((".safetensors", ".bin"))


def _is_small(name: str) -> bool:
    return name in _COMPANIONS or is_licence(name) or bool(_NAMED_TEMPLATE.fullmatch(name))


def is_read_by_qtool(name: str) -> bool:
    """Tell whether an output has its own form of this file or folder, such as a config or an index."""
    return name in (*_COMPANIONS, *_WEIGHTS_BY_PREFERENCE, TEMPLATE_FOLDER)


def _is_at_top_level(name: str) -> bool:
    return not any(separator in name for separator in "/\\:")


def _shards(repo: str, index: str, index_data: bytes) -> list[str]:
    where = f"{index} of {repo}"
    extension = "bin" if index == PICKLED_INDEX else "safetensors"
    weight_map = decode_json(index_data, where).get("weight_map")
    if not isinstance(weight_map, dict) or not weight_map:
        raise InputError(f"{where} has no weight_map. Try another {option('revision')}.")
    for shard in weight_map.values():
        if not (isinstance(shard, str) and _is_at_top_level(shard) and shard.endswith(f".{extension}")):
            raise InputError(
                f"{where} names {shard!r}, which is not a {extension} file beside it. Use another repository."
            )
    return sorted(set(weight_map.values()))


def _instead_of_weights(names: Collection[str]) -> str:
    """Say what a repository without usable weights holds, in words that follow its name."""

    def first(*suffixes: str) -> str | None:
        return min((name for name in names if name.lower().endswith(suffixes)), default=None)

    if name := first(".safetensors"):
        return (
            f"has no {WEIGHTS} or {INDEX} at its top level, only others such as {name}. "
            "Name a repository in the Hugging Face format, or fetch a subfolder with 'hf download'."
        )
    if name := first(".gguf"):
        return (
            f"holds only GGUF weights ({name}). Name the original model, from which they were converted, "
            "or one file by its type, as OWNER/NAME:Q4_K_M."
        )
    if name := first(".bin", ".pth", ".pt", ".ckpt"):
        return f"holds only weights such as {name}. Fetch them with 'hf download', and name their folder."
    return f"holds no weights: it has neither {WEIGHTS} nor {INDEX}. Check the name and the revision."
