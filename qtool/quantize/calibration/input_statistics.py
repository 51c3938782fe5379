"""What calibration learns about an input group.

X is the group's input in the float model, and Z in the model quantized so far. Both are [tokens, K].
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from qtool.distributed.process_group import ProcessGroup
from qtool.quantize.methods.hessian import strips


@dataclass
class Inputs:
    """The two products have no columns where no method needs them."""

    peak: Tensor  # [K]: each channel's largest magnitude in Z
    hessian: Tensor  # Z'Z
    drift: Tensor  # E'Z, [N, K]; E is the float model's output minus the float weights' on Z
    produced: Tensor | None = None  # where a linear produces the inputs, the peaks of its own outputs
    crossed: bool = False  # whether `drift` is only (X - Z)'Z, [K, K], which the weights have yet to multiply

    def drift_of(self, W: Tensor, rows: slice) -> Tensor:
        """For these of the group's rows, whose weights are W."""
        return W @ self.drift if self.crossed else self.drift[rows]

    def divide(self, scales: Tensor) -> None:
        """The inputs are divided by `scales`, and the weights' columns multiplied."""
        self.peak /= scales
        if self.hessian.numel():
            self.hessian.div_(scales).div_(scales[:, None])
            self.drift /= scales
            if self.crossed:
                self.drift /= scales[:, None]


class InputStatistics:
    """Adds up Inputs over batches. Without `products`, only the peaks; else by products in `operands`.

    `weight` needs rows only for the products of a layer that adds to the stream.
    """

    def __init__(self, weight: Tensor, products: bool, operands: torch.dtype = torch.float32) -> None:
        self.weight, self.products, self.operands = weight, products, operands
        self._peak = weight.new_zeros(weight.shape[1])
        self._upper = weight.new_zeros(weight.shape[1], weight.shape[1] * products)
        self._wanted: Tensor | None = None
        self._cross: Tensor | None = None

    def add(
        self,
        x: Tensor,
        z: Tensor,
        residuals: tuple[Tensor, Tensor] | None = None,
        output: Tensor | None = None,
    ) -> None:
        """`residuals`, for a layer that adds to the stream, are the stream's error and its next value.

        `output` is X W', if that is at hand. No sum changes before the last allocation, so a batch that ran
        out of memory can be added again.
        """
        torch.maximum(self._peak, torch.maximum(z.amax(0), -z.amin(0)), out=self._peak)
        if not self.products:
            return
        if residuals is None:  # E'Z = W (X - Z)'Z, and W can wait
            self._cross = _accumulate(self._cross, x - z, z := z.to(self.operands))
        else:
            # Norms follow, so an error counts relative to its token's stream. A few tokens' are enormous.
            error, stream = residuals
            wanted = error + (x @ self.weight.T if output is None else output)  # what Z's stream should gain
            energy = stream.square().mean(-1, keepdim=True)
            share = energy.maximum(energy.median() / 16 + 1e-12).rsqrt_()
            z = (z * share).to(self.operands)
            self._wanted = _accumulate(self._wanted, wanted.mul_(share), z)
        for s in strips(z.shape[1]):
            _accumulate(self._upper[s, s.start :], z[:, s], z[:, s.start :])

    def finish(self, team: ProcessGroup) -> Inputs:
        """The sums over all the ranks' tokens."""
        team.barrier()  # on gloo, which notices a dead rank at once
        peak = team.all_reduce_max(self._peak)
        if not self.products:
            return Inputs(peak, self._upper, self.weight[:, :0])
        hessian = team.all_reduce_sum(self._upper)
        for s in strips(len(hessian)):
            hessian[s, s].triu_().add_(hessian[s, s].triu(1).T)
            hessian[s.stop :, s] = hessian[s, s.stop :].T
        if self._wanted is not None:  # E = wanted - Z W'
            return Inputs(
                peak, hessian, team.all_reduce_sum(self._wanted).addmm_(self.weight, hessian, alpha=-1)
            )
        assert self._cross is not None
        return Inputs(peak, hessian, team.all_reduce_sum(self._cross), crossed=True)


def _accumulate(total: Tensor | None, a: Tensor, b: Tensor) -> Tensor:
    """total += a'b, where the total is float32 and the product is in b's dtype."""
    if total is not None and total.dtype == b.dtype:
        return total.addmm_(a.T, b)
    product = a.to(b.dtype).T @ b
    return product.float() if total is None else total.add_(product)
