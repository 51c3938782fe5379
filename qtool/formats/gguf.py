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
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from qtool.errors import InputError, missing_extra
from qtool.formats.artifact import bundle, damaged, unzip
from qtool.formats.gguf_place import BLOCK, BLOCK_BYTES, Place
from qtool.formats.packed import flip_sign_bit
from qtool.formats.stored import Quantized, Stored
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


@dataclass(frozen=True)
class _Entry:
    """What the file's header says of a tensor."""

    kind: str
    shape: tuple[int, ...]
    start: int


@dataclass(frozen=True)
class _Header:
    files: Mapping[str, bytes]
    entries: Mapping[str, _Entry]


@contextmanager
def _reporting_damage(path: Path) -> Iterator[None]:
    try:
        yield
    except (ValueError, LookupError, TypeError, OverflowError, ZeroDivisionError) as error:
        if "GGMLQuantizationType" in str(error):
            raise InputError(
                f"{path} has a tensor type that qtool does not write, so another program, such as "
                "llama-quantize, made it. Name the model that it was made from."
            ) from None
        raise damaged(path) from None


def _header(path: Path) -> _Header:
    status = path.stat()
    version = (status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    return _parsed_header(path, version)


@lru_cache(maxsize=1)
def _parsed_header(path: Path, version: tuple[int, ...]) -> _Header:
    """A model is opened several times, and the gguf package takes seconds to read a large vocabulary."""
    reader = library().GGUFReader(path)
    field = reader.get_field(KEY)
    if field is None:
        raise InputError(f"{path} was not written by qtool. Name the model that it was converted from.")
    entries = {
        tensor.name: _Entry(
            kind=tensor.tensor_type.name,
            shape=tuple(reversed(tensor.shape.tolist())),
            start=int(tensor.data_offset),
        )
        for tensor in reader.tensors
    }
    return _Header(unzip(io.BytesIO(base64.b64decode("".join(field.contents()))), path), entries)


def _start_of(place: Place, entries: Mapping[str, _Entry], path: Path) -> int:
    """Return a tensor's offset. llama.cpp's tools keep our key while they change the tensors under it."""
    remedy = "qtool reads only its own GGUFs as it wrote them. Name that file, or the original model."
    entry = entries.get(place.name)
    if entry is None:
        raise InputError(
            f"{path} lacks the tensor {place.name}, so another program, such as llama-gguf-split, has "
            f"rewritten it. {remedy}"
        )
    if entry.kind != place.kind:
        raise InputError(
            f"{path} was quantized again by another program, such as llama-quantize: {place.name} is "
            f"{entry.kind}, and qtool wrote {place.kind}. {remedy}"
        )
    if entry.shape != place.file_shape or place.expert not in range(place.experts or 1):
        raise damaged(path)
    return entry.start + place.expert * place.nbytes


def stated_config(path: Path) -> dict[str, Any]:
    """Return the config.json that a file carries."""
    with _reporting_damage(path):
        return decode_json(_header(path).files["config.json"], path)


def read(path: Path) -> tuple[dict[str, Any], dict[str, bytes], dict[str, Stored], dict[str, Quantized]]:
    """Return a file's config, the small files that it carries, and its float and its quantized tensors.

    The tensors have the names and the order that a folder has for them. Each expert's linears are apart.
    """
    with _reporting_damage(path):
        header = _header(path)
        files = dict(header.files)
        floats = {}
        quantized = {}
        for name, fields in decode_json(files.pop(PLACES), path).items():
            place = Place.from_json(fields)
            stored = _stored(path, place, _start_of(place, header.entries, path))
            if place.scheme:
                quantized[name] = _quantized(stored, place.scheme)
            else:
                floats[name] = stored
        return decode_json(files["config.json"], path), files, floats, quantized


def _stored(path: Path, place: Place, start: int) -> Stored:
    """Return a float tensor, or the encoded rows of a quantized one."""
    dtype = next((dtype for dtype, kind in FLOAT_KINDS.items() if kind == place.kind), None)

    def fetch(rows: slice) -> Tensor:
        first, last, _ = rows.indices(place.shape[0])
        data = torch.empty((last - first, place.row_bytes), dtype=torch.uint8)
        with path.open("rb") as stream:
            stream.seek(start + first * place.row_bytes)
            stream.readinto(data.numpy().data)
        data = place.columns_from_file(data)
        if dtype is None:
            return data
        return place.values_from_file(data.view(dtype).view(-1, *place.shape[1:]))

    stored = Stored(file=path, name=place.name, shape=place.shape, dtype=place.kind, fetch=fetch)
    rows_in_file = place.rows_in_file()
    return stored if rows_in_file is None else stored.picked(rows_in_file)


def _quantized(stored: Stored, scheme: Scheme) -> Quantized:
    rows, width = stored.shape[:2]
    return Quantized(
        shape=(rows, width), scheme=scheme, tensors=(stored,), read=lambda: decode(stored.read(), scheme)
    )
