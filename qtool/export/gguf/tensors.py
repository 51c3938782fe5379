"""Where each of a model's tensors goes in a GGUF, and its bytes there."""

import math
from collections.abc import Iterator
from itertools import chain

import numpy as np
import torch
from torch import Tensor

from qtool.export.gguf import architecture
from qtool.export.verify.weights import Tally
from qtool.formats import gguf
from qtool.formats.gguf_place import Place
from qtool.formats.stored import rope_rows
from qtool.models.linears import Role
from qtool.models.native import NativeModel
from qtool.models.saving import shard_names
from qtool.models.structure import linear_infos
from qtool.numerics.weight import Weight, row_chunks
from qtool.spec import Scheme


def place_tensors(model: NativeModel) -> dict[str, Place]:
    """Return each tensor's place by its name in Hugging Face's files, in the order of the GGUF."""
    config = model.config
    names = architecture.tensor_names(config)
    interleaves = architecture.name_of(config) in architecture.INTERLEAVED_ROPE
    linears = linear_infos(config)
    places = {}
    for name, shape, scheme in _stacked_tensors(model):
        gguf_name = names.get_name(name, try_suffixes=(".weight", ".bias"))
        assert gguf_name is not None, f"The gguf package has no name for {name}."
        module = name.removesuffix(".weight").removesuffix(".bias")
        is_rotated = module in linears and linears[module].role in (Role.QUERY, Role.KEY)
        is_norm = module not in linears and module not in model.stacks
        places[name] = Place(
            name=gguf_name,
            kind=_ggml_type(shape, scheme, model.checkpoint.dtype),
            shape=shape,
            scheme=scheme,
            head_dim=config.head_dim if interleaves and is_rotated else 0,
            offset=config.norm_offset if is_norm else 0.0,
        )
    return places


def _stacked_tensors(model: NativeModel) -> Iterator[tuple[str, tuple[int, ...], Scheme | None]]:
    """Yield each tensor's name, shape and scheme. A part of a stack, such as Phi's qkv, gives the whole."""
    stack_of = {f"{part}.weight": stack for stack, parts in model.stacks.items() for part in parts}
    for name in chain.from_iterable(shard_names(model)):
        stored_name = model.stored_name(name)
        shape = model.checkpoint.shapes[stored_name]
        scheme = model.checkpoint.schemes.get(stored_name)
        if name in stack_of:
            stack = stack_of[name]
            rows = sum(len(part_rows) for part_rows in model.stacks[stack].values())
            yield f"{stack}.weight", (rows, shape[1]), scheme
        else:
            yield name, shape, scheme


def _ggml_type(shape: tuple[int, ...], scheme: Scheme | None, dtype: torch.dtype) -> str:
    if scheme:
        return gguf.kind_of(scheme)
    return gguf.FLOAT_KINDS[dtype] if len(shape) == 2 else "F32"  # llama.cpp wants vectors in float32.


def byte_shape(place: Place) -> tuple[int, ...]:
    """Return the shape of a tensor's bytes, from the gguf package's sizes of blocks."""
    library = gguf.library()
    ggml_type = library.GGMLQuantizationType[place.kind]
    return tuple(library.quants.quant_shape_to_byte_shape(place.shape, ggml_type))


def byte_count(place: Place) -> int:
    return math.prod(byte_shape(place))


def encode(weight: Weight, place: Place, tally: Tally) -> np.ndarray:
    """Return a tensor's bytes. The gguf package decodes quantized ones, and `tally` gets their error."""
    if place.head_dim:
        weight = weight[rope_rows(place.shape[0], place.head_dim).argsort()]
    if isinstance(weight, Tensor):
        if len(place.shape) == 1:
            weight = weight.float() + place.offset
        return gguf.encode(weight).numpy()
    library = gguf.library()
    data = np.empty(byte_shape(place), np.uint8)
    for rows in row_chunks(place.shape):
        data[rows] = gguf.encode(weight[rows]).numpy()
        decoded = library.quants.dequantize(data[rows], library.GGMLQuantizationType[place.kind])
        tally.add(place.name, weight[rows], torch.from_numpy(decoded))
    return data
