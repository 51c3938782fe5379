"""A short account of the matrices that a plan leaves float by itself, however many there are."""

import re
from collections.abc import Mapping
from typing import Any

_INDEX = re.compile(r"(?<=\.)\d+(?=\.|$)")


def left_float_record(left_float: Mapping[str, str]) -> dict[str, dict[str, Any]]:
    """Return, for each kind of matrix, how many stay float, and their names with `*` for each index."""
    modules_by_kind: dict[str, list[str]] = {}
    for module, kind in left_float.items():
        modules_by_kind.setdefault(kind, []).append(module)
    return {
        kind: {
            "count": len(modules),
            "modules": list(dict.fromkeys(_INDEX.sub("*", name) for name in modules)),
        }
        for kind, modules in modules_by_kind.items()
    }
