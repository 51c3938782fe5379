"""A mixer's own forward, run on float matrices and stopped at the input of one of its groups."""

from collections.abc import Mapping
from itertools import groupby, takewhile

import torch
from torch import Tensor
from torch.nn import functional as F

from qtool.models.layers import LoadedBranch
from qtool.models.linears import InputGroup
from qtool.models.step import Step
from qtool.numerics.activations import FP4_ACTIVATIONS, round_activations
from qtool.numerics.weight import QuantizedWeight, Weight, dense, row_chunks, scheme_of
from qtool.spec.scheme import Activations

_CHUNK_ELEMENTS = 1 << 22  # So many weights are dequantized at a time.


def stacked_matrix(group: InputGroup, weights: Mapping[str, Weight], dtype: torch.dtype) -> Tensor:
    """Return a group's weights as one float matrix."""
    parts = [weights[f"{module}.weight"] for module in group.rows_by_module]
    matrix = dense(parts[0][:1]).new_empty(sum(group.rows_by_module.values()), group.width, dtype=dtype)
    for destination, part in zip(matrix.split(list(group.rows_by_module.values())), parts, strict=True):
        for rows in row_chunks(part.shape, _CHUNK_ELEMENTS):
            destination[rows] = dense(part[rows])
    return matrix


def input_as_rounded(x: Tensor, weight: Weight | None) -> Tensor:
    """Return the input that the quantized stream multiplies by a weight.

    Only FP4 inputs are rounded. The error of 8 bits is too small to be worth undoing in later linears.
    """
    if isinstance(weight, QuantizedWeight) and _fp4_activations(weight):
        return round_activations(x, weight.scheme.activations, weight.input_scale)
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
        outputs = [
            F.linear(input_as_rounded(x, weight).to(matrix.dtype), matrix)
            for weight, matrix in zip(self._run_weights, self.matrix.split(self._run_rows), strict=True)
        ]
        output = (outputs[0] if len(outputs) == 1 else torch.cat(outputs, -1)).float()
        return output if self.bias is None else output.add_(self.bias)


class _Reached(Exception):
    """Ends a mixer's forward at the group whose input was wanted."""

    def __init__(self, inputs: Tensor) -> None:
        self.inputs = inputs


class PartialForward:
    """Maps the residual stream to the input of the group `until`, or to the mixer's output if that is None.

    It copies the weights as they are when it is made, and only those of the groups before `until`.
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
        self.watched = watched
        self.peaks: Tensor | None = None
        if watched:
            outputs = weights[f"{watched}.weight"].shape[0]
            self.peaks = torch.zeros(outputs, device=branch.backend.device)

    def __call__(self, stream: Tensor, step: Step) -> Tensor:
        try:
            return self.branch.mix(stream, step, state=self.branch.passing_state(step), linear=self._linear)
        except _Reached as reached:
            return reached.inputs

    def _linear(self, group: InputGroup, x: Tensor) -> Tensor:
        if group.name not in self.earlier_products:
            raise _Reached(x)
        outputs = self.earlier_products[group.name](x)
        if self.peaks is not None and self.watched in group.rows_by_module:
            own = group.split(outputs)[self.watched]
            torch.maximum(self.peaks, own.amax(0).maximum(-own.amin(0)), out=self.peaks)
        return outputs
