"""GGUF's blocks of 32, to and from QuantizedWeight; and reading back a file that qtool wrote.

Such a file has a zip under the key `qtool.files`: the manifest, config.json, the tokenizer, and a `Place`
for each tensor. The zip is in base64, cut into an array of short strings. Early files have one string.
"""

import base64
import io
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from qtool.errors import InputError, missing_extra
from qtool.formats.artifact import bundle, damaged, unzip
from qtool.formats.group_index import full_zeros
from qtool.formats.stored import Quantized, Stored, rope_rows
from qtool.numerics.grids.integer import symmetric_zero
from qtool.numerics.weight import QuantizedWeight, Weight
from qtool.spec import Scheme
from qtool.spec.constraints import FormatConstraints, Shape, in_order, weights_only
from qtool.system.text import decode_json

KEY, PLACES = "qtool.files", "tensors.json"
# Hugging Face's parser fails on a string much over 500 kB, and Ollama on one over 16 MiB.
_STRING_LENGTH = 1 << 15
BLOCK = 32
BLOCK_BYTES = {"Q4_0": 18, "Q4_1": 20, "Q8_0": 34, "F32": 128, "F16": 64, "BF16": 64}
FLOAT_KINDS = {torch.float32: "F32", torch.float16: "F16", torch.bfloat16: "BF16"}


def _obstacle(module: str, scheme: Scheme, shape: Shape) -> str | None:
    if scheme.group(shape[1]) % BLOCK:
        return "groups that are not a multiple of 32"
    if scheme.bits == 8 and not scheme.symmetric:
        return "int8 with zero points"
    return weights_only(scheme) or in_order(scheme)


CONSTRAINTS = FormatConstraints("GGUF", _obstacle, scales="float16", kv_cache=False, least_bits=4)


@dataclass(frozen=True)
class Place:
    """How one of Hugging Face's tensors lies in the file."""

    name: str
    kind: str
    shape: tuple[int, ...]
    scheme: Scheme | None = None
    head_dim: int = 0  # if its rows are in Meta's order
    offset: float = 0.0  # which was added to it

    @property
    def row_bytes(self) -> int:
        return self.shape[-1] * BLOCK_BYTES[self.kind] // BLOCK


def library() -> Any:
    try:
        import gguf
    except ImportError:
        raise missing_extra("GGUF", "gguf", "gguf") from None
    return gguf


def kind_of(scheme: Scheme) -> str:
    return "Q8_0" if scheme.bits == 8 else "Q4_0" if scheme.symmetric else "Q4_1"


def _bytes(values: Tensor) -> Tensor:
    return values.contiguous().view(torch.uint8)


