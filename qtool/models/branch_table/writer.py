"""Writes the parts of which the table of branches is made. csrc/table_reader.h reads them."""

import struct

from torch import Tensor, nn

from qtool.kernels.cpu import arena, cpu_kernel, packing
from qtool.models.cache import StateBytes
from qtool.models.layers import LoadedNorm
from qtool.models.packed_experts import StackedExperts
from qtool.models.packed_linear import PackedLinear
from qtool.models.rope import RopeTables

_ABSENT = -1  # The table has this in the place of an array that is not there.
_NOT_FLOAT = -1  # The table has this as the type of an array of integers, or of an FP8 cache.


class OtherKernelError(Exception):
    """A weight is packed for another kernel than the C++ one."""


def type_of(tensor: Tensor) -> int:
    return cpu_kernel.FLOAT_TYPES.get(tensor.dtype, _NOT_FLOAT)


class TableWriter:
    """Each `add_` method appends one rule of the table's grammar to `numbers`."""

    def __init__(self, ropes: RopeTables) -> None:
        self.capacity = ropes.capacity
        self.numbers: list[int] = []
        self.weights = arena.Arena()
        self.cache_bytes = 0
        self.overwritten: list[StateBytes] = []
        # A branch leaves here where its state lies, if a later branch reads that state too.
        self.shared_states: dict[object, tuple[int, ...]] = {}
        self._rope_widths = [table.shape[1] for table in ropes.short]

    def rope_column(self, index: int) -> int:
        """Return the column at which a rotary table starts, among all the tables side by side."""
        return sum(self._rope_widths[:index])

    def reserve_state(self, size: int) -> int:
        """Set aside some bytes of each sequence's cache, and return their offset."""
        offset = self.cache_bytes
        self.cache_bytes += arena.aligned(size)
        return offset

    def reserve_recurrent(self, size: int) -> int:
        """Reserve a state that sums up the past."""
        offset = self.reserve_state(size)
        self.overwritten.append(StateBytes(offset, size))
        return offset

    def reserve_ring(self, size: int, *, window: int, positions: int) -> int:
        """Reserve a KV cache that has fewer positions than a sequence may have."""
        offset = self.reserve_state(size)
        self.overwritten.append(StateBytes(offset, size, window=window, positions=positions))
        return offset

    def add_numbers(self, *numbers: int) -> None:
        self.numbers += numbers

    def add_float(self, value: float) -> None:
        self.numbers += struct.unpack("<I", struct.pack("<f", value))

    def add_array(self, tensor: Tensor | None) -> None:
        if tensor is None:
            self.add_numbers(_ABSENT)
        else:
            self.add_numbers(self.weights.add(tensor), tensor.nbytes, type_of(tensor))

    def add_norm(self, norm: LoadedNorm | None) -> None:
        self.add_array(norm.weight if norm else None)
        self.add_float(norm.eps if norm else 0)

    def add_projection(self, linear: nn.Module) -> None:
        """Append the product of an input group that has one linear."""
        assert isinstance(linear, PackedLinear)
        self._add_linear(linear, order=linear.order)

    def add_stacked_linear(self, experts: StackedExperts) -> None:
        self._add_linear(experts, order=None)

    def add_group(self, product: nn.Module) -> None:
        """Append the product of an input group, which has a part for each run of linears of one scheme."""
        parts = [module for module in product.modules() if isinstance(module, PackedLinear)]
        self.add_numbers(len(parts))
        for part in parts:
            self.add_projection(part)

    def _add_linear(self, linear: PackedLinear | StackedExperts, order: Tensor | None) -> None:
        if linear.kernel is not cpu_kernel:
            raise OtherKernelError
        packed = linear.packed
        for array in (packed.data, packed.scales, packed.zeros, linear.bias, packed.input_scale, order):
            self.add_array(array)
        self.add_numbers(*packing.format_of(packed))
