"""A pass that holds all the weights that a text needs, with each matrix packed for one of qtool's kernels."""

import torch
from torch import Tensor

from qtool.kernels import Backend
from qtool.models.config import EMBEDDING, HEAD
from qtool.models.packed_linear import PackedLinear
from qtool.models.transformers.forward_pass import ForwardPass
from qtool.models.transformers.model import TransformersModel
from qtool.models.transformers.stored_weights import in_float32
from qtool.numerics.weight import QuantizedWeight
from qtool.system import memory
from qtool.system.progress import Progress, counted, silent

_EMBEDDING_WEIGHT = f"{EMBEDDING}.weight"
_HEAD_WEIGHT = f"{HEAD}.weight"


class PackedWeights(ForwardPass):
    """The modules compute in float32, and only the products are in the backend's dtype.

    A kernel rounds a linear's input as its scheme says. Towers for images and sound are never read.
    """

    def __init__(self, model: TransformersModel, backend: Backend, progress: Progress = silent) -> None:
        self.model = model
        self.backend = backend
        self._matrices: dict[str, PackedLinear] = {}
        self._tensors: dict[str, Tensor] = {}
        self._needed_whole = set(model.probe.read_whole)

        self._load(_HEAD_WEIGHT)
        if model.confirm_tied() and _HEAD_WEIGHT in self._matrices:
            self._matrices[_EMBEDDING_WEIGHT] = self._matrices[_HEAD_WEIGHT]
        for block in counted(progress, "Loading", model.probe.blocks):
            for name in self._names_in(block):
                self._load(name)
            memory.release()
        for name in sorted(model.probe.used & model.naming.blanks.keys()):
            self._load(name)

    def tensor(self, name: str) -> Tensor:
        self._load(name)
        if name in self._tensors:
            return self._tensors[name]
        return self.rows(name, torch.arange(len(self.model.naming.blanks[name]), device=self.backend.device))

    def linear(self, name: str, x: Tensor) -> Tensor:
        matrix = self._matrices.get(name)
        if matrix is None or x.numel() == 0:
            return super().linear(name, x)
        product = matrix(x.reshape(-1, x.shape[-1]).to(self.backend.activation_dtype))
        return product.to(x.dtype).reshape(*x.shape[:-1], -1)

    def rows(self, name: str, ids: Tensor) -> Tensor:
        matrix = self._matrices.get(name)
        if matrix is None:
            return super().rows(name, ids)
        # A kernel works on bare pointers, and the model's own code may have computed these ids.
        if ids.numel() and not 0 <= int(ids.min()) <= int(ids.max()) < len(self.model.naming.blanks[name]):
            raise IndexError(f"an index is out of range for {name}")
        rows = matrix.rows(ids.reshape(1, -1).long().contiguous()).float()
        if matrix.order is not None:
            rows = rows[:, matrix.order.argsort()]
        return rows.unflatten(0, ids.shape)

    def _names_in(self, block: str) -> list[str]:
        """Return all of a block's weights, since the probe's few tokens may have missed some."""
        naming = self.model.naming
        sources = [source for path, source in naming.sources.items() if path.startswith(f"{block}.")]
        return [name for source in sources for name in source.names if name not in naming.missing]

    def _load(self, name: str) -> None:
        if name in self._matrices or name in self._tensors:
            return
        weight = self.model.weight(name)
        if isinstance(weight, QuantizedWeight) or self._is_only_multiplied(name, weight):
            self._matrices[name] = PackedLinear(weight, None, self.backend)
        else:
            self._tensors[name] = in_float32(weight).to(self.backend.device, copy=True)

    def _is_only_multiplied(self, name: str, weight: Tensor) -> bool:
        """Tell whether a kernel can serve every use of a float weight, which then keeps its narrow dtype."""
        is_matrix = weight.dim() == 2 and weight.dtype == self.model.checkpoint.dtype
        return is_matrix and name not in self._needed_whole
