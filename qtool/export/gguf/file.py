"""The exporter of GGUF files. It writes the header, and then the tensors one by one, an expert at a time."""

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from itertools import chain, groupby
from pathlib import Path
from typing import IO, Any
from weakref import WeakKeyDictionary

import numpy as np
import torch

from qtool.export.exporter import ExportCost, Exported, Exporter, ExportSettings
from qtool.export.gguf import architecture, llama_cpp_sizes, settings, tensors, vocabulary
from qtool.export.gguf.constraints import model_constraints
from qtool.export.gguf.name import general_name
from qtool.export.gguf.table import architecture_of
from qtool.export.sizes import OutputDescription
from qtool.export.verify.weights import Tally
from qtool.formats.gguf import carried
from qtool.formats.gguf.header import ALIGNMENT, LENGTH_BYTES, aligned, entry_bytes
from qtool.formats.gguf.library import library
from qtool.formats.gguf.place import Place
from qtool.formats.gguf.types import FLOAT_KINDS, kind_of, tensor_bytes
from qtool.formats.manifest import Manifest
from qtool.models.native import NativeModel, require_native
from qtool.models.pretrained import Pretrained
from qtool.numerics.weight import QuantizedWeight, Weight
from qtool.spec.constraints import FormatConstraints
from qtool.system import memory
from qtool.system.output import MANIFEST
from qtool.system.progress import Progress, counted
from qtool.tokenizers.files import VOCABULARY_FILES, find_vocabulary

# These bound the parts of the header that are not counted exactly.
_PLACE_BYTES = 16  # A place takes up to this much of the zip.
_RECORD_BYTES = 28  # So does a quantized linear's record in the manifest.
_SETTINGS_BYTES = 4500  # These are the other keys, config.json and the rest of the manifest.

# These estimate the memory that writing takes.
_MEMORY_PER_WEIGHT = 12  # A stack of two 16-bit linears is held three times as its rows are put in order.
_BUFFER_BYTES = 64 << 20

# A search for the plan that meets a size asks many times, and a large vocabulary takes seconds.
_tokenizer_sizes: WeakKeyDictionary[NativeModel, int] = WeakKeyDictionary()


def _check(model: NativeModel, tied: bool) -> None:
    """Raise if the gguf package is missing, or if llama.cpp would misread the model or its tokenizer."""
    library()
    architecture.check(model.config, tied)
    vocabulary.read(model)


def _tokenizer_files(model: NativeModel) -> dict[str, bytes]:
    """Return what the file carries of the tokenizer. Of several files of its vocabulary, one is enough."""
    used, _ = find_vocabulary(model.tokenizer_files)
    files = {
        name: data
        for name, data in model.tokenizer_files.items()
        if name == used or name not in VOCABULARY_FILES
    }
    stated = vocabulary.read(model)
    tokens = [piece.text for piece in stated.padded(model.config.vocab_size)]
    return carried.with_short_tokenizer(files, tokens, stated.merges or [])


def _tokenizer_size(model: NativeModel) -> int:
    if model not in _tokenizer_sizes:
        strings = carried.as_strings(_tokenizer_files(model))
        size = sum(LENGTH_BYTES + len(text) for text in strings)
        _tokenizer_sizes[model] = size + vocabulary.least_bytes(model)
    return _tokenizer_sizes[model]


def _file_type(places: dict[str, Place], label: str | None) -> Any:
    """Return the type that llama.cpp shows: the name that was asked for, or that of most of the weights."""
    file_types = library().LlamaFileType
    weights: Counter[str] = Counter()
    for place in places.values():
        if len(place.shape) == 2 and place.name.startswith("blk.") and "ffn_gate_inp" not in place.name:
            weights[place.kind] += math.prod(place.shape)
    [(kind, _)] = weights.most_common(1)
    if label in llama_cpp_sizes.NAMES and kind not in FLOAT_KINDS.values():
        return file_types[f"MOSTLY_{label.upper()}"]
    if kind in ("Q3_K", "Q4_K", "Q5_K"):
        return file_types[f"MOSTLY_{kind}_{'S' if len(weights) == 1 else 'M'}"]
    return file_types[{"F32": "ALL_F32", "MXFP4": "MOSTLY_MXFP4_MOE"}.get(kind, f"MOSTLY_{kind}")]


def _carried_files(model: NativeModel, manifest: Manifest, places: dict[str, Place]) -> dict[str, bytes]:
    """Return the small files that let qtool read the GGUF back."""
    return _tokenizer_files(model) | {
        "config.json": carried.compact_json(model.decoder_only().saved_config(model.confirm_tied())),
        carried.PLACES: carried.compact_json({name: place.to_json() for name, place in places.items()}),
        MANIFEST: carried.compact_json(manifest.data()),
    }


