"""A mixer's own forward, run on float matrices and stopped at the input of one of its groups."""

from collections.abc import Mapping
from itertools import takewhile

import torch
from torch import Tensor
from torch.nn import functional as F

from qtool.models.layers import LoadedBranch
from qtool.models.linears import InputGroup
from qtool.models.step import Step
from qtool.numerics.weight import Weight, dense, row_chunks

_CHUNK_ELEMENTS = 1 << 22  # So many weights are dequantized at a time.


def stacked_matrix(group: InputGroup, weights: Mapping[str, Weight], dtype: torch.dtype) -> Tensor:
    """Return a group's weights as one float matrix."""
    parts = [weights[f"{module}.weight"] for module in group.rows_by_module]
    matrix = dense(parts[0][:1]).new_empty(sum(group.rows_by_module.values()), group.width, dtype=dtype)
    for destination, part in zip(matrix.split(list(group.rows_by_module.values())), parts, strict=True):
        for rows in row_chunks(part.shape, _CHUNK_ELEMENTS):
            destination[rows] = dense(part[rows])
    return matrix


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
        self.bias: Tensor | None = None
        if group.bias:
            self.bias = torch.cat([dense(weights[f"{module}.bias"]) for module in group.rows_by_module])

    def __call__(self, x: Tensor) -> Tensor:
        output = F.linear(x.to(self.matrix.dtype), self.matrix).float()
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
