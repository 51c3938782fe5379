"""Packs a matrix that has a row for each token of the vocabulary.

Such a matrix may be half of a model, so holding it both as it is stored and packed would set the peak memory.
"""

from collections.abc import Iterable, Iterator
from itertools import chain

from qtool.checkpoint.reader import Checkpoint
from qtool.kernels import Backend, Packed
from qtool.kernels.cpu import arena, cpu_kernel
from qtool.kernels.sizes import ceil_div
from qtool.models.packed_linear import PackedLinear
from qtool.numerics.weight import Weight, stack

_PANEL_TENSORS = ("data", "scales", "zeros")


def pack_table(
    checkpoint: Checkpoint, name: str, backend: Backend, *, after_norm: bool = False
) -> PackedLinear:
    """Pack the tensor `name`. The CPU kernels' layout allows that to be done some rows at a time."""
    if not backend.on_cpu_kernels:
        return PackedLinear(checkpoint[name], None, backend, after_norm=after_norm)
    chunks = _in_whole_panels(checkpoint.chunks(name))
    linear = PackedLinear(next(chunks), None, backend)
    if linear.kernel is cpu_kernel:
        _append(linear.packed, map(cpu_kernel.pack, chunks), rows=checkpoint.shapes[name][0])
    else:
        del chunks
        linear.packed = linear.kernel.pack(checkpoint[name])
    return linear


def _in_whole_panels(chunks: Iterable[Weight]) -> Iterator[Weight]:
    """Cut rows anew, so that only the last chunk ends within a panel."""
    left_over: list[Weight] = []
    for chunk in chunks:
        rows = stack([*left_over, chunk])
        count = rows.shape[0]
        whole = count - count % cpu_kernel.PANEL
        left_over = [rows[whole:]] if whole < count else []
        if whole:
            yield rows[:whole]
    yield from left_over


def _append(first: Packed, others: Iterable[Packed], rows: int) -> None:
    """Make `first` hold the panels of all the parts, which have `rows` rows together."""
    panels = ceil_div(rows, cpu_kernel.PANEL)
    joined = {
        name: arena.contiguous(tensor[:1].expand(panels, *tensor.shape[1:]))
        for name in _PANEL_TENSORS
        if (tensor := getattr(first, name)) is not None
    }
    start = 0
    for part in chain([first], others):
        stop = start + len(part.data)
        for name, tensor in joined.items():
            tensor[start:stop] = getattr(part, name)
        start = stop
    first.rows = rows
    for name, tensor in joined.items():
        setattr(first, name, tensor)
