"""A float tensor that is computed from codes and scales, only for the rows that are asked for."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from qtool.errors import InputError
from qtool.formats.stored import FLOATS, Stored, stored_bytes

DOWNLOAD_AGAIN = "Check that config.json belongs to these weights, or download the model again."

_ELEMENTS_AT_ONCE = 1 << 22  # This bounds the float32 copies that dequantizing makes.

Decode = Callable[[int, int], Tensor]
"""Returns a weight's float32 values, from a start up to a stop in the first dimension."""


@dataclass(frozen=True)
class Encoded:
    """One quantized weight."""

    shape: tuple[int, ...]
    parts: tuple[Stored, ...]
    """The tensors that store it."""
    decoder: Callable[[], Decode]
    """It is called once for each read, so the function that it returns may hold the codes."""


@dataclass(frozen=True)
class Found:
    """What one kind of quantization has found in a checkpoint. `Dequantization` describes the fields."""

    name: str
    method: str
    weights: Mapping[str, Encoded]
    dropped: tuple[Stored, ...] = ()
    may_be_rescaled: bool = False
    has_grid: bool = False
    """Whether a codec can also read all of these weights with their codes."""


@dataclass(frozen=True)
class Dequantized(Stored):
    """Its `dtype` is that of the floats. A view that `replace` makes of it is a `Dequantized` too."""

    bytes_per_element: float = 0.0
    """What an element takes in the files, with its share of the scales."""

    @classmethod
    def of(cls, name: str, weight: Encoded, dtype: torch.dtype) -> Self:
        height, *row_shape = weight.shape
        rows_at_once = max(1, _ELEMENTS_AT_ONCE // math.prod(row_shape))

        def fetch(rows: slice) -> Tensor:
            start, stop, step = rows.indices(height)
            decode = weight.decoder()
            values = torch.empty((max(stop - start, 0), *row_shape), dtype=dtype)
            for first in range(start, stop, rows_at_once):
                last = min(first + rows_at_once, stop)
                values[first - start : last - start] = decode(first, last)
            return values[::step]

        return cls(
            file=weight.parts[0].file,
            name=name,
            shape=weight.shape,
            dtype=next(label for label, each in FLOATS.items() if each == dtype),
            fetch=fetch,
            bytes_per_element=sum(map(stored_bytes, weight.parts)) / math.prod(weight.shape),
        )


def checked_scales(values: Tensor, stored: Stored) -> Tensor:
    """Return these scales, which were read from `stored`, unless one of them is not finite."""
    if not values.isfinite().all():
        raise InputError(
            f"{stored.name} in {stored.file} holds a scale that is NaN or infinite. "
            "The checkpoint is damaged: download it again."
        )
    return values


def lacking(codes: Stored, method: str, part: str) -> InputError:
    return InputError(
        f"{codes.name} in {codes.file} is quantized by {method}, but the checkpoint lacks {part}, "
        f"without which it cannot be read. {DOWNLOAD_AGAIN}"
    )


def misshapen(part: Stored, expected: str) -> InputError:
    """`expected` says what the tensor should have been."""
    return InputError(
        f"{part.name} in {part.file} is {part.dtype} {list(part.shape)}, not {expected}. {DOWNLOAD_AGAIN}"
    )
