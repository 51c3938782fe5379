"""layer_replication: an adapter that was trained on a deeper model, made by repeating the base's blocks."""

import re
from collections.abc import Mapping
from typing import Any

from qtool.checkpoint.adapter.settings import AdapterSettings
from qtool.errors import InputError
from qtool.formats.stored import Stored

_IN_BLOCK = re.compile(r"model\.layers\.(\d+)\.(.+)")
_UNIFORM_FAMILIES = ("llama", "mistral", "phi3", "granite")


def replicated(
    tensors: Mapping[str, Stored], config: Mapping[str, Any], settings: AdapterSettings
) -> tuple[dict[str, Stored], dict[str, Any]]:
    """The tensors and the config of the model that the adapter was trained on."""
    blocks: dict[int, dict[str, Stored]] = {}
    found = {}
    for name, stored in tensors.items():
        if inside := _IN_BLOCK.fullmatch(name):
            blocks.setdefault(int(inside[1]), {})[inside[2]] = stored
        else:
            found[name] = stored
    order = settings.block_order(len(blocks))
    if order is None:
        return dict(tensors), dict(config)
    if config.get("model_type") not in _UNIFORM_FAMILIES or config.get("layer_types"):
        raise InputError(
            f"The adapter in {settings.folder} sets layer_replication, but this model's config has settings "
            "for each layer, and the repeated layers have none. Save the deeper model, and name that."
        )
    for index, source in enumerate(order):
        found |= {f"model.layers.{index}.{name}": stored for name, stored in blocks.get(source, {}).items()}
    return found, {**config, "num_hidden_layers": len(order)}
