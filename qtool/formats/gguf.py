"""GGUF's blocks of 32 weights, to and from QuantizedWeight; and reading back a file that qtool wrote.

    Q4_0   float16 d, 16 bytes of codes q               weight = d * (q - 8)
    Q4_1   float16 d, float16 m, 16 bytes of codes q    weight = d * q + m
    Q8_0   float16 d, 32 signed bytes q                 weight = d * q

Byte j of a 4-bit block holds weight j in its low nibble, and weight j + 16 in its high one.

A file that qtool wrote has a zip under the key `qtool.files`: the manifest, config.json, the tokenizer, and a
`Place` for each tensor. The zip is in base64, cut into an array of short strings. Early files have just one.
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
from qtool.formats.packed import flip_sign_bit
from qtool.formats.stored import Quantized, Stored, rope_rows
from qtool.numerics.grids.integer import symmetric_zero
from qtool.numerics.weight import QuantizedWeight, Weight
from qtool.spec import Scheme
from qtool.spec.constraints import FormatConstraints, Shape, in_order, weights_only
from qtool.spec.grids import INTEGER
from qtool.system.text import decode_json

KEY = "qtool.files"
PLACES = "tensors.json"
# Hugging Face's parser fails on a string much over 500 kB, and Ollama on one over 16 MiB.
_STRING_LENGTH = 1 << 15

BLOCK = 32
# The gguf package has this table too, but sizes are estimated without that package.
BLOCK_BYTES = {"Q4_0": 18, "Q4_1": 20, "Q8_0": 34, "F32": 128, "F16": 64, "BF16": 64}
FLOAT_KINDS = {torch.float32: "F32", torch.float16: "F16", torch.bfloat16: "BF16"}
_HALF_BLOCK = BLOCK // 2


def _lacks(module: str, scheme: Scheme, shape: Shape) -> str | None:
    if scheme.group(shape[1]) % BLOCK:
        return "groups that are not a multiple of 32"
    if scheme.bits == 8 and not scheme.symmetric:
        return "int8 with zero points"
    return weights_only(scheme) or in_order(scheme)


CONSTRAINTS = FormatConstraints(
    name="GGUF", lacks=_lacks, grids=(INTEGER,), scale_dtype_name="float16", fp8_cache=False, least_bits=4
)


@dataclass(frozen=True)
class Place:
    """How one of Hugging Face's tensors lies in the file. The names of these fields are stored."""

    name: str
    """Its name in the file."""
    kind: str
    """Its GGML type, such as "Q4_0"."""
    shape: tuple[int, ...]
    scheme: Scheme | None = None
    head_dim: int = 0
    """The size of a head, if each head's rows are in Meta's order. Otherwise 0."""
    offset: float = 0.0
    """What was added to it, as one is to Gemma's norms."""

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "Place":
        scheme = Scheme(**fields["scheme"]) if fields["scheme"] else None
        converted: dict[str, Any] = {"shape": tuple(fields["shape"]), "scheme": scheme}
        return cls(**(fields | converted))

    @property
    def row_bytes(self) -> int:
        return self.shape[-1] * BLOCK_BYTES[self.kind] // BLOCK


def library() -> Any:
    """Return the gguf package, which is an extra."""
    try:
        import gguf
    except ImportError:
        raise missing_extra("GGUF", "gguf", "gguf") from None
    return gguf


def kind_of(scheme: Scheme) -> str:
    """Return the GGML type that holds an integer scheme."""
    if scheme.bits == 8:
        return "Q8_0"
    return "Q4_0" if scheme.symmetric else "Q4_1"


def _bytes(values: Tensor) -> Tensor:
    return values.contiguous().view(torch.uint8)


def _code_shift(scheme: Scheme) -> int:
    """Return what is added to a code of at most four bits. Q4_0's zero point is always that of int4."""
    return symmetric_zero(4) - symmetric_zero(scheme.bits) if scheme.symmetric else 0


def encode(weight: Weight) -> Tensor:
    """Return each row's bytes. A group that is larger than a block repeats its scale."""
    if isinstance(weight, Tensor):
        return _bytes(weight)
    scheme = weight.scheme
    codes = weight.codes.unflatten(1, (-1, BLOCK))
    blocks_in_group = codes.shape[1] // weight.scales.shape[1]
    scales = weight.scales.half().repeat_interleave(blocks_in_group, 1).unsqueeze(-1)
    fields = [_bytes(scales)]
    if weight.zeros is not None:
        zeros = weight.zeros.repeat_interleave(blocks_in_group, 1).unsqueeze(-1)
        fields.append(_bytes((-scales.float() * zeros).half()))  # m = -d * zero
    if scheme.bits == 8:
        fields.append(flip_sign_bit(codes, 8))
    else:
        nibbles = codes + _code_shift(scheme)
        fields.append(nibbles[..., :_HALF_BLOCK] | (nibbles[..., _HALF_BLOCK:] << 4))
    return torch.cat(fields, 2).flatten(1)


def decode(data: Tensor, scheme: Scheme) -> QuantizedWeight:
    """Undo `encode`."""
    blocks = data.unflatten(1, (-1, BLOCK_BYTES[kind_of(scheme)]))
    if scheme.bits == 8:
        codes = flip_sign_bit(blocks[..., -BLOCK:], 8)
    else:
        pairs = blocks[..., -_HALF_BLOCK:]
        codes = torch.cat([pairs & 0xF, pairs >> 4], 2) - _code_shift(scheme)

    # Each group's first block gives d, and in Q4_1 also m, in its first four bytes.
    blocks_in_group = scheme.group(BLOCK * blocks.shape[1]) // BLOCK
    headers = blocks[:, ::blocks_in_group, :4].clone(memory_format=torch.contiguous_format)
    scales, minimums = headers.view(torch.float16).unbind(2)
    zeros = None if scheme.symmetric else (-minimums.float() / scales).nan_to_num().round().to(torch.uint8)
    return QuantizedWeight(codes=codes.flatten(1), scales=scales.contiguous(), zeros=zeros, scheme=scheme)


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
    """Return a file's config, the small files that it carries, and its float and its quantized tensors."""
    try:
        reader = library().GGUFReader(path)
        field = reader.get_field(KEY)
        if field is None:
            raise InputError(f"{path} was not written by qtool. Name the model that it was converted from.")
        files = unzip(io.BytesIO(base64.b64decode("".join(field.contents()))), path)
        tensors = {tensor.name: tensor for tensor in reader.tensors}
        floats = {}
        quantized = {}
        for name, fields in decode_json(files.pop(PLACES), path).items():
            place = Place.from_json(fields)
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
    is_matrix = len(place.shape) == 2
    row_bytes = place.row_bytes if is_matrix else dtype.itemsize

    def fetch(rows: slice) -> Tensor:
        first, last, _ = rows.indices(place.shape[0])
        data = torch.empty((last - first) * row_bytes, dtype=torch.uint8)
        with path.open("rb") as stream:
            stream.seek(start + first * row_bytes)
            stream.readinto(data.numpy().data)
        values = data.view(dtype)
        if is_matrix:
            values = values.view(last - first, -1)
        return values - place.offset if place.offset else values

    stored = Stored(file=path, name=place.name, shape=place.shape, dtype=place.kind, fetch=fetch)
    return stored.picked(rope_rows(place.shape[0], place.head_dim)) if place.head_dim else stored


def _quantized(stored: Stored, scheme: Scheme) -> Quantized:
    rows, width = stored.shape[:2]
    return Quantized(
        shape=(rows, width), scheme=scheme, tensors=(stored,), read=lambda: decode(stored.read(), scheme)
    )
