"""The tensors of a weight that a kernel has packed, alone or stacked with those of other experts."""

import copy
from collections.abc import Iterable

from torch import Tensor, nn

from qtool.numerics.weight import QuantizedWeight, Weight, scheme_of


class Packed(nn.Module):
    """A weight in the layout of the kernel that packed it. It lives only in memory and in artifacts.

    A float weight has no scheme, and its `bits` are 0. A kernel uses those of the tensors that it needs.
    """

    data: Tensor
    scales: Tensor | None
    zeros: Tensor | None
    offsets: Tensor | None
    super_scales: Tensor | None
    super_offsets: Tensor | None
    input_scale: Tensor | None
    arrivals: Tensor | None = None
    """The counters of a GPU's product that merges its own splits."""

    def __init__(
        self,
        weight: Weight,
        data: Tensor,
        scales: Tensor | None = None,
        zeros: Tensor | None = None,
        *,
        offsets: Tensor | None = None,
        super_scales: Tensor | None = None,
        super_offsets: Tensor | None = None,
    ) -> None:
        super().__init__()
        self.rows, self.columns = weight.shape
        self.scheme = scheme_of(weight)
        self.bits = self.scheme.bits if self.scheme else 0
        self.input_scale = weight.input_scale if isinstance(weight, QuantizedWeight) else None
        self.data = data
        self.scales = scales
        self.zeros = zeros
        self.offsets = offsets
        self.super_scales = super_scales
        self.super_offsets = super_offsets


class PackedExperts(nn.Module):
    """One matrix of each expert, all of one shape and scheme.

    Each is packed by `Kernel.pack`, and its tensors are stacked on a new first dimension, which counts the
    experts. `rows` and `columns` are one expert's.
    """

    data: Tensor
    scales: Tensor | None
    zeros: Tensor | None
    offsets: Tensor | None
    super_scales: Tensor | None
    super_offsets: Tensor | None
    input_scale: Tensor | None

    _STACKED = ("data", "scales", "zeros", "offsets", "super_scales", "super_offsets", "input_scale")

    def __init__(self, experts: Iterable[Packed], count: int) -> None:
        """Each expert is copied as it comes, so `experts` need not hold more than one at a time."""
        super().__init__()
        self.count = count
        for index, expert in zip(range(count), experts, strict=True):
            if index == 0:
                self._allocate(expert)
            for name in self._STACKED:
                if (stacked := getattr(self, name)) is not None:
                    stacked[index] = getattr(expert, name)

    def _allocate(self, first: Packed) -> None:
        self.rows = first.rows
        self.columns = first.columns
        self.scheme = first.scheme
        self.bits = first.bits
        for name in self._STACKED:
            tensor = getattr(first, name)
            setattr(self, name, None if tensor is None else tensor.new_empty(self.count, *tensor.shape))
        self._pattern = first
        self._pattern = self.expert(0)  # This frees the first expert's own tensors.

    def expert(self, index: int) -> Packed:
        """Return a view of one expert, as `Kernel.pack` made it."""
        view = copy.copy(self._pattern)
        for name in self._STACKED:
            stacked = getattr(self, name)
            setattr(view, name, None if stacked is None else stacked[index])
        return view
