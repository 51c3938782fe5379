"""The exporter of GGUF files. It writes the header, and then the tensors a decoder block at a time."""

from collections import Counter
from functools import partial
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch

from qtool.export.exporter import Exported, Exporter, ExportSettings
from qtool.export.gguf import architecture, tensors, vocabulary
from qtool.export.gguf.name import general_name
from qtool.export.sizes import OutputDescription
from qtool.export.verify.weights import Tally
from qtool.formats import gguf
from qtool.formats.gguf_place import Place
from qtool.formats.manifest import Manifest
from qtool.models.config import HEAD
from qtool.models.native import NativeModel, require_native
from qtool.models.pretrained import Pretrained
from qtool.models.saved_config import config_for
from qtool.models.saving import json_bytes, shard_names
from qtool.numerics.weight import Weight
from qtool.system import memory
from qtool.system.output import MANIFEST
from qtool.system.progress import Progress

# These estimate the size of the header.
_LENGTH_BYTES = 8  # Each string starts with its length.
_NUMBER_BYTES = 4
_ENTRY_BYTES = 60  # This is a tensor's name, shape, type and offset.
_PADDING_TOKEN_BYTES = 10  # This is a text such as [PAD49152].
_PLACES_BYTES_PER_LAYER = 540
_SETTINGS_BYTES = 3000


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
    return size + _PLACES_BYTES_PER_LAYER * model.config.layers + _SETTINGS_BYTES


def _file_type(places: dict[str, Place]) -> Any:
    """Return the label that llama.cpp shows for the file, which is the commonest type of its matrices."""
    matrices = [place for name, place in places.items() if len(place.shape) == 2 and HEAD not in name]
    [(kind, _)] = Counter(place.kind for place in matrices).most_common(1)
    return gguf.library().LlamaFileType["ALL_F32" if kind == "F32" else f"MOSTLY_{kind}"]


def _carried_files(model: NativeModel, manifest: Manifest, places: dict[str, Place]) -> dict[str, bytes]:
    """Return the small files that let qtool read the GGUF back."""
    table = {name: place.to_json() for name, place in places.items()}
    return _tokenizer_files(model) | {
        "config.json": json_bytes(config_for(model, model.confirm_tied())),
        gguf.PLACES: json_bytes(table),
        MANIFEST: manifest.encode(),
    }


def _write_header(model: NativeModel, manifest: Manifest, places: dict[str, Place], path: Path) -> None:
    library = gguf.library()
    writer = library.GGUFWriter(path, architecture.name_of(model.config))
    writer.add_name(general_name(str(manifest.source), model.tokenizer))
    writer.add_file_type(_file_type(places))
    writer.add_quantization_version(library.GGML_QUANT_VERSION)
    architecture.write_settings(writer, model.config, model.checkpoint.config)
    vocabulary.write(writer, model)
    writer.add_array(gguf.KEY, gguf.as_strings(_carried_files(model, manifest, places)))

    rope_tensors = architecture.rope_tensors(model.config)
    rope_places = [Place(name, "F32", tuple(tensor.shape)) for name, tensor in rope_tensors.items()]
    for place in [*rope_places, *places.values()]:
        writer.add_tensor_info(
            name=place.name,
            tensor_shape=tensors.byte_shape(place),
            tensor_dtype=np.dtype(np.uint8),
            tensor_nbytes=tensors.byte_count(place),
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
    shards = shard_names(model)
    with path.open("ab") as stream:
        for tensor in architecture.rope_tensors(model.config).values():
            _append(stream, tensor.numpy())
        for done, names in enumerate(shards):
            progress("Exporting", done, len(shards))
            weights = {name: model.checkpoint[model.stored_name(name)] for name in names}
            model.arrange_for_saving(weights)
            for name, place in places.items():
                if name in weights:
                    _append(stream, tensors.encode(weights.pop(name), place, tally))
            memory.release()
    progress("Exporting", len(shards), len(shards))
    return tally.report("GGUF's scales and offsets are float16")


def _append(stream: IO[bytes], data: np.ndarray) -> None:
    """Write a tensor. The gguf package uses numpy's tofile, whose errors do not say that the disk is full."""
    alignment = gguf.library().GGUF_DEFAULT_ALIGNMENT
    stream.write(bytes(-stream.tell() % alignment))
    stream.write(np.ascontiguousarray(data).data)
    stream.write(bytes(-stream.tell() % alignment))


class Gguf(Exporter):
    def stored_bytes(self, module: str, weight: Weight, dtype: torch.dtype) -> int:
        """Return the bytes that this module's weight, or this vector, takes in the output, with its entry."""
        if len(weight.shape) == 1:
            return _ENTRY_BYTES + torch.float32.itemsize * weight.shape[0]
        return _ENTRY_BYTES + gguf.encode(weight).numel()

    def size(self, contents: OutputDescription) -> int:
        stored = partial(self.stored_bytes, dtype=contents.model.checkpoint.dtype)
        return contents.tensors(stored) + _header_size(contents.native_model)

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
        model.check_within(self.constraints)
        manifest = manifest.updated(format=self.name)
        _check(model, model.confirm_tied())
        places = tensors.place_tensors(model)
        _write_header(model, manifest, places, path)
        distance = _write_tensors(model, places, path, progress)
        return Exported(manifest, {"distance_weights": distance})
