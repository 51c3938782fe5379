"""Reading the header of a safetensors file on the Hub, and no byte of its weights.

The file starts with the header's length, in 8 bytes. The header is JSON, and the tensors' data follows it.
huggingface_hub's `get_safetensors_metadata` does not say where that data starts, which is needed to read one
tensor and to see that a file is cut short. It also reads all of a file if a mirror ignores ranges.
"""

import math

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, TypeAdapter, ValidationError

from qtool.errors import InputError, option
from qtool.hub.preview import RangeReader, RemoteTensor
from qtool.system import input_limits
from qtool.system.text import decode_json

LENGTH_BYTES = 8
_BITS_PER_BYTE = 8


class _Entry(BaseModel):
    model_config = ConfigDict(strict=True)

    dtype: str
    shape: list[NonNegativeInt]
    data_offsets: list[NonNegativeInt] = Field(min_length=2, max_length=2)


_HEADER = TypeAdapter(dict[str, _Entry])


def read_header(read: RangeReader, size: int, name: str) -> dict[str, RemoteTensor]:
    """Return the tensors of a safetensors file of `size` bytes. `name` names it in errors."""
    damaged = InputError(
        f"{name} is cut short or is not a safetensors file. Try another {option('revision')}."
    )
    if size <= LENGTH_BYTES:
        raise damaged
    data_start = LENGTH_BYTES + int.from_bytes(read(0, LENGTH_BYTES), "little")
    if not LENGTH_BYTES < data_start <= min(size, input_limits.JSON_BYTES):
        raise damaged
    header = decode_json(read(LENGTH_BYTES, data_start), f"The header of {name}")
    header.pop("__metadata__", None)
    try:
        entries = _HEADER.validate_python(header)
    except ValidationError:
        raise damaged from None

    tensors = {}
    for tensor_name, entry in entries.items():
        start, end = (data_start + offset for offset in entry.data_offsets)
        # Whatever its dtype, an element takes at least one bit.
        if not start <= end <= size or math.prod(entry.shape) > _BITS_PER_BYTE * (end - start):
            raise damaged
        tensors[tensor_name] = RemoteTensor(dtype=entry.dtype, shape=tuple(entry.shape), start=start, end=end)
    return tensors
