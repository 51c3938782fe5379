"""The tensors of a safetensors file, each of which is mapped into memory alone.

The library would parse the whole header for each read, which takes a tenth of a second where a file has
thousands of experts. For torch it would also map the whole file as writable, which Linux refuses if the file
is larger than the machine's memory.
"""

import math
from functools import partial
from pathlib import Path

import numpy as np
import torch
from safetensors import safe_open
from torch import Tensor

from qtool.errors import InputError
from qtool.formats.stored import Stored, bits_of

_DTYPES = {
    "BOOL": torch.bool,
    "U8": torch.uint8,
    "U16": torch.uint16,
    "U32": torch.uint32,
    "U64": torch.uint64,
    "I8": torch.int8,
    "I16": torch.int16,
    "I32": torch.int32,
    "I64": torch.int64,
    "F4": torch.float4_e2m1fn_x2,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E4M3FNUZ": torch.float8_e4m3fnuz,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E5M2FNUZ": torch.float8_e5m2fnuz,
    "F8_E8M0": torch.float8_e8m0fnu,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F32": torch.float32,
    "F64": torch.float64,
    "C64": torch.complex64,
}


def header(file: Path) -> dict[str, Stored]:
    """Return the file's tensors, in the order of their names."""
    tensors = {}
    # The library has checked that the tensors lie end to end, up to the end of the file.
    start = file.stat().st_size
    with safe_open(file, "numpy") as shard:
        for name in reversed(shard.offset_keys()):
            entry = shard.get_slice(name)
            shape = tuple(entry.get_shape())
            dtype = entry.get_dtype()
            start -= math.prod(shape) * bits_of(dtype) // 8
            fetch = partial(_map_rows, file=file, start=start, shape=shape, dtype=dtype)
            tensors[name] = Stored(file=file, name=name, shape=shape, dtype=dtype, fetch=fetch)
    return dict(sorted(tensors.items()))


def _map_rows(rows: slice, *, file: Path, start: int, shape: tuple[int, ...], dtype: str) -> Tensor:
    """Return rows of the tensor that begins at the byte `start`. Their pages are freed with them."""
    if dtype not in _DTYPES:
        raise InputError(f"{file} has a tensor of the type {dtype}, which torch lacks. Use the float model.")
    if dtype == "F4":  # torch counts two of these as one.
        shape = (*shape[:-1], shape[-1] // 2)
    itemsize = _DTYPES[dtype].itemsize
    step = 1
    if shape:
        first, stop, step = rows.indices(shape[0])
        start += first * math.prod(shape[1:]) * itemsize
        shape = (max(stop - first, 0), *shape[1:])
    size = math.prod(shape) * itemsize
    if size == 0:
        return torch.empty(shape, dtype=_DTYPES[dtype])
    mapped = np.memmap(file, dtype=np.uint8, mode="c", offset=start, shape=size)
    tensor = torch.from_numpy(mapped).view(_DTYPES[dtype]).view(shape)
    return tensor[::step] if shape else tensor
