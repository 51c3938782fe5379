"""The result of solving one chunk of rows, and how a rank gives it to the others."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from qtool.distributed.process_group import ProcessGroup
from qtool.numerics.weight import QuantizedWeight, Weight, scheme_of
from qtool.spec import Scheme


@dataclass(frozen=True)
class Solved:
    """`squares` holds the squared error and the squared size, by module and then by the error's name."""

    weight: Weight
    squares: dict[str, dict[str, list[float]]]
    record: dict[str, Any]


def broadcast(solved: Solved | None, source: int, team: ProcessGroup) -> Solved:
    """Every rank gets the source rank's result. What the others pass is ignored."""
    if team.rank == source:
        assert solved
        weight = solved.weight
        scheme = scheme_of(weight)
        fields = {"floats": weight} if isinstance(weight, Tensor) else vars(weight)
        sent = {"scheme": scheme and scheme.model_dump(), "squares": solved.squares, "record": solved.record}
        team.broadcast_object(sent, source)
        team.broadcast_tensors(
            {name: part for name, part in fields.items() if isinstance(part, Tensor)}, source
        )
        return solved

    facts: dict[str, Any] = team.broadcast_object({}, source)
    tensors = team.broadcast_tensors({}, source)
    if facts["scheme"] is None:
        return Solved(tensors["floats"], facts["squares"], facts["record"])
    zeros = tensors.pop("zeros", None)
    received = QuantizedWeight(scheme=Scheme(**facts["scheme"]), zeros=zeros, **tensors)
    return Solved(received, facts["squares"], facts["record"])
