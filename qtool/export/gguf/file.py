"""The exporter of GGUF files. It writes the header, and then the tensors one by one, an expert at a time."""

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from itertools import chain, groupby
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch

from qtool.export.exporter import ExportCost, Exported, Exporter, ExportSettings
from qtool.export.gguf import architecture, settings, tensors, vocabulary
from qtool.export.gguf.name import general_name
from qtool.export.gguf.names import value_heads_of
from qtool.export.gguf.table import architecture_of
from qtool.export.sizes import OutputDescription
from qtool.export.verify.weights import Tally
from qtool.formats import gguf
from qtool.formats.gguf_place import BLOCK, Place
from qtool.formats.manifest import Manifest
from qtool.models.config import HEAD
from qtool.models.mixers import GatedDeltaNet
from qtool.models.native import NativeModel, require_native
from qtool.models.pretrained import Pretrained
from qtool.models.saving import json_bytes
from qtool.numerics.weight import Weight
from qtool.spec.constraints import FormatConstraints
from qtool.system import memory
from qtool.system.output import MANIFEST
from qtool.system.progress import Progress, counted

# These estimate the size of the header.
_LENGTH_BYTES = 8  # Each string starts with its length.
_NUMBER_BYTES = 4
_ENTRY_BYTES = 60  # This is a tensor's name, shape, type and offset.
_PADDING_TOKEN_BYTES = 10  # This is a text such as [PAD49152].
_PLACE_BYTES = 20  # A place takes about this much of the zip.
_RECORD_BYTES = 30  # So does a quantized linear's record in the manifest.
_SETTINGS_BYTES = 3000

# These estimate the memory that writing takes.
_MEMORY_PER_WEIGHT = 12  # A stack of two 16-bit linears is held three times as its rows are put in order.
_BUFFER_BYTES = 64 << 20


def _check(model: NativeModel, tied: bool) -> None:
    """Raise if the gguf package is missing, or if llama.cpp would misread the model or its tokenizer."""
    gguf.library()
    architecture.check(model.config, tied)
    vocabulary.read(model)


def _tokenizer_files(model: NativeModel) -> dict[str, bytes]:
    redundant = ("vocab.json", "merges.txt")  # tokenizer.json holds both.
    return {name: data for name, data in model.tokenizer_files.items() if name not in redundant}


def _header_size(model: NativeModel) -> int:
    """Estimate the header's bytes. Nearly all of it is the tokenizer, in llama.cpp's form and in ours."""
    vocab = vocabulary.read(model)
    vocab_size = model.config.vocab_size
    merges = vocab.merges or []
    texts = [piece.text for piece in vocab.pieces.values()]
    texts += merges
    texts += model.tokenizer.chat_templates.values()
    numbers_per_token = 1 if merges else 2  # Each has a type, and in SentencePiece also a score.

    size = len("".join(texts).encode()) + _LENGTH_BYTES * (vocab_size + len(merges))
    size += _NUMBER_BYTES * numbers_per_token * vocab_size
    size += _PADDING_TOKEN_BYTES * (vocab_size - len(vocab.pieces))
    size += sum(_LENGTH_BYTES + len(text) for text in gguf.as_strings(_tokenizer_files(model)))
    return size + _SETTINGS_BYTES


def _file_type(places: dict[str, Place]) -> Any:
    """Return the label that llama.cpp shows for the file, which is the commonest type of its matrices."""
    matrices = [place for name, place in places.items() if len(place.shape) == 2 and HEAD not in name]
    [(kind, _)] = Counter(place.kind for place in matrices).most_common(1)
    return gguf.library().LlamaFileType["ALL_F32" if kind == "F32" else f"MOSTLY_{kind}"]


def _carried_files(model: NativeModel, manifest: Manifest, places: dict[str, Place]) -> dict[str, bytes]:
    """Return the small files that let qtool read the GGUF back."""
    table = {name: place.to_json() for name, place in places.items()}
    return _tokenizer_files(model) | {
        "config.json": json_bytes(model.decoder_only().saved_config(model.confirm_tied())),
        gguf.PLACES: json_bytes(table),
        MANIFEST: manifest.encode(),
    }


def _write_header(model: NativeModel, manifest: Manifest, places: dict[str, Place], path: Path) -> None:
    library = gguf.library()
    writer = library.GGUFWriter(path, architecture_of(model.config).name)
    writer.add_name(general_name(str(manifest.source), model.tokenizer))
    writer.add_file_type(_file_type(places))
    writer.add_quantization_version(library.GGML_QUANT_VERSION)
    settings.write(writer, model.config, model.checkpoint.config)
    vocabulary.write(writer, model)
    writer.add_array(gguf.KEY, gguf.as_strings(_carried_files(model, manifest, places)))

    rope_tensors = settings.rope_tensors(model.config)
    rope_places = [Place(name, "F32", tuple(tensor.shape)) for name, tensor in rope_tensors.items()]
    for place in [*rope_places, *places.values()]:
        if place.expert:  # The first expert stands for the tensor.
            continue
        shape = tensors.byte_shape(place)
        writer.add_tensor_info(
            name=place.name,
            tensor_shape=shape,
            tensor_dtype=np.dtype(np.uint8),
            tensor_nbytes=math.prod(shape),
            raw_dtype=library.GGMLQuantizationType[place.kind],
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
            encoded = (tensors.encoded(model, name, place, tally) for name, place in parts)
            _append(stream, chain.from_iterable(encoded))
            memory.release()
    return tally.report("GGUF's scales and offsets are float16")


def _append(stream: IO[bytes], pieces: Iterable[np.ndarray]) -> None:
    """Write a tensor. The gguf package uses numpy's tofile, whose errors do not say that the disk is full."""
    alignment = gguf.library().GGUF_DEFAULT_ALIGNMENT
    stream.write(bytes(-stream.tell() % alignment))
    for data in pieces:
        stream.write(np.ascontiguousarray(data).data)
    stream.write(bytes(-stream.tell() % alignment))


class Gguf(Exporter):
    def constraints_for(self, model: NativeModel) -> FormatConstraints:
        """llama.cpp reorders DeltaNet's value heads, which must not cut a block of quantized weights."""
        float_only = {
            linear.name: "DeltaNet output whose heads are not whole blocks of 32"
            for mixer in architecture.mixers_of(model.config, GatedDeltaNet)
            for linear in mixer.out_proj.linears
            if value_heads_of(mixer) and mixer.value_dim % BLOCK
        }
        return replace(self.constraints, float_only=float_only, ties=architecture_of(model.config).ties)

    def stored_bytes(self, module: str, weight: Weight, dtype: torch.dtype) -> int:
        """Return the bytes that this module's weight, or this vector, takes in the output, with its entry."""
        if len(weight.shape) == 1:
            return _ENTRY_BYTES + torch.float32.itemsize * weight.shape[0]
        return _ENTRY_BYTES + gguf.encode(weight).numel()

    def size(self, contents: OutputDescription) -> int:
        model = contents.native_model
        architecture.check(model.config, contents.tied)
        places = tensors.place_tensors(model, contents.schemes, tied=contents.tied).values()
        size = sum(place.nbytes + _PLACE_BYTES for place in places)
        size += _ENTRY_BYTES * len({place.name for place in places})
        return size + _RECORD_BYTES * len(contents.schemes) + _header_size(model)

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
