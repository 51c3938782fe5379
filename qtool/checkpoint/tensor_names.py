"""From the names under which trainers save a model's tensors to those of the bare model."""

import logging
import re
from collections.abc import Iterable, Mapping

from qtool.errors import InputError
from qtool.formats.stored import Stored

log = logging.getLogger(__name__)

EMBEDDING = "model.embed_tokens.weight"
HEAD = "lm_head.weight"
EMBEDDING_AND_HEAD = (EMBEDDING, HEAD)

# torch.compile, FSDP, activation checkpointing, Lightning and DistributedDataParallel each add one of these.
_WRAPPER = re.compile(
    r"(?<![^.])(_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module|_forward_module|module)\."
)
_IMAGES = re.compile(r"(.*?\.)??(?=(vision_tower|multi_modal_projector)\.)")
_AROUND_TEXT_MODEL = re.compile(r"^(base_model\.model\.)?(model\.)?(language_model\.)?(model\.)?")
_MOST_NAMES_IN_WARNING = 4
_FIRST_NORM = "layers.0.input_layernorm.weight"


def unwrapped(name: str) -> str:
    """Return a name without the parts that a trainer's wrapper modules put in it."""
    return _WRAPPER.sub("", name)


def text_name(name: str) -> str:
    """Return a name from a model with images as a text model has it. This works on patterns too."""
    return re.sub(r"language_model\\*\.", "", name)


def flat_name(name: str) -> str:
    """Return one name for a tensor, whether a checkpoint or PEFT has it, in a model with towers or without.

    The head is at the top, and both the decoder's parts and the towers are right under `model.`.
    """
    inner = _AROUND_TEXT_MODEL.sub("", name)
    return inner if inner.startswith("lm_head.") else f"model.{inner}"


def is_for_images(name: str) -> bool:
    return _IMAGES.match(name) is not None


def add_once(tensors: dict[str, Stored], name: str, stored: Stored) -> None:
    """Add a tensor under its new name, which no other may have taken."""
    if name in tensors:
        raise InputError(
            f"{stored.file} holds both {tensors[name].name} and {stored.name}, and either could be {name}. "
            "Save the model again with only the one that is meant."
        )
    tensors[name] = stored


def without_wrappers(tensors: Mapping[str, Stored]) -> dict[str, Stored]:
    found: dict[str, Stored] = {}
    for name, stored in tensors.items():
        add_once(found, unwrapped(name), stored)
    return found


def standard(tensors: Mapping[str, Stored]) -> dict[str, Stored]:
    """Return the tensors with the decoder under `model.` and the head at the top, wherever they were.

    A tower loses a trainer's prefix too. Others, such as a value head, keep their names.
    """
    plain: dict[str, Stored] = {}
    for name, stored in tensors.items():
        # PEFT keeps a module that it has wrapped under base_layer.
        add_once(plain, name.replace(".base_layer.", "."), stored)
    prefix = _decoder_prefix(plain)
    if prefix is None:
        return plain
    decoder = re.compile(rf"{re.escape(prefix)}(?=(layers|embed_tokens|norm|rotary_emb)\.)")
    # A tower lies under `model.` only in a checkpoint that is named as transformers' modules are.
    tower_prefix = "model." if prefix.endswith("model.language_model.") else ""
    found: dict[str, Stored] = {}
    for name, stored in plain.items():
        owner, head, parameter = name.partition("lm_head.")
        if tower := _IMAGES.match(name):
            add_once(found, tower_prefix + name[tower.end() :], stored)
        elif head and prefix.startswith(owner):
            add_once(found, head + parameter, stored)
        elif match := decoder.match(name):
            add_once(found, "model." + name[match.end() :], stored)
        else:
            add_once(found, name, stored)
    return found


def _decoder_prefix(tensors: Mapping[str, Stored]) -> str | None:
    """Return what comes before "layers." in the decoder's names, or None if there is no first block."""
    prefixes = sorted(name.removesuffix(_FIRST_NORM) for name in tensors if name.endswith(_FIRST_NORM))
    if len(prefixes) > 1:  # A draft head has blocks too, but no embedding of its own.
        prefixes = [prefix for prefix in prefixes if f"{prefix}embed_tokens.weight" in tensors] or prefixes
    if len(prefixes) > 1:
        raise InputError(
            f"{tensors[prefixes[0] + _FIRST_NORM].file} holds two models, under the prefixes "
            f"'{prefixes[0]}' and '{prefixes[1]}'. Save the one that is meant by itself."
        )
    return prefixes[0] if prefixes else None


def summary(names: Iterable[str]) -> str:
    """Return a few of the names for a message, with one for all that differ only in a block's number."""
    kinds = sorted({re.sub(r"\.\d+\.", ".N.", name) for name in names})
    listed = ", ".join(kinds[:_MOST_NAMES_IN_WARNING])
    if len(kinds) > _MOST_NAMES_IN_WARNING:
        listed += f" and {len(kinds) - _MOST_NAMES_IN_WARNING} more"
    return listed


def report_left_out(names: Iterable[str], owner: str) -> None:
    """Warn of tensors that the language model does not use."""
    if listed := summary(names):
        log.warning(
            "%s has tensors that are no part of the language model, and are left out: %s.", owner, listed
        )
