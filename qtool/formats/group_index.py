"""Other tools' g_idx, which gives each input any group, in terms of qtool's equal groups of neighbours.

Sorting the columns by their group makes each group a run of neighbours, and `QuantizedWeight.order` records
the sort. Where the runs are uneven, as when the last is cut short, they are divided into equal groups that
repeat a scale.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from qtool.errors import InputError
from qtool.numerics.grids.integer import symmetric_zero
from qtool.numerics.weight import QuantizedWeight
from qtool.spec import Scheme
from qtool.spec.options import SMALLEST_GROUP


@dataclass(frozen=True)
class Grouping:
    size: int
    """The size of qtool's groups, which divides the size of each group in the file."""
    sources: Tensor
    """For each of qtool's groups, the group in the file that it is a part of."""
    order: Tensor | None
    """The inputs, sorted by group, or None if they are in that order already."""

    @classmethod
    def of(cls, g_idx: Tensor, count: int, name: str) -> "Grouping":
        """Work out the grouping from the data, whatever the config says. The file has `count` groups."""
        if g_idx.dim() != 1 or g_idx.is_floating_point() or not 0 <= g_idx.min() <= g_idx.max() < count:
            raise InputError(
                f"The g_idx of {name} names groups that it has no scales for. Download it again."
            )
        sorted_groups, order = g_idx.long().sort(stable=True)
        size = math.gcd(*sorted_groups.bincount().tolist())
        was_sorted = sorted_groups.equal(g_idx.long())
        return cls(size=size, sources=sorted_groups[::size], order=None if was_sorted else order.int())

    def scheme(self, bits: int, zeros: Tensor | None, per_channel: bool = True) -> Scheme:
        """Return the integer scheme of such a weight. With `per_channel`, one group a row has no size."""
        return Scheme(
            bits=bits,
            groupsize=None if per_channel and len(self.sources) == 1 else self.size,
            symmetric=zeros is None or bool((zeros == symmetric_zero(bits)).all()),
            ordered=self.order is not None,
        )

    def regrouped(self, scheme: Scheme) -> Scheme:
        return scheme.model_copy(update={"groupsize": self.size, "ordered": self.order is not None})

    def weight(self, codes: Tensor, scales: Tensor, zeros: Tensor | None, scheme: Scheme) -> QuantizedWeight:
        """Build a weight from codes in the inputs' order, and scales and zeros in the file's groups."""
        if self.order is not None:
            codes = codes[:, self.order]
        return QuantizedWeight(
            codes=codes.contiguous(),
            scales=scales[:, self.sources].contiguous(),
            zeros=None if scheme.symmetric or zeros is None else zeros[:, self.sources].contiguous(),
            scheme=scheme,
            order=self.order,
        )


def plain_g_idx(width: int, size: int) -> Tensor:
    """Return the g_idx of groups that are runs of `size` neighbours."""
    return torch.arange(width, dtype=torch.int32) // size


def full_zeros(weight: QuantizedWeight) -> Tensor:
    """Return an integer weight's zero points, even where its symmetric scheme only implies them."""
    if weight.zeros is not None:
        return weight.zeros
    return torch.full(weight.scales.shape, symmetric_zero(weight.scheme.bits), dtype=torch.uint8)


def is_scattered(weight: QuantizedWeight) -> bool:
    """Return whether the file's groups were so uneven that only tiny ones divide them."""
    return weight.scheme.ordered and weight.scheme.group(weight.shape[1]) < SMALLEST_GROUP


def uneven_groups(weight: QuantizedWeight) -> tuple[Tensor, Tensor]:
    """Recover the file's groups, as runs of equal scales and zeros.

    Return the first of the weight's groups in each run, and the number of columns in each run.
    """
    scales = weight.scales
    zeros = full_zeros(weight)
    groups = scales.shape[1]
    differs_from_last = (scales[:, 1:] != scales[:, :-1]).any(0) | (zeros[:, 1:] != zeros[:, :-1]).any(0)
    edges = torch.tensor([0, *(differs_from_last.nonzero().flatten() + 1).tolist(), groups])
    return edges[:-1], edges.diff() * (weight.shape[1] // groups)


def padded(weight: QuantizedWeight, size: int = 32) -> QuantizedWeight:
    """Regroup a scattered weight into groups that the fast kernels take, by adding columns of zeros.

    The result is wider than its input, so only a product can use it, by reading the inputs in `order`.
    """
    assert weight.order is not None
    first_groups, run_sizes = uneven_groups(weight)
    groups_in_run = (run_sizes + size - 1) // size
    old_starts = run_sizes.cumsum(0) - run_sizes
    new_starts = size * (groups_in_run.cumsum(0) - groups_in_run)
    new_columns = torch.arange(weight.shape[1]) + (new_starts - old_starts).repeat_interleave(run_sizes)
    sources = first_groups.repeat_interleave(groups_in_run)

    zeros = full_zeros(weight)[:, sources]
    codes = zeros.repeat_interleave(size, 1)  # A code that equals its zero point stands for 0.
    codes[:, new_columns] = weight.codes
    order = weight.order.new_zeros(size * len(sources))
    order[new_columns] = weight.order
    return QuantizedWeight(
        codes=codes,
        scales=weight.scales[:, sources],
        zeros=None if weight.zeros is None else zeros,
        scheme=weight.scheme.model_copy(update={"groupsize": size}),
        input_scale=weight.input_scale,
        order=order,
    )