def encode(weight: Weight) -> Tensor:
    """Each row's bytes. A larger group repeats its scale, and fewer bits sit in the middle of int4."""
    if isinstance(weight, Tensor):
        return _bytes(weight)
    scheme, codes = weight.scheme, weight.codes.unflatten(1, (-1, BLOCK))
    scales, zeros = (
        t.repeat_interleave(codes.shape[1] // t.shape[1], 1)[..., None]
        for t in (weight.scales.half(), full_zeros(weight))
    )
    if scheme.bits == 8:
        return torch.cat([_bytes(scales), codes ^ 128], 2).flatten(1)
    codes = codes + (8 - symmetric_zero(scheme.bits)) * scheme.symmetric
    floors = [] if scheme.symmetric else [_bytes((-scales.float() * zeros).half())]
    return torch.cat([_bytes(scales), *floors, codes[..., :16] | codes[..., 16:] << 4], 2).flatten(1)


def decode(data: Tensor, scheme: Scheme) -> QuantizedWeight:
    blocks = data.unflatten(1, (-1, BLOCK_BYTES[kind_of(scheme)]))
    if scheme.bits == 8:
        codes = blocks[..., 2:] ^ 128
    else:
        codes = (
            torch.cat([blocks[..., -16:] & 15, blocks[..., -16:] >> 4], 2)
            - (8 - symmetric_zero(scheme.bits)) * scheme.symmetric
        )
    firsts = blocks[:, :: scheme.group(BLOCK * blocks.shape[1]) // BLOCK, :4].clone(
        memory_format=torch.contiguous_format
    )
    scales, floors = firsts.view(torch.float16).unbind(2)
    zeros = None if scheme.symmetric else (-floors.float() / scales).nan_to_num().round().to(torch.uint8)
    return QuantizedWeight(codes.flatten(1), scales.contiguous(), zeros, scheme)


def is_gguf(path: Path) -> bool:
    try:
        with path.open("rb") as stream:
            return stream.read(4) == b"GGUF"
    except OSError:
        return False


def as_strings(files: Mapping[str, bytes]) -> list[str]:
    """Return the value of `KEY` that carries these files."""
    text = base64.b64encode(bundle(files)).decode()
    return [text[start : start + _STRING_LENGTH] for start in range(0, len(text), _STRING_LENGTH)]


def _start_of(place: Place, tensors: Mapping[str, Any], path: Path) -> int:
    """Return a tensor's offset. llama.cpp's tools keep our key while they change the tensors under it."""
    remedy = "qtool reads only its own GGUFs as it wrote them. Name that file, or the original model."
    tensor = tensors.get(place.name)
    if tensor is None:
        raise InputError(
            f"{path} lacks the tensor {place.name}, so another program, such as llama-gguf-split, has "
            f"rewritten it. {remedy}"
        )
    if tensor.tensor_type.name != place.kind:
        raise InputError(
            f"{path} was quantized again by another program, such as llama-quantize: {place.name} is "
            f"{tensor.tensor_type.name}, and qtool wrote {place.kind}. {remedy}"
        )
    if tensor.shape.tolist()[::-1] != list(place.shape):
        raise damaged(path)
    return int(tensor.data_offset)


def read(path: Path) -> tuple[dict[str, Any], dict[str, bytes], dict[str, Stored], dict[str, Quantized]]:
    """Its config, its small files, and its float and quantized tensors."""
    try:
        reader = library().GGUFReader(path)
        if (field := reader.get_field(KEY)) is None:
            raise InputError(f"{path} was not written by qtool. Name the model that it was converted from.")
        files = unzip(io.BytesIO(base64.b64decode("".join(field.contents()))), path)
        tensors = {tensor.name: tensor for tensor in reader.tensors}
        floats = {}
        quantized = {}
        for name, fields in decode_json(files.pop(PLACES), path).items():
            place = Place(
                **fields
                | {"shape": tuple(fields["shape"]), "scheme": fields["scheme"] and Scheme(**fields["scheme"])}
            )
            stored = _stored(path, place, _start_of(place, tensors, path))
            if place.scheme:
                quantized[name] = _quantized(stored, place.scheme)
            else:
                floats[name] = stored
        return decode_json(files["config.json"], path), files, floats, quantized
    except (ValueError, LookupError, TypeError, OverflowError) as error:
        if "GGMLQuantizationType" in str(error):
            raise InputError(
                f"{path} has a tensor type that qtool does not write, so another program, such as "
                "llama-quantize, made it. Name the model that it was made from."
            ) from None
        raise damaged(path) from None


def _stored(path: Path, place: Place, start: int) -> Stored:
    dtype = next((dtype for dtype, kind in FLOAT_KINDS.items() if kind == place.kind), torch.uint8)
    step = place.row_bytes if len(place.shape) == 2 else dtype.itemsize

    def fetch(rows: slice) -> Tensor:
        first, last, _ = rows.indices(place.shape[0])
        data = torch.empty((last - first) * step, dtype=torch.uint8)
        with path.open("rb") as stream:
            stream.seek(start + first * step)
            stream.readinto(data.numpy().data)
        values = data.view(dtype).view(last - first, *[-1] * (len(place.shape) - 1))
        return values - place.offset if place.offset else values

    stored = Stored(path, place.name, place.shape, place.kind, fetch)
    return stored.picked(rope_rows(place.shape[0], place.head_dim)) if place.head_dim else stored


def _quantized(stored: Stored, scheme: Scheme) -> Quantized:
    return Quantized(
        (stored.shape[0], stored.shape[1]), scheme, (stored,), lambda: decode(stored.read(), scheme)
    )
