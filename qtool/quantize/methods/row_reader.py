"""Reads a group's float linears a few rows at a time, so that no float32 copy of all of them is made."""

import math
from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from qtool.models.linears import InputGroup
from qtool.numerics.weight import Weight, row_chunks

Chunk = dict[str, slice]
"""Some rows of one module, or of several modules that follow each other, by the module's name."""

Reader = Callable[[str, slice], Tensor]
"""Reads some rows of a tensor, by its name, from the checkpoint."""

_COPIED_AT_ONCE = 1 << 24


class RowReader:
    def __init__(self, group: InputGroup, weights: Mapping[str, Weight], read: Reader) -> None:
        """The embedding and the head are too large to be in `weights`, so their rows come from `read`."""
        self.group = group
        self.channel_scales: Tensor | None = None
        """Once these are set, they multiply the columns of whatever is read."""
        self._read = read
        self._in_memory: dict[str, Tensor] = {}
        for module in group.rows_by_module:
            weight = weights.get(f"{module}.weight")
            if isinstance(weight, Tensor):
                self._in_memory[module] = weight

    def chunks(
        self, modules: Sequence[str], elements: int, multiple: int = 1, *, row_multiple: int = 1
    ) -> list[Chunk]:
        """Divide these modules' rows into equal chunks of at most about `elements` weights.

        Where there are enough rows, the number of chunks is a multiple of `multiple`. Each starts at a
        multiple of `row_multiple` among these rows.
        """
        spans = end_to_end({module: self.group.rows_by_module[module] for module in modules})
        total = spans[modules[-1]].stop
        runs = math.ceil(total / row_multiple)
        count = min(runs, multiple * math.ceil(total * self.group.width / (elements * multiple)))
        chunks = []
        for index in range(count):
            start = runs * index // count * row_multiple
            stop = runs * (index + 1) // count * row_multiple
            chunk = {
                module: slice(max(start, span.start) - span.start, min(stop, span.stop) - span.start)
                for module, span in spans.items()
                if span.start < stop and start < span.stop
            }
            chunks.append(chunk)
        return chunks

    def span(self, chunk: Chunk) -> slice:
        """Return where a chunk lies among all the group's rows."""
        spans = end_to_end(self.group.rows_by_module)
        modules = list(chunk)
        first = modules[0]
        last = modules[-1]
        return slice(spans[first].start + chunk[first].start, spans[last].start + chunk[last].stop)

    def read(self, chunk: Chunk) -> Tensor:
        parts = [self._rows(module, rows) for module, rows in chunk.items()]
        weight = parts[0] if len(parts) == 1 else torch.cat(parts)
        return weight if self.channel_scales is None else weight * self.channel_scales

    def sample(self, modules: Sequence[str], elements: int) -> Tensor:
        """Return these modules' rows in float32, or evenly spaced ones if they exceed `elements` weights."""
        chunks = self.chunks(modules, elements)
        return torch.cat([self.read(chunk)[:: len(chunks)].clone() for chunk in chunks]).float()

    def value_range(self, modules: Sequence[str], elements: int) -> Tensor:
        """Return the least and the greatest weight of these modules, reading about `elements` at a time."""
        chunks = [chunk for module in modules for chunk in self.chunks([module], elements)]
        extremes = [extreme.float() for chunk in chunks for extreme in self.read(chunk).aminmax()]
        return torch.stack(torch.stack(extremes).aminmax())

    def whole(self, module: str, dtype: torch.dtype) -> Tensor:
        """Return all of a module. The embedding or the head comes to the CPU, since it is only written."""
        if module in self._in_memory:
            return self.read({module: slice(None)}).to(dtype)
        table = torch.empty(self.group.rows_by_module[module], self.group.width, dtype=dtype)
        for chunk in self.chunks([module], _COPIED_AT_ONCE):
            table[chunk[module]] = self.read(chunk)
        return table

    def _rows(self, module: str, rows: slice) -> Tensor:
        if module in self._in_memory:
            return self._in_memory[module][rows]
        return self._read(f"{module}.weight", rows)


def read_rows(read: Reader, name: str, shape: Sequence[int], ids: Tensor) -> Tensor:
    """Return the rows `ids` of a large table, which is never held whole. The ids must be in rising order."""
    parts = []
    for chunk in row_chunks(shape, _COPIED_AT_ONCE):
        ids_in_chunk = ids[(ids >= chunk.start) & (ids < chunk.stop)]
        parts.append(read(name, chunk)[ids_in_chunk - chunk.start])
    return torch.cat(parts)


def end_to_end(row_counts: Mapping[str, int]) -> dict[str, slice]:
    """Return where each module lies when so many rows of each are stacked."""
    spans = {}
    start = 0
    for module, count in row_counts.items():
        spans[module] = slice(start, start + count)
        start += count
    return spans


def places(chunk: Chunk) -> dict[str, slice]:
    """Return where each module's rows lie in what `RowReader.read` gives for this chunk."""
    return end_to_end({module: rows.stop - rows.start for module, rows in chunk.items()})
