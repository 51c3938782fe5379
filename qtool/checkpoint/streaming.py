"""Writing a safetensors file some rows at a time. The safetensors library wants all tensors in memory."""

import json
import math
import re
from collections.abc import Iterator, Mapping
from pathlib import Path

import torch
from torch import Tensor

from qtool.formats.stored import ALL, Stored
from qtool.numerics.weight import row_chunks

_ELEMENTS_AT_ONCE = 1 << 22
_ALIGNMENT = 8  # The header is padded, so that the data starts at a multiple of this.


def stored_bytes(stored: Stored) -> int:
    return math.prod(stored.shape) * _element_bits(stored) // 8


def _element_bits(stored: Stored) -> int:
    # The name of each dtype has its number of bits, as in BF16 and F8_E4M3, except for BOOL.
    bits = re.search(r"\d+", stored.dtype)
    return int(bits[0]) if bits else 8


def first_axis_chunks(shape: tuple[int, ...]) -> Iterator[slice]:
    """Cover a tensor of any number of dimensions with slices that are small enough to hold."""
    if math.prod(shape) <= _ELEMENTS_AT_ONCE:
        return iter([ALL])
    return row_chunks((shape[0], math.prod(shape[1:])), _ELEMENTS_AT_ONCE)


def as_bytes(tensor: Tensor) -> Tensor:
    return tensor.flatten().view(torch.uint8)


def write_in_chunks(file: Path, tensors: Mapping[str, Stored]) -> int:
    """Write a safetensors file, and return the number of its tensors' bytes.

    Such a file is the length of a JSON header, the header, and then the tensors' bytes without gaps.
    """
    # With the widest elements first, each tensor starts at a multiple of its element's size.
    names = sorted(tensors, key=lambda name: -_element_bits(tensors[name]))
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    size = 0
    for name in names:
        stored = tensors[name]
        end = size + stored_bytes(stored)
        header[name] = {"dtype": stored.dtype, "shape": stored.shape, "data_offsets": (size, end)}
        size = end
    encoded = json.dumps(header).encode()
    encoded += b" " * (-len(encoded) % _ALIGNMENT)

    with file.open("wb") as stream:
        stream.write(len(encoded).to_bytes(8, "little"))
        stream.write(encoded)
        for name in names:
            for rows in first_axis_chunks(tensors[name].shape):
                stream.write(as_bytes(tensors[name].read(rows=rows)).numpy().data)
    return size
