"""Reading the tensor that a `Place` describes, only when it is asked for."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from qtool.errors import InputError
from qtool.formats.artifact import damaged
from qtool.formats.file_version import FileVersion
from qtool.formats.gguf.blocks import decode
from qtool.formats.gguf.header import Header
from qtool.formats.gguf.library import dequantized_rows, library
from qtool.formats.gguf.place import Place
from qtool.formats.gguf.types import FLOAT_KINDS
from qtool.formats.stored import ALL, Quantized, Stored
from qtool.numerics.weight import QuantizedWeight

_DTYPES = {kind: dtype for dtype, kind in FLOAT_KINDS.items()}


@dataclass(frozen=True)
class OffGrid:
    """A matrix of a type that is none of qtool's grids, such as IQ2_XS. The gguf package decodes it."""

    kind: str
    shape: tuple[int, ...]
    data: Stored
    read_rows: Callable[[slice], Tensor]


class TensorReader:
    def __init__(self, header: Header) -> None:
        self._header = header
        self._versions = {file: FileVersion(file) for file in {each.file for each in header.entries.values()}}

    def _bytes(self, place: Place) -> Stored:
        """Return the bytes of each row, with the rows in Hugging Face's order."""
        entry = self._header.entries[place.name]
        start = entry.start + place.expert * (entry.stride or place.nbytes)
        if not place.has_whole_heads:
            raise damaged(entry.file)

        def fetch(rows: slice) -> Tensor:
            first, last, _ = rows.indices(place.shape[0])
            data = torch.empty((last - first, place.row_bytes), dtype=torch.uint8)
            with entry.file.open("rb") as stream:
                stream.seek(start + first * place.row_bytes)
                stream.readinto(data.numpy().data)
            return data

        shape = (place.shape[0], place.row_bytes)
        stored = Stored(entry.file, place.name, shape, "U8", fetch, version=self._versions[entry.file])
        rows_in_file = place.rows_in_file()
        return stored if rows_in_file is None else stored.picked(rows_in_file)

    def floats(self, place: Place) -> Stored:
        data = self._bytes(place)

        def fetch(rows: slice) -> Tensor:
            values = place.columns_from_file(data.fetch(rows)).view(_DTYPES[place.kind])
            return place.values_from_file(values.view(-1, *place.shape[1:]))

        return replace(data, shape=place.shape, dtype=place.kind, fetch=fetch)

    def quantized(self, place: Place) -> Quantized:
        scheme = place.scheme
        assert scheme is not None
        data = self._bytes(place)
        global_scales = self._global_scales(place)

        def read_rows(rows: slice) -> QuantizedWeight:
            global_scale = float(global_scales.read()[place.expert]) if global_scales else 1.0
            if scheme.ordered:
                return replace(decode(data.read(rows=rows), scheme, global_scale), order=place.column_order())
            return decode(place.columns_from_file(data.read(rows=rows)), scheme, global_scale)

        rows, width = place.shape
        return Quantized((rows, width), scheme, (data,), read=lambda: read_rows(ALL), read_rows=read_rows)

    def _global_scales(self, place: Place) -> Stored | None:
        scales = place.global_scale
        entry = self._header.entries.get(scales.name) if scales else None
        if scales is None or entry is None:
            return None
        if (entry.kind, entry.shape) != (scales.kind, scales.shape):
            raise damaged(entry.file)
        return self.floats(scales)

    def off_grid(self, place: Place) -> OffGrid:
        """The gguf package is tried on one block of zeros, to refuse a type that it cannot decode."""
        data = self._bytes(place)
        gguf = library()
        _, block_bytes = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[place.kind]]
        try:
            dequantized_rows(torch.zeros(1, block_bytes, dtype=torch.uint8).numpy(), place.kind)
        except NotImplementedError:
            raise InputError(
                f"{place.name} in {data.file} has the type {place.kind}, which qtool cannot read. "
                "Name a file of another type, or the model that it was converted from."
            ) from None

        def read_rows(rows: slice) -> Tensor:
            return place.columns_from_file(dequantized_rows(data.read(rows=rows).numpy(), place.kind))

        return OffGrid(place.kind, place.shape, data, read_rows)
