"""A mixer's own forward, run on float matrices and stopped at the input of one of its groups."""

from collections.abc import Callable, Mapping
from itertools import groupby, takewhile
from typing import cast

import torch
from torch import Tensor

from qtool.kernels import Ops
from qtool.models.layers import LoadedBranch, LoadedNorm
from qtool.models.linears import InputGroup
from qtool.models.mixers import Attention, GatedMlp
from qtool.models.step import Step
from qtool.numerics.activations import FP4_ACTIVATIONS, round_activations
from qtool.numerics.floats import column_peaks, linear
from qtool.numerics.precision import tensor_cores
from qtool.numerics.weight import QuantizedWeight, Weight, dense, row_chunks, scheme_of
from qtool.quantize.sources import cpu_ops
from qtool.spec.scheme import Activations

_CHUNK_ELEMENTS = 1 << 22  # So many weights are dequantized at a time.


def stacked_matrix(
    group: InputGroup, weights: Mapping[str, Weight], dtype: torch.dtype, divisors: Tensor | None = None
) -> Tensor:
    """Return a group's weights as one float matrix, with its columns divided by any `divisors`."""
    parts = [weights[f"{module}.weight"] for module in group.rows_by_module]
    matrix = dense(parts[0][:1]).new_empty(sum(group.rows_by_module.values()), group.width, dtype=dtype)
    for destination, part in zip(matrix.split(list(group.rows_by_module.values())), parts, strict=True):
        for rows in row_chunks(part.shape, _CHUNK_ELEMENTS):
            values = dense(part[rows])
            destination[rows] = values if divisors is None else values / divisors
    return matrix


def normalized(stream: Tensor, norm: LoadedNorm) -> Tensor:
    return cpu_ops.rms_norm(stream, norm.weight, norm.eps) if stream.is_cpu else norm(stream)


def input_as_rounded(x: Tensor, weight: Weight | None) -> Tensor:
    """Return the input that the quantized stream multiplies by a weight.

    Only FP4 inputs are rounded. The error of 8 bits is too small to be worth undoing in later linears.
    """
    if isinstance(weight, QuantizedWeight) and _fp4_activations(weight):
        return round_activations(x.float(), weight.scheme.activations, weight.input_scale)
    return x


def _fp4_activations(weight: Weight) -> Activations | None:
    scheme = scheme_of(weight)
    return scheme.activations if scheme and scheme.activations in FP4_ACTIVATIONS else None


class FloatProduct:
    """A group's linears as one product in `operand_dtype`, with a float32 result."""

    def __init__(
        self,
        group: InputGroup,
        weights: Mapping[str, Weight],
        operand_dtype: torch.dtype,
        matrix: Tensor | None = None,
    ) -> None:
        """`matrix` is the group's `stacked_matrix`, if the caller has it already."""
        self.matrix = (
            stacked_matrix(group, weights, operand_dtype) if matrix is None else matrix.to(operand_dtype)
        )
        # Neighbouring linears whose inputs are rounded alike are multiplied together.
        parts = [weights[f"{module}.weight"] for module in group.rows_by_module]
        runs = [list(run) for _, run in groupby(parts, _fp4_activations)]
        self._run_rows = [sum(part.shape[0] for part in run) for run in runs]
        self._run_weights = [run[0] if _fp4_activations(run[0]) else None for run in runs]
        self.bias: Tensor | None = None
        if group.bias:
            self.bias = torch.cat([dense(weights[f"{module}.bias"]) for module in group.rows_by_module])

    def __call__(self, x: Tensor) -> Tensor:
        return self.narrow(x).float()

    def narrow(self, x: Tensor) -> Tensor:
        """Return the result in `operand_dtype`, unless a bias is added to it."""
        with tensor_cores(x.device):
            outputs = [
                linear(input_as_rounded(x, weight).to(matrix.dtype), matrix)
                for weight, matrix in zip(self._run_weights, self.matrix.split(self._run_rows), strict=True)
            ]
        output = outputs[0] if len(outputs) == 1 else torch.cat(outputs, -1)
        return output if self.bias is None else output.float().add_(self.bias)


def product_after_division(
    group: InputGroup, weights: Mapping[str, Weight], operand_dtype: torch.dtype, divisors: Tensor | None
) -> Callable[[Tensor], Tensor]:
    """Return the product of a group whose inputs are first divided by any `divisors`.

    Unless the inputs are then rounded, the weights are divided instead, which is done only once.
    """
    rounds_inputs = any(_fp4_activations(weights[f"{module}.weight"]) for module in group.rows_by_module)
    if rounds_inputs and divisors is not None:
        product = FloatProduct(group, weights, operand_dtype)
        return lambda x: product(x / divisors)
    matrix = stacked_matrix(group, weights, operand_dtype, divisors)
    return FloatProduct(group, weights, operand_dtype, matrix=matrix)


class _Reached(Exception):
    """Ends a mixer's forward at the group whose input was wanted."""

    def __init__(self, inputs: Tensor) -> None:
        self.inputs = inputs


class PartialForward:
    """Maps the residual stream to the input of the group `until`, or to the mixer's output if that is None.

    It copies the weights as they are when it is made, and only those of the groups before `until`.
    The result is in float32 or in `operand_dtype`.
    """

    def __init__(
        self,
        branch: LoadedBranch,
        weights: Mapping[str, Weight],
        *,
        until: InputGroup | None,
        operand_dtype: torch.dtype,
        watched: str = "",
    ) -> None:
        """If `watched` names an earlier linear, `peaks` gathers the largest magnitude of each output."""
        self.branch = branch
        earlier = takewhile(lambda group: group != until, branch.mixer.input_groups)
        self.earlier_products = {group.name: FloatProduct(group, weights, operand_dtype) for group in earlier}
        self.on_cpu_ops = branch.backend.device.type == "cpu" and type(branch.mixer) in (Attention, GatedMlp)
        self.watched = watched
        self.peaks: Tensor | None = None
        if watched:
            outputs = weights[f"{watched}.weight"].shape[0]
            self.peaks = torch.zeros(outputs, device=branch.backend.device)

    def __call__(self, stream: Tensor, step: Step) -> Tensor:
        branch = self.branch
        try:
            return branch.mixer.forward(
                normalized(stream, branch.norm) if branch.norm else stream,
                step,
                state=branch.passing_state(step),
                parameters=branch.mixer_parameters,
                linear=self._linear,
                ops=cast(Ops, cpu_ops) if self.on_cpu_ops else branch.backend.ops,
            )
        except _Reached as reached:
            return reached.inputs

    def _linear(self, group: InputGroup, x: Tensor) -> Tensor:
        if group.name not in self.earlier_products:
            raise _Reached(x)
        product = self.earlier_products[group.name]
        outputs = product.narrow(x) if self.on_cpu_ops else product(x)
        if self.peaks is not None and self.watched in group.rows_by_module:
            own = group.split(outputs)[self.watched]
            torch.maximum(self.peaks, column_peaks(own), out=self.peaks)
        return outputs
