"""A pass that reads each weight from the checkpoint when it is needed, and so holds almost none."""

import torch
from torch import Tensor

from qtool.models.transformers.forward_pass import ForwardPass
from qtool.models.transformers.model import TransformersModel
from qtool.numerics.weight import QuantizedWeight, Weight


class StoredWeights(ForwardPass):
    """It gives float32 weights, and keeps only the rows of tables that it has looked up."""

    def __init__(self, model: TransformersModel, device: torch.device) -> None:
        self.model = model
        self.device = device
        self._rows: dict[tuple[str, int], Tensor] = {}

    def tensor(self, name: str) -> Tensor:
        return in_float32(self.model.weight(name).to(self.device))

    def rows(self, name: str, ids: Tensor) -> Tensor:
        checkpoint = self.model.checkpoint
        stored_name = self.model.stored_name(name)
        if stored_name not in checkpoint or stored_name in checkpoint.schemes:
            picked = in_float32(self.model.weight(name)[ids.flatten().cpu()])
            return picked.unflatten(0, ids.shape).to(self.device)
        rows = []
        for row in ids.flatten().tolist():
            if (name, row) not in self._rows:
                self._rows[name, row] = checkpoint.tensor(stored_name, slice(row, row + 1))
            rows.append(self._rows[name, row])
        return in_float32(torch.cat(rows).to(self.device)).unflatten(0, ids.shape)


def in_float32(weight: Weight) -> Tensor:
    """Return a weight as float32, unless it holds integers."""
    if isinstance(weight, QuantizedWeight):
        return weight.dequantize()
    return weight.float() if weight.is_floating_point() else weight
