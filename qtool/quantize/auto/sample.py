"""A few rows of a weight that stand for all of it, and what rounding them adds to the KL divergence.

To second order, independent weight errors E cost sum(F * E²) / 2, where F is the diagonal of the Fisher
information: the squared gradient of a sequence's loss, on labels that the model itself drew.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from qtool.numerics.grids import grid_of
from qtool.quantize.methods import scale_search
from qtool.quantize.methods.interface import Recipe


@dataclass(frozen=True)
class Sample:
    """The rows of several weights, such as experts, may lie side by side.

    A model has hundreds of samples, so their two matrices may be in bfloat16.
    """

    weight: Tensor
    """[rows, columns], times any channel scales."""
    fisher: Tensor
    """F / 2 for one token, scaled so that these rows stand for all. For GPTQ, it is of the innovations."""
    importance: Tensor
    """[columns]: what GPTQ's search of scales knows of the cost of an error in each column."""
    width: int
    """The number of columns of one weight."""

    @classmethod
    def side_by_side(cls, samples: Sequence["Sample"]) -> "Sample":
        """Join samples of one shape, so that a search goes over them all at once."""
        return cls(
            weight=torch.cat([sample.weight for sample in samples], 1),
            fisher=torch.cat([sample.fisher for sample in samples], 1),
            importance=torch.cat([sample.importance for sample in samples]),
            width=samples[0].width,
        )

    def loss_of_zeros(self) -> float:
        """Return the loss of an error as large as the weights, which each bit divides by about four."""
        return float((self.fisher.float().sum(1) * self.weight.float().square().mean(1)).sum())

    def loss(self, recipe: Recipe, scale_dtype: torch.dtype) -> float:
        """Return the KL, in nats a token, of quantizing the weights on the method's own scales."""
        scheme = recipe.scheme.model_copy(update={"groupsize": recipe.scheme.group(self.width)})
        weight = self.weight.float()
        grid = grid_of(scheme, scale_dtype, signed_scales=recipe.signed_scales).prepare(weight)
        groups = grid.groups(weight)
        if recipe.method == "gptq" or grid.searches_to_round:
            params = scale_search.search(weight, self.importance, grid)
        else:
            params = grid.span(groups)
        return float(grid.rounding_error(groups, params).square_().flatten(1).mul_(self.fisher).sum())


def draw(likely_loss: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Draw `count` items in proportion to their likely loss, or take them all if there are no more.

    Return their indices, and for each the factor on its loss under which the expected sum is that of all.
    """
    device = likely_loss.device
    if len(likely_loss) <= count:
        return torch.arange(len(likely_loss), device=device), torch.ones(len(likely_loss), device=device)
    shares = likely_loss.cpu().double()
    if not 0 < shares.sum() < math.inf:
        shares = torch.ones_like(shares)
    shares = shares / shares.sum()
    indices = torch.searchsorted(shares.cumsum(0), (torch.arange(count) + 0.5) / count)
    return indices.to(device), (count * shares[indices]).reciprocal().float().to(device)
