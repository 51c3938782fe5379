"""One product of all of a block's routed experts, such as their down projections."""

from collections.abc import Iterable, Iterator, Mapping, Sequence

import torch
from torch import Tensor, nn

from qtool.kernels import Backend, Ops
from qtool.kernels.interface import Routes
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
    ) -> None:
        super().__init__()
        self.kernel, self.packed = backend.pack_experts(_matrices(experts, weights), count=len(experts))
        self.bias: Tensor | None = None
        if bias:
            biases = [dense(stack(read_rows(rows, weights, "bias"))) for rows in experts]
            self.bias = torch.stack(biases).to(backend.device, backend.activation_dtype)

    def forward(self, x: Tensor, routes: Routes) -> Tensor:
        return self.kernel.matmul_experts(x, self.packed, self.bias, routes)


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


def pack_experts(groups: Sequence[InputGroup], weights: Mapping[str, Weight], backend: Backend) -> nn.Module:
    """Pack the same group of every expert."""

    def pack(run: Sequence[int]) -> StackedExperts:
        experts = [[group.whole_rows[index] for index in run] for group in groups]
        return StackedExperts(experts, weights, backend, bias=groups[0].bias)

    runs = stackable_runs(read_rows(groups[0].whole_rows, weights, "weight"))
    try:
        parts = [pack(run) for run in runs]
        return parts[0] if len(parts) == 1 else ConcatExperts(parts, backend.ops)
    except _UnstackableError as error:
        backend.fall_back("Running one expert at a time, which is slower.", str(error))
    backend.routes_on_host = True
    return SeparateExperts(groups, weights, backend)
