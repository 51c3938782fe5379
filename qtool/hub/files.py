"""Which of a repository's files make up the model."""

import re
from collections.abc import Callable, Collection
from dataclasses import dataclass

from qtool.errors import InputError
from qtool.system.text import decode_json
from qtool.tokenizers.files import NAMES as TOKENIZER_FILES

CONFIG = "config.json"
INDEX = "model.safetensors.index.json"
OWN_INDEX = "qtool.safetensors.index.json"  # A folder that only qtool can load has this one.
WEIGHTS = "model.safetensors"
PICKLED, PICKLED_INDEX = "pytorch_model.bin", "pytorch_model.bin.index.json"
ADAPTER_CONFIG = "adapter_config.json"
VOCABULARIES = ("tokenizer.json", "tokenizer.model", "vocab.json")

_BY_PREFERENCE = (INDEX, OWN_INDEX, WEIGHTS, PICKLED_INDEX, PICKLED)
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
_LICENCES = ("LICENSE", "LICENCE", "NOTICE", "USE_POLICY")


@dataclass(frozen=True)
class File:
    name: str
    size: int
    digest: str
    """Its name among the cache's blobs: SHA-256 for a large file, else git's SHA-1."""


def select(repo: str, names: Collection[str], read: Callable[[str], bytes]) -> list[str]:
    """The small files, then one copy of the weights. Only the index is read."""
    small = sorted(name for name in names if _is_small(name))
    first = next((name for name in _BY_PREFERENCE if name in names), None)
    adapter = next((name for name in _ADAPTER_WEIGHTS if name in names), None)
    if adapter and ADAPTER_CONFIG in names:
        if first and CONFIG in names:
            raise InputError(
                f"{repo} holds a model and a LoRA adapter, and nothing says whether the adapter is merged. "
                "Give a --revision that has only one, or fetch it with 'hf download' and name the folder."
            )
        return [*small, ADAPTER_CONFIG, adapter]
    if first is None:
        raise InputError(f"{repo} {_instead_of_weights(names)}")
    if CONFIG not in names:
        raise InputError(f"{repo} has no {CONFIG}. Name a repository in the Hugging Face format.")
    if first in (WEIGHTS, PICKLED):
        return [*small, first]
    shards = _shards(repo, first, read(first))
    single = PICKLED if first == PICKLED_INDEX else WEIGHTS
    if single in names and not any(shard in names for shard in shards):  # The index outlived its shards.
        return [*small, single]
    if single in names and single not in shards:
        raise InputError(
            f"{repo} holds both {single} and the shards that {first} names, and either may be the older. "
            "Give a --revision that has only one, or fetch the right one with 'hf download'."
        )
    for shard in shards:
        if shard not in names:
            raise InputError(f"{repo} lacks {shard}, which its {first} names. Try another --revision.")
    return [*small, first, *shards]


def is_weights(name: str) -> bool:
    return name.endswith((".safetensors", ".bin"))


def _is_small(name: str) -> bool:
    return name in _COMPANIONS or is_licence(name) or bool(_NAMED_TEMPLATE.fullmatch(name))


def is_licence(name: str) -> bool:
    return name.upper().startswith(_LICENCES) and _is_top(name)


def _is_top(name: str) -> bool:
    return not any(separator in name for separator in "/\\:")


def _shards(repo: str, name: str, index: bytes) -> list[str]:
    where, kind = f"{name} of {repo}", name.split(".")[1]
    weight_map = decode_json(index, where).get("weight_map")
    if not isinstance(weight_map, dict) or not weight_map:
        raise InputError(f"{where} has no weight_map. Try another --revision.")
    for shard in weight_map.values():
        if not (isinstance(shard, str) and _is_top(shard) and shard.endswith(f".{kind}")):
            raise InputError(
                f"{where} names {shard!r}, which is not a {kind} file beside it. Use another repository."
            )
    return sorted(set(weight_map.values()))


def _instead_of_weights(names: Collection[str]) -> str:
    def first(*suffixes: str) -> str | None:
        return min((name for name in names if name.lower().endswith(suffixes)), default=None)

    if name := first(".safetensors"):
        return (
            f"has no {WEIGHTS} or {INDEX} at its top level, only others such as {name}. "
            "Name a repository in the Hugging Face format, or fetch a subfolder with 'hf download'."
        )
    if name := first(".gguf"):
        return f"holds only GGUF weights ({name}). Name the original model, from which they were converted."
    if name := first(".bin", ".pth", ".pt", ".ckpt"):
        return f"holds only weights such as {name}. Fetch them with 'hf download', and name their folder."
    return f"holds no weights: it has neither {WEIGHTS} nor {INDEX}. Check the name and the revision."
