"""The result of solving one chunk of rows, and how a rank gives it to the others."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from qtool.distributed.process_group import ProcessGroup
from qtool.numerics.weight import QuantizedWeight, Weight, scheme_of
from qtool.spec import Scheme


class SquaredNorms(NamedTuple):
    """The two sums from which a relative error is made. Each adds up over rows."""

    error: float
    original: float


def relative_error(parts: Sequence[SquaredNorms]) -> float:
    """Return the norm of the error over that of the original, to four digits."""
    error = sum(part.error for part in parts)
    original = sum(part.original for part in parts)
    if not 0 < original < math.inf:
        return 0.0
    return float(f"{math.sqrt(max(error, 0) / original):.4g}")


@dataclass(frozen=True)
class Solved:
    weight: Weight
    norms: dict[str, dict[str, SquaredNorms]]
    """By module, and then by the error's name in the manifest."""
    record: dict[str, Any]
    """What the manifest says of how these rows were quantized."""


def broadcast(solved: Solved | None, sender: int, process_group: ProcessGroup) -> Solved:
    """Give every rank the result of the rank `sender`. What the other ranks pass is ignored."""
    if process_group.rank != sender:
        return _receive(sender, process_group)
    assert solved
    weight = solved.weight
    scheme = scheme_of(weight)
    facts = {
        "scheme": scheme.model_dump() if scheme else None,
        "norms": solved.norms,
        "record": solved.record,
    }
    process_group.broadcast_object(facts, sender)
    process_group.broadcast_tensors(
        {"floats": weight} if isinstance(weight, Tensor) else weight.tensors(), sender
    )
    return solved


def _receive(sender: int, process_group: ProcessGroup) -> Solved:
    facts: dict[str, Any] = process_group.broadcast_object({}, sender)
    tensors = process_group.broadcast_tensors({}, sender)
    weight: Weight
    if facts["scheme"] is None:
        weight = tensors["floats"]
    else:
        zeros = tensors.pop("zeros", None)
        weight = QuantizedWeight(scheme=Scheme(**facts["scheme"]), zeros=zeros, **tensors)
    norms = {
        module: {name: SquaredNorms(*pair) for name, pair in pairs.items()}
        for module, pairs in facts["norms"].items()
    }
    return Solved(weight, norms, facts["record"])
