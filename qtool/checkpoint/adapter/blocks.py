"""layer_replication: an adapter that was trained on a deeper model, made by repeating the base's blocks."""

import re
from collections.abc import Mapping
from typing import Any

from qtool.checkpoint.adapter.settings import AdapterSettings
from qtool.errors import InputError
from qtool.formats.stored import Stored

_IN_BLOCK = re.compile(r"model\.layers\.(\d+)\.(.+)")
# In these families all blocks have the same settings.
_UNIFORM_FAMILIES = ("llama", "mistral", "phi3", "granite")


def replicated(
    tensors: Mapping[str, Stored], config: Mapping[str, Any], settings: AdapterSettings
) -> tuple[dict[str, Stored], dict[str, Any]]:
    """Return the tensors and the config of the model that the adapter was trained on."""
    blocks: dict[int, dict[str, Stored]] = {}
    result = {}
    for name, stored in tensors.items():
        if match := _IN_BLOCK.fullmatch(name):
            index, name_in_block = match.groups()
            blocks.setdefault(int(index), {})[name_in_block] = stored
        else:
            result[name] = stored
    order = settings.block_order(len(blocks))
    if order is None:
        return dict(tensors), dict(config)
    if config.get("model_type") not in _UNIFORM_FAMILIES or config.get("layer_types"):
        raise refusal(settings)
    for position, source in enumerate(order):
        result |= {
            f"model.layers.{position}.{name}": stored for name, stored in blocks.get(source, {}).items()
        }
    return result, {**config, "num_hidden_layers": len(order)}


def refusal(settings: AdapterSettings) -> InputError:
    return InputError(
        f"The adapter in {settings.folder} sets layer_replication, but this model's config has settings "
        "for each layer, and the repeated layers have none. Save the deeper model, and name that."
    )
