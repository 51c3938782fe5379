"""Tensors that a checkpoint holds beyond those of its config.

transformers ignores them all. That is right for a value head or a trainer's buffers. A surplus block, norm or
bias is more likely a sign that the config is another model's.
"""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from qtool.checkpoint import tensor_names
from qtool.checkpoint.reader import Checkpoint
from qtool.errors import InputError

NOT_FOR_TEXT = "tower or other part that text does not reach"  # This is a role in `Outline.left_float`.

_BUFFER = re.compile(r".*(rotary_emb\.\w+|\._extra_state|\.masked_bias)")
_IN_DECODER = re.compile(r"(model\.(layers|embed_tokens|norm)|lm_head)\.")
_BLOCK = re.compile(r"model\.layers\.(\d+)\.")
_DRAFT_HEAD = re.compile(r"(model\.)?mtp\w*\.")


@dataclass(frozen=True)
class Surplus:
    """The names of the tensors that qtool's decoder does not run."""

    towers: list[str] = field(default_factory=list)
    drafts: list[str] = field(default_factory=list)
    """These are of the heads that predict further tokens, for a server that speculates."""
    unused: list[str] = field(default_factory=list)
    """No loader of the language model has a place for these, and vLLM refuses a shard that holds one."""
    idle: list[str] = field(default_factory=list)
    """These hold nothing that was trained, such as rotary frequencies, which every loader computes anew."""


def sort_surplus(
    checkpoint: Checkpoint, expected: Collection[str], layers: int, towers: Collection[str] = ()
) -> Surplus:
    """Refuse the tensors that could be part of the model, and sort the others. Some `towers` may be known."""
    surplus = Surplus()
    for name in checkpoint:
        if name in expected:
            continue
        could_matter = name.endswith((".weight", ".bias")) or checkpoint.quantized
        if name in towers or tensor_names.is_for_images(name):
            surplus.towers.append(name)
        elif is_draft(checkpoint.config, name, layers):
            surplus.drafts.append(name)
        elif _BUFFER.fullmatch(name) or _is_idle_bias(checkpoint, name):
            surplus.idle.append(name)
        elif could_matter and _IN_DECODER.match(name):
            raise InputError(
                f"{checkpoint.location} holds {name}, for which its config.json has no place, so a loader "
                "would run the model without it. Check that config.json belongs to these weights, "
                "or remove the tensor if it is not meant."
            )
        else:
            surplus.unused.append(name)
    return surplus


def _is_idle_bias(checkpoint: Checkpoint, name: str) -> bool:
    """AutoGPTQ gave every linear a bias, of zeros where the model has none, and dequantizing keeps them."""
    return name.endswith(".bias") and bool(_IN_DECODER.match(name)) and not checkpoint.tensor(name).any()


def is_draft(config: Mapping[str, Any], name: str, layers: int) -> bool:
    """Such heads have a prefix of their own, or are blocks that are numbered on from the model's last."""
    block = _BLOCK.match(name)
    if block and (config.get("num_nextn_predict_layers") or config.get("num_mtp_layers")):
        return int(block[1]) >= layers
    return _DRAFT_HEAD.match(name) is not None
