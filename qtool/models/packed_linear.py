"""Linears whose weights are packed for the kernels that multiply by them."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import groupby
from typing import Any, Literal, cast

import torch
from torch import Tensor, nn

from qtool.kernels import Backend, Ops
from qtool.kernels.gpu import optimizations
from qtool.kernels.interface import FusingKernel, GatedActivation, InputNorm, interleaved_rows
from qtool.models.linears import Rows
from qtool.numerics.weight import Weight, dense, stack


class PackedLinear(nn.Module):
    def __init__(
        self,
        weight: Weight,
        bias: Weight | None,
        backend: Backend,
        *,
        after_norm: bool = False,
        gate: GatedActivation | None = None,
    ) -> None:
        """`after_norm` and `gate` tell of the ops before and after the product, which a kernel may take in.

        `fuses_norm` and the attribute `gate` then say whether it does.
        """
        super().__init__()
        self.gate = gate if gate and backend.fuses_gate(weight, gate) else None
        if self.gate:
            rows = interleaved_rows(weight.shape[0])
            weight = weight[rows]
            bias = None if bias is None else bias[rows]
        self.kernel, self.packed = backend.pack(weight)
        self.bias = None if bias is None else dense(bias).to(backend.device, backend.activation_dtype)
        self.dtype = backend.activation_dtype
        self.ops = backend.ops
        # Another tool's weight in activation order has its columns permuted, so its input is permuted alike.
        # qtool's own GPTQ never makes such a weight.
        self.order: Tensor | None = None
        if not isinstance(weight, Tensor) and weight.order is not None:
            self.order = weight.order.to(backend.device)
        self._may_fuse_norm = after_norm and self.order is None and backend.fuses_norm(weight, self.gate)

    def fuses_norm(self, x: Tensor) -> bool:
        """Say whether `forward` should be given this input as it is, together with its norm."""
        if not self._may_fuse_norm or not optimizations.enabled("fused-norm"):
            return False
        return cast(FusingKernel, self.kernel).fuses_norm(self.packed, len(x))

    def forward(
        self,
        x: Tensor,
        residual: Tensor | None = None,
        *,
        norm: InputNorm | None = None,
        out_dtype: torch.dtype | None = None,
    ) -> Tensor:
        if self.order is not None:
            x = self.ops.reorder(x, self.order)
        if norm is None and self.gate is None:
            return self.kernel.matmul(x, self.packed, self.bias, residual)
        return cast(FusingKernel, self.kernel).matmul(
            x, self.packed, self.bias, residual, norm=norm, gate=self.gate, out_dtype=out_dtype
        )

    def rows(self, ids: Tensor) -> Tensor:
        """Look up rows of the weight, as an embedding does."""
        return self.kernel.read_rows(ids, self.packed, self.dtype)


class ConcatLinear(nn.Module):
    """Linears that read one input but cannot share a product, with their outputs side by side."""

    def __init__(self, parts: Iterable[PackedLinear], ops: Ops) -> None:
        super().__init__()
        self.parts = nn.ModuleList(parts)
        self.ops = ops

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        outputs = self.ops.join([part(x) for part in self.parts])
        return outputs if residual is None else self.ops.add(residual, outputs)


def read_rows(
    rows: Sequence[Rows], weights: Mapping[str, Weight], tensor: Literal["weight", "bias"]
) -> list[Weight]:
    """Return each part of a product's weight or bias. A linear that gives several parts is read once."""
    stored = {module: weights[f"{module}.{tensor}"] for module in dict.fromkeys(part.module for part in rows)}
    return [
        stored[module] if indices is None else stored[module][torch.tensor(indices)]
        for module, indices in rows
    ]


def pack_rows(
    rows: Sequence[Rows],
    weights: Mapping[str, Weight],
    backend: Backend,
    *,
    bias: bool,
    after_norm: bool = False,
    gate: GatedActivation | None = None,
) -> nn.Module:
    """Pack the rows of some linears that read one input into as few products as their schemes allow.

    If that is one product, it is told of `after_norm` and `gate`.
    """
    matrices = read_rows(rows, weights, "weight")
    biases = read_rows(rows, weights, "bias") if bias else []

    def pack(run: Sequence[int], **neighbours: Any) -> PackedLinear:
        stacked_bias = stack([biases[index] for index in run]) if bias else None
        return PackedLinear(stack([matrices[index] for index in run]), stacked_bias, backend, **neighbours)

    runs = stackable_runs(matrices)
    if len(runs) == 1:
        return pack(runs[0], after_norm=after_norm, gate=gate)
    return ConcatLinear(map(pack, runs), backend.ops)


def stackable_runs(matrices: Sequence[Weight]) -> list[list[int]]:
    """Return the indices of each run of neighbouring matrices that can be stacked into one."""
    runs = groupby(range(len(matrices)), key=lambda index: storage_of(matrices[index]))
    return [list(run) for _, run in runs]


def storage_of(weight: Weight) -> object:
    """Return a value that is equal for weights that can be stacked into one."""
    if isinstance(weight, Tensor):
        return weight.dtype
    input_scale = None if weight.input_scale is None else float(weight.input_scale)
    order = None if weight.order is None else weight.order.tolist()
    return weight.scheme, weight.scales.dtype, input_scale, order
