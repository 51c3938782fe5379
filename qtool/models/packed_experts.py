"""One product of all of a block's routed experts, such as their down projections."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from qtool.kernels import Backend, Ops
from qtool.kernels.interface import GatedActivation, Routes, interleaved_rows
from qtool.kernels.reference_experts import one_expert_at_a_time
from qtool.models.linears import InputGroup, Rows
from qtool.models.packed_linear import pack_rows, read_rows, stackable_runs, storage_of
from qtool.numerics.weight import QuantizedWeight, Weight, dense, scheme_of, stack


class _UnstackableError(Exception):
    """The experts cannot share one product. The message says why."""


class StackedExperts(nn.Module):
    """Experts that one call of a kernel multiplies by. They are read and packed one at a time."""

    def __init__(
        self,
        experts: Sequence[Sequence[Rows]],
        weights: Mapping[str, Weight],
        backend: Backend,
        *,
        bias: bool,
        gate: GatedActivation | None = None,
    ) -> None:
        """`gate` is the activation after the product. The attribute keeps it if the kernel applies it."""
        super().__init__()
        matrices = _matrices(experts, weights)
        first = next(matrices)
        self.gate = gate if gate and backend.fuses_gate_of_experts(first, gate) else None
        order = interleaved_rows(first.shape[0]) if self.gate else None
        in_order = (matrix if order is None else matrix[order] for matrix in chain([first], matrices))
        self.kernel, self.packed = backend.pack_experts(in_order, count=len(experts))
        self.bias: Tensor | None = None
        if bias:
            biases = [dense(stack(read_rows(rows, weights, "bias"))) for rows in experts]
            if order is not None:
                biases = [expert_bias[order] for expert_bias in biases]
            self.bias = torch.stack(biases).to(backend.device, backend.activation_dtype)

    def forward(self, x: Tensor, routes: Routes) -> Tensor:
        options: dict[str, Any] = {"gate": self.gate} if self.gate else {}
        return self.kernel.matmul_experts(x, self.packed, self.bias, routes, **options)


class ConcatExperts(nn.Module):
    """Experts whose linears, such as gate and up, are stored in different ways, and so are stacked apart."""

    def __init__(self, parts: Iterable[StackedExperts], ops: Ops) -> None:
        super().__init__()
        self.parts = nn.ModuleList(parts)
        self.ops = ops

    def forward(self, x: Tensor, routes: Routes) -> Tensor:
        return self.ops.join([part(x, routes) for part in self.parts])


class SeparateExperts(nn.Module):
    """Experts that are each a product of their own, which may be stored in any way."""

    def __init__(self, groups: Sequence[InputGroup], weights: Mapping[str, Weight], backend: Backend) -> None:
        super().__init__()
        self.rows = sum(groups[0].rows_by_module.values())
        self.products = nn.ModuleList(
            pack_rows(group.whole_rows, weights, backend, bias=group.bias) for group in groups
        )

    def forward(self, x: Tensor, routes: Routes) -> Tensor:
        return one_expert_at_a_time(x, routes, self._multiply, rows=self.rows)

    def _multiply(self, expert: int, inputs: Tensor) -> Tensor:
        return self.products[expert](inputs)


def _matrices(experts: Sequence[Sequence[Rows]], weights: Mapping[str, Weight]) -> Iterator[Weight]:
    """Yield each expert's linears as one matrix. Experts may differ in their input scales, but no further."""
    kinds = set()
    for rows in experts:
        linears = read_rows(rows, weights, "weight")
        first = linears[0]
        if isinstance(first, QuantizedWeight) and first.order is not None:
            raise _UnstackableError("Their columns are stored in activation order.")
        kinds.add((scheme_of(first), first.dtype if isinstance(first, Tensor) else first.scales.dtype))
        if len(kinds) > 1 or any(storage_of(linear) != storage_of(first) for linear in linears):
            raise _UnstackableError("The experts of a block differ in how they are quantized.")
        yield stack(linears)


def pack_experts(
    groups: Sequence[InputGroup],
    weights: Mapping[str, Weight],
    backend: Backend,
    gate: GatedActivation | None = None,
) -> nn.Module:
    """Pack the same group of every expert. If that gives one product, it is told of `gate`."""

    def pack(run: Sequence[int], gate: GatedActivation | None = None) -> StackedExperts:
        experts = [[group.whole_rows[index] for index in run] for group in groups]
        return StackedExperts(experts, weights, backend, bias=groups[0].bias, gate=gate)

    runs = stackable_runs(read_rows(groups[0].whole_rows, weights, "weight"))
    try:
        return pack(runs[0], gate) if len(runs) == 1 else ConcatExperts(map(pack, runs), backend.ops)
    except _UnstackableError as error:
        backend.fall_back("Running one expert at a time, which is slower.", str(error))
    backend.routes_on_host = True
    return SeparateExperts(groups, weights, backend)
