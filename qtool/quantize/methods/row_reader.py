"""A group's float linears, taken a few rows at a time, so that no float32 copy of all of them is made."""

from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate, pairwise

import torch
from torch import Tensor

from qtool.models.layout import InputGroup
from qtool.numerics.weight import Weight

Chunk = dict[str, slice]  # rows of one module, or of several that follow each other
Reader = Callable[[str, slice], Tensor]


class RowReader:
    def __init__(self, group: InputGroup, weights: Mapping[str, Weight], read: Reader) -> None:
        """`read` gives the rows of a tensor that `weights` lacks: the embedding's, or the head's."""
        self.group, self._read = group, read
        self._held = {m: w for m in group.rows if isinstance(w := weights.get(f"{m}.weight"), Tensor)}
        self.scales: Tensor | None = None  # by which the columns are multiplied

    def chunks(self, modules: Sequence[str], elements: int, multiple: int = 1) -> list[Chunk]:
        """Of equal size, and where there are rows enough, a multiple of so many."""
        starts = [0, *accumulate(self.group.rows[module] for module in modules)]
        count = min(starts[-1], multiple * -(-starts[-1] * self.group.width // (elements * multiple)))
        return [
            {
                module: slice(max(first, start) - start, min(last, end) - start)
                for module, (start, end) in zip(modules, pairwise(starts), strict=True)
                if start < last and first < end
            }
            for first, last in pairwise(starts[-1] * index // count for index in range(count + 1))
        ]

    def span(self, chunk: Chunk) -> slice:
        """Where it lies among all the group's rows."""
        starts = dict(zip(self.group.rows, accumulate(self.group.rows.values(), initial=0), strict=False))
        (first, head), (last, tail) = next(iter(chunk.items())), next(reversed(chunk.items()))
        return slice(starts[first] + head.start, starts[last] + tail.stop)

    def _rows(self, module: str, rows: slice) -> Tensor:
        if module in self._held:
            return self._held[module][rows]
        return self._read(f"{module}.weight", rows)

    def read(self, chunk: Chunk) -> Tensor:
        parts = [self._rows(module, rows) for module, rows in chunk.items()]
        W = parts[0] if len(parts) == 1 else torch.cat(parts)
        return W if self.scales is None else W * self.scales

    def sample(self, modules: Sequence[str], elements: int) -> Tensor:
        """In float32: all the rows, or if they are too many, evenly spaced ones."""
        chunks = self.chunks(modules, elements)
        return torch.cat([self.read(chunk)[:: len(chunks)].clone() for chunk in chunks]).float()

    def whole(self, module: str, dtype: torch.dtype) -> Tensor:
        """A table comes to the host, since it is only written."""
        if module in self._held:
            return self.read({module: slice(None)}).to(dtype)
        table = torch.empty(self.group.rows[module], self.group.width, dtype=dtype)
        for chunk in self.chunks([module], 1 << 24):
            table[chunk[module]] = self.read(chunk)
        return table


def places(chunk: Chunk) -> dict[str, slice]:
    """Where each module's rows lie in what `read` gives."""
    starts = [0, *accumulate(rows.stop - rows.start for rows in chunk.values())]
    return {module: slice(*span) for module, span in zip(chunk, pairwise(starts), strict=True)}
