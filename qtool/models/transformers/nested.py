"""The tensors inside the tuples, lists and dictionaries that a model's modules take and return."""

import copy
from collections.abc import Callable, MutableMapping
from typing import Any

from torch import Tensor


def map_tensors(change: Callable[[Tensor], Tensor], value: Any) -> Any:
    """Return a copy of `value` in which each tensor has been changed."""
    if isinstance(value, Tensor):
        return change(value)
    if isinstance(value, MutableMapping):
        changed = copy.copy(value)
        for key, item in value.items():
            changed[key] = map_tensors(change, item)
        return changed
    if isinstance(value, tuple | list):
        items = [map_tensors(change, item) for item in value]
        is_named_tuple = hasattr(value, "_fields")
        return type(value)(*items) if is_named_tuple else type(value)(items)
    return value


def tensors_in(value: Any) -> list[Tensor]:
    """Return the tensors in the order in which `map_tensors` meets them."""
    if isinstance(value, Tensor):
        return [value]
    if isinstance(value, MutableMapping):
        value = list(value.values())
    if isinstance(value, tuple | list):
        return [tensor for item in value for tensor in tensors_in(item)]
    return []
