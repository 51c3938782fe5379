"""The type that each of a model's tensors has in a GGUF, and its bytes there."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from qtool.errors import InputError, option
from qtool.export.gguf.names import float32_places
from qtool.export.gguf.settings import rope_tensors
from qtool.export.gguf.table import architecture_of
from qtool.export.verify.weights import Tally
from qtool.formats.gguf.blocks import encode
from qtool.formats.gguf.library import dequantized_rows
from qtool.formats.gguf.place import Place
from qtool.formats.gguf.types import FLOAT_KINDS, kind_of
from qtool.models.config import EMBEDDING, HEAD, DecoderConfig
from qtool.models.linears import Role
from qtool.models.native import NativeModel
from qtool.numerics.weight import Weight, row_chunks, stack
from qtool.spec import Scheme


def place_tensors(model: NativeModel, schemes: Mapping[str, Scheme], *, tied: bool) -> dict[str, Place]:
    """Return each tensor's place by the decoder's name for it, in the file's order. No weight is read.

    `schemes` has each quantized module's.
    """
    places = float32_places(model.config)
    if tied and architecture_of(model.config).ties:
        del places[f"{HEAD}.weight"]
    routers = {module for module, linear in model.outline.linears.items() if linear.role == Role.ROUTER}
    # Another tool may have quantized what no plan does, such as Gemma 4's per-layer embeddings.
    stored = {name.removesuffix(".weight"): scheme for name, scheme in model.checkpoint.schemes.items()}
    unplanned = {module: scheme for module, scheme in stored.items() if module not in model.outline.linears}
    schemes = {**unplanned, **schemes}
    float_kind = FLOAT_KINDS[model.checkpoint.dtype]
    for name, place in places.items():
        module = name.removesuffix(".weight")
        if module in model.stacks:
            module = next(iter(model.stacks[module]))
        if module == HEAD and tied:
            module = EMBEDDING
        if module in schemes:
            places[name] = replace(place, kind=kind_of(schemes[module]), scheme=schemes[module])
        elif len(place.shape) == 2 and module not in routers:  # llama.cpp wants all else in float32.
            places[name] = replace(place, kind=float_kind)
    _check_experts_agree(places)
    return places


def _check_experts_agree(places: Mapping[str, Place]) -> None:
    first_names: dict[str, str] = {}
    for name, place in places.items():
        first = first_names.setdefault(place.name, name)
        if place.kind != places[first].kind:
            raise InputError(
                f"GGUF has one type for the same linear of all a block's experts, but {first} would be "
                f"{places[first].kind} and {name} {place.kind}. "
                f"Export the float model with a {option('quant')} that treats all experts alike."
            )


def file_tensors(config: DecoderConfig, places: Mapping[str, Place]) -> list[Place]:
    """Return a place for each of the file's tensors, in their order. The first expert stands for all."""
    tensors = [Place(name, "F32", tuple(tensor.shape)) for name, tensor in rope_tensors(config).items()]
    for place in places.values():
        if not place.expert:
            tensors.append(place)
            if place.global_scale:
                tensors.append(place.global_scale)
    return tensors


def encoded(
    model: NativeModel, name: str, place: Place, *, tally: Tally, global_scales: list[float]
) -> Iterator[np.ndarray]:
    """Yield a tensor's bytes, some rows at a time.

    `tally` gets the error of a quantized one, and `global_scales` gets its global scale if it has one.
    """
    global_scale = None
    for weight in _rows_in_order(model, name, place):
        if isinstance(weight, Tensor):
            values = place.values_to_file(weight)
            yield encode(place.columns_to_file(values)).numpy()
            continue
        if place.global_scale and global_scale is None:
            assert weight.super_scales is not None
            global_scale = float(weight.super_scales[0])
            global_scales.append(global_scale)
        for rows in row_chunks(weight.shape):
            blocks = encode(replace(weight[rows], order=None))
            # An ordered weight was read from a GGUF, so its columns are in the file's order already.
            data = (blocks if weight.scheme.ordered else place.columns_to_file(blocks)).contiguous().numpy()
            read = place.columns_from_file(dequantized_rows(data, place.kind))
            # Each expert is judged by itself, or one that is wrong would hide among the others.
            label = f"expert {place.expert} of {place.name}" if place.experts else place.name
            tally.add(label, weight[rows], read if global_scale is None else read * global_scale)
            yield data


def _rows_in_order(model: NativeModel, name: str, place: Place) -> Iterator[Weight]:
    """A float matrix whose rows keep their order is never held whole. Gemma 4 has one of several GB."""
    parts = model.stacks.get(name.removesuffix(".weight"))
    rows_in_file = place.rows_in_file()
    if parts:
        stored_rows = torch.tensor([row for rows in parts.values() for row in rows])
        yield stack([model.matrix(part) for part in parts])[stored_rows.argsort()]
    elif rows_in_file is None:
        yield from model.checkpoint.chunks(model.stored_name(name))
    else:
        yield model.checkpoint[name][rows_in_file.argsort()]
