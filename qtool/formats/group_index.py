"""Other tools' g_idx, which gives each input its group, as our equal groups of neighbouring columns."""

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
    size: int  # of our groups. Where theirs are uneven, as when the last is cut short, ours divide them
    sources: Tensor  # for each of ours, theirs
    order: Tensor | None

    @classmethod
    def of(cls, g_idx: Tensor, count: int, name: str) -> "Grouping":
        """Decided from the data, whatever the config says."""
        if g_idx.dim() != 1 or g_idx.is_floating_point() or not 0 <= g_idx.min() <= g_idx.max() < count:
            raise InputError(
                f"The g_idx of {name} names groups that it has no scales for. Download it again."
            )
        groups, order = g_idx.long().sort(stable=True)
        size = math.gcd(*groups.bincount().tolist())
        return cls(size, groups[::size], None if groups.equal(g_idx.long()) else order.int())

    def scheme(self, bits: int, zeros: Tensor | None, per_channel: bool = True) -> Scheme:
        scheme = Scheme(bits=bits, groupsize=None if per_channel and len(self.sources) == 1 else self.size)
        symmetric = zeros is None or bool((zeros == symmetric_zero(scheme.bits)).all())
        return scheme.model_copy(update={"symmetric": symmetric, "ordered": self.order is not None})

    def regrouped(self, scheme: Scheme) -> Scheme:
        return scheme.model_copy(update={"groupsize": self.size, "ordered": self.order is not None})

    def weight(self, codes: Tensor, scales: Tensor, zeros: Tensor | None, scheme: Scheme) -> QuantizedWeight:
        """From codes [N, K] in the inputs' order, and scales and zeros [N, G] in theirs."""
        codes = codes if self.order is None else codes[:, self.order]
        zeros = None if scheme.symmetric or zeros is None else zeros[:, self.sources].contiguous()
        return QuantizedWeight(
            codes.contiguous(), scales[:, self.sources].contiguous(), zeros, scheme, None, self.order
        )


def plain_g_idx(width: int, size: int) -> Tensor:
    return torch.arange(width, dtype=torch.int32) // size


def full_zeros(weight: QuantizedWeight) -> Tensor:
    """Also where the scheme implies them."""
    implied = torch.full(weight.scales.shape, symmetric_zero(weight.scheme.bits), dtype=torch.uint8)
    return implied if weight.zeros is None else weight.zeros


def is_scattered(weight: QuantizedWeight) -> bool:
    """Whether its groups were so uneven that only tiny ones divide them."""
    return weight.scheme.ordered and weight.scheme.group(weight.shape[1]) < SMALLEST_GROUP


def runs(weight: QuantizedWeight) -> tuple[Tensor, Tensor]:
    """The uneven groups again: the first of ours in each, and how many columns each has."""
    zeros, count = full_zeros(weight), weight.scales.shape[1]
    changes = (weight.scales[:, 1:] != weight.scales[:, :-1]).any(0) | (zeros[:, 1:] != zeros[:, :-1]).any(0)
    edges = torch.tensor([0, *(changes.nonzero().flatten() + 1).tolist(), count])
    return edges[:-1], edges.diff() * (weight.shape[1] // count)


def padded(weight: QuantizedWeight, size: int = 32) -> QuantizedWeight:
    """A scattered weight in groups that the fast kernels take, filled up with columns whose weights are 0.

    It is wider than its input, so only a product can use it, by reading the inputs that `order` names.
    """
    assert weight.order is not None
    firsts, counts = runs(weight)
    pieces = -(-counts // size)
    shifts = size * (pieces.cumsum(0) - pieces) - (counts.cumsum(0) - counts)
    places, sources = (
        torch.arange(weight.shape[1]) + shifts.repeat_interleave(counts),
        firsts.repeat_interleave(pieces),
    )
    zeros = full_zeros(weight)[:, sources]
    codes, order = zeros.repeat_interleave(size, 1), weight.order.new_zeros(size * len(sources))
    codes[:, places], order[places] = weight.codes, weight.order
    scheme = weight.scheme.model_copy(update={"groupsize": size})
    grid = weight.scales[:, sources], None if weight.zeros is None else zeros
    return QuantizedWeight(codes, *grid, scheme, weight.input_scale, order)
