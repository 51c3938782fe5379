"""A short account of the matrices that a plan leaves float by itself, however many there are."""

import re
from collections.abc import Mapping

from qtool.formats.manifest import LeftFloatRecord

_INDEX = re.compile(r"(?<=\.)\d+(?=\.|$)")


def left_float_records(left_float: Mapping[str, str]) -> dict[str, LeftFloatRecord]:
    """Return a record for each kind of matrix, given the kind of each."""
    modules_by_kind: dict[str, list[str]] = {}
    for module, kind in left_float.items():
        modules_by_kind.setdefault(kind, []).append(module)
    records = {}
    for kind, modules in modules_by_kind.items():
        globs = dict.fromkeys(_INDEX.sub("*", module) for module in modules)
        records[kind] = LeftFloatRecord(count=len(modules), modules=list(globs))
    return records