def _write_header(model: NativeModel, manifest: Manifest, places: dict[str, Place], path: Path) -> None:
    gguf = library()
    writer = gguf.GGUFWriter(path, architecture_of(model.config).name)
    writer.add_name(general_name(str(manifest.source), model.tokenizer))
    writer.add_file_type(_file_type(places, manifest.label))
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    settings.write(writer, model.config, model.checkpoint.config)
    vocabulary.write(writer, model)
    writer.add_array(carried.KEY, carried.as_strings(_carried_files(model, manifest, places)))

    for place in tensors.file_tensors(model.config, places):
        ggml_type = gguf.GGMLQuantizationType[place.kind]
        shape = gguf.quants.quant_shape_to_byte_shape(place.file_shape, ggml_type)
        writer.add_tensor_info(
            name=place.name,
            tensor_shape=shape,
            tensor_dtype=np.dtype(np.uint8),
            tensor_nbytes=math.prod(shape),
            raw_dtype=ggml_type,
        )
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
    finally:
        writer.close()


def _write_tensors(model: NativeModel, places: dict[str, Place], path: Path, progress: Progress) -> float:
    """Append the tensors, and return how far they are from the model's as the gguf package reads them."""
    tally = Tally()
    # The parts of one of the file's tensors, which are its experts, lie together.
    file_tensors = [list(parts) for _, parts in groupby(places.items(), key=lambda item: item[1].name)]
    with path.open("ab") as stream:
        for tensor in settings.rope_tensors(model.config).values():
            _append(stream, [tensor.numpy()])
        for parts in counted(progress, "Exporting", file_tensors):
            global_scales: list[float] = []
            encoded = (
                tensors.encoded(model, name, place, tally=tally, global_scales=global_scales)
                for name, place in parts
            )
            _append(stream, chain.from_iterable(encoded))
            if global_scales:
                _append(stream, [np.array(global_scales, dtype=np.float32)])
            memory.release()
    return tally.report("GGUF's scales and offsets are float16")


def _append(stream: IO[bytes], pieces: Iterable[np.ndarray]) -> None:
    """Write a tensor. The gguf package uses numpy's tofile, whose errors do not say that the disk is full."""
    stream.write(bytes(-stream.tell() % ALIGNMENT))
    for data in pieces:
        stream.write(np.ascontiguousarray(data).data)
    stream.write(bytes(-stream.tell() % ALIGNMENT))


class Gguf(Exporter):
    def constraints_for(self, model: NativeModel) -> FormatConstraints:
        return model_constraints(self.constraints, model)

    def stored_bytes(self, module: str, weight: Weight, dtype: torch.dtype) -> int:
        """Return the bytes that this module's weight, or this vector, takes in the output."""
        if isinstance(weight, QuantizedWeight):
            return tensor_bytes(kind_of(weight.scheme), weight.shape)
        return tensor_bytes("F32" if weight.dim() == 1 else FLOAT_KINDS[weight.dtype], weight.shape)

    def size(self, contents: OutputDescription) -> int:
        """The result is over the real size by a few kilobytes, unless the spec is very long."""
        model = contents.native_model
        architecture.check(model.config, contents.tied)
        places = tensors.place_tensors(model, contents.schemes, tied=contents.tied)
        size = _tokenizer_size(model) + _SETTINGS_BYTES
        size += _PLACE_BYTES * len(places) + _RECORD_BYTES * len(contents.schemes)
        for place in tensors.file_tensors(model.config, places):
            size += entry_bytes(place.name, len(place.file_shape))
            size += aligned(tensor_bytes(place.kind, place.file_shape))
        return size

    def estimate(self, contents: OutputDescription, settings: ExportSettings, size: int) -> ExportCost:
        """Only one linear is held at a time, so a block's experts take no more memory than one of them."""
        linears = contents.model.outline.linears.values()
        largest = max(math.prod(linear.shape) for linear in linears if linear.block is not None)
        host = max(contents.embedding_memory(), _MEMORY_PER_WEIGHT * largest) + _BUFFER_BYTES
        return replace(super().estimate(contents, settings, size), host=host)

    def check(self, contents: OutputDescription, settings: ExportSettings, size: int) -> None:
        _check(contents.native_model, contents.tied)

    def write(
        self,
        model: Pretrained,
        manifest: Manifest,
        path: Path,
        *,
        settings: ExportSettings,
        progress: Progress,
    ) -> Exported:
        model = require_native(model, "GGUF")
        model.check_within(self.constraints_for(model))
        manifest = manifest.updated(format=self.name)
        _check(model, model.confirm_tied())
        places = tensors.place_tensors(model, model.schemes, tied=model.confirm_tied())
        _write_header(model, manifest, places, path)
        distance = _write_tensors(model, places, path, progress)
        return Exported(manifest, {"distance_weights": distance})
