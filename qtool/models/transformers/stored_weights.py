"""A pass that reads each weight from the checkpoint when it is needed, and so holds almost none."""

from collections.abc import Iterator

import torch
from torch import Tensor

from qtool.models.pretrained import Pretrained
from qtool.models.transformers.forward_pass import ForwardPass
from qtool.numerics.weight import QuantizedWeight, Weight


class StoredWeights(ForwardPass):
    """It gives float32 weights. It keeps only the rows that it has looked up, or a quantized table whole."""

    def __init__(self, model: Pretrained, device: torch.device) -> None:
        self.model = model
        self.device = device
        self._rows: dict[tuple[str, int], Tensor] = {}
        self._tables: dict[str, Weight] = {}

    def tensor(self, name: str) -> Tensor:
        return in_float32(self.model.weight(name).to(self.device))

    def rows(self, name: str, ids: Tensor) -> Tensor:
        if not self.model.is_stored_as_floats(name):
            if name not in self._tables:
                self._tables[name] = self.model.weight(name)
            picked = in_float32(self._tables[name][ids.flatten().cpu()])
            return picked.unflatten(0, ids.shape).to(self.device)
        stored_name = self.model.stored_name(name)
        rows = []
        for row in ids.flatten().tolist():
            if (name, row) not in self._rows:
                self._rows[name, row] = self.model.checkpoint.tensor(stored_name, slice(row, row + 1))
            rows.append(self._rows[name, row])
        return in_float32(torch.cat(rows).to(self.device)).unflatten(0, ids.shape)

    def chunks(self, name: str) -> Iterator[Weight]:
        """Yield a matrix's rows as they are stored, some at a time if they can be read so."""
        if self.model.is_stored_as_floats(name):
            yield from self.model.checkpoint.chunks(self.model.stored_name(name))
        else:
            yield self.model.weight(name)


def in_float32(weight: Weight) -> Tensor:
    """Return a weight as float32, unless it holds integers."""
    if isinstance(weight, QuantizedWeight):
        return weight.dequantize()
    return weight.float() if weight.is_floating_point() else weight
