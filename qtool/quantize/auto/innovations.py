"""How GPTQ changes what a rounding error costs.

GPTQ moves each column's error onto the columns that it solves later. So the error reaches the output only
through that channel's *innovation*: the part of the input that those later channels cannot predict. With U
the factor of `hessian.py`, the innovations of the inputs X are the columns of X U', each divided by U_ii.
"""

from collections.abc import Sequence
from contextlib import suppress

import torch
from torch import Tensor

from qtool.models.linears import InputGroup, Role
from qtool.quantize.calibration.input_statistics import Inputs, sink_importance
from qtool.quantize.methods import gptq, scaling
from qtool.quantize.methods.hessian import SHRINKAGE, Hessian, UnsolvableError, factorize
from qtool.quantize.methods.interface import Recipe

_WIDEST = 2048  # Wider inputs go in slices. The few tokens here could not show more correlations.
_LARGEST_TOKEN = 4  # The Hessian counts a token as at most this many times as long as the median one.
_LARGEST_LEVERAGE = 0.75
_ROW_MULTIPLE = 256  # On a CPU, torch compiles a bfloat16 product for each new shape.


class Innovations:
    def __init__(
        self, group: InputGroup, inputs: Sequence[Tensor], weight: Tensor, *, operand_dtype: torch.dtype
    ) -> None:
        """`inputs` has the group's input for each sequence, and `weight` some of the group's rows."""
        self.operand_dtype = operand_dtype
        x = torch.cat(list(inputs))
        self._token_weights = _token_weights(group, x, [len(each) for each in inputs])
        weighted = x * self._token_weights
        self.channel_scales = _channel_scales(group, weighted, weight)
        self.importance = torch.ones_like(self.channel_scales)
        """The cost of an error in each column, as the solver sees it. The largest is 1."""
        self._hessians: dict[int, Hessian] = {}
        weighted /= self.channel_scales
        for start in range(0, group.width, _WIDEST):
            part = self._operand(weighted[:, start : start + _WIDEST])
            with suppress(UnsolvableError):  # The solver too would only round.
                hessian = factorize((part.T @ part).float(), Recipe.percdamp, actorder=True)
                self._hessians[start] = hessian
                self.importance[start : start + _WIDEST] = hessian.U.diagonal()[hessian.stored_order] ** -2
        self.importance /= self.importance.max()

    def of(self, vectors: Tensor, *, are_inputs: bool) -> Tensor:
        """Return the innovations of [count, columns]. If these `are_inputs`, the Hessian was made of them.

        The Hessian predicts its own tokens better than others. Leaving a token out divides its innovation
        by 1 - h, where the leverage h is the token's own share in the prediction.
        """
        result = vectors / self.channel_scales
        for start, hessian in self._hessians.items():
            part = result[:, start : start + _WIDEST]
            U = hessian.U[:, hessian.stored_order].to(self.operand_dtype)
            whitened = (self._operand(part) @ U.T)[: len(part)].float()
            if are_inputs:
                squares = (whitened * self._token_weights).square_().mul_(1 - SHRINKAGE).cumsum_(1)
                leverage = squares[:, -1:] - squares  # This sums over the columns that come later.
                whitened /= leverage.clamp_(max=_LARGEST_LEVERAGE).neg_().add_(1)
            part.copy_(whitened.div_(hessian.U.diagonal()).index_select(1, hessian.stored_order))
        return result

    def _operand(self, rows: Tensor) -> Tensor:
        padding = -len(rows) % _ROW_MULTIPLE
        return torch.nn.functional.pad(rows.to(self.operand_dtype), (0, 0, 0, padding))


def _token_weights(group: InputGroup, x: Tensor, lengths: list[int]) -> Tensor:
    """Return [tokens, 1], which stands in for the weights that `input_statistics.py` gives the tokens."""
    if any(linear.role is Role.KEY for linear in group.linears):
        return sink_importance(x, lengths)
    norms = torch.linalg.vector_norm(x, dim=1, keepdim=True)
    return (_LARGEST_TOKEN * norms.median() / norms).nan_to_num(1).clamp(max=1)


def _channel_scales(group: InputGroup, x: Tensor, weight: Tensor) -> Tensor:
    if group.producer:
        gram = x.square().sum(0).expand(group.width, -1)  # Only its diagonal is read.
        with suppress(UnsolvableError):
            wanted = scaling.Magnitudes(weight, gram).scales(gptq.INPUT_EXPONENT, gptq.WEIGHT_EXPONENT)
            inputs = Inputs(peak=x.abs().amax(0), gram=gram, correlation=gram)
            return scaling.make_foldable(wanted, group, inputs)
    return x.new_ones(group.width)
