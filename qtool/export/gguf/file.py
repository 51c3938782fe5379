"""Writing the file, a block at a time."""

import math
from collections import Counter
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import IO

import numpy as np
import torch
from torch import Tensor

from qtool.export.exporter import Exported, Exporter, ExportSettings
from qtool.export.gguf import architecture, vocabulary
from qtool.export.gguf.name import general_name
from qtool.export.sizes import OutputDescription
from qtool.export.verify import weights as closeness
from qtool.formats import gguf
from qtool.formats.manifest import Manifest
from qtool.formats.stored import rope_rows
from qtool.models.config import HEAD
from qtool.models.pretrained import Pretrained
from qtool.models.saved_config import config_for
from qtool.models.saving import json_bytes, restack, shard_names
from qtool.numerics.weight import Weight, row_chunks
from qtool.system import memory
from qtool.system.output import MANIFEST
from qtool.system.progress import Progress

_ENTRY_BYTES = 60  # A tensor's name, shape, type and offset take about this much of the header.


def _check(model: Pretrained, tied: bool) -> None:
    gguf.library()
    architecture.check(model.config, tied)
    vocabulary.read(model)


def _tokenizer_files(model: Pretrained) -> dict[str, bytes]:
    twice = ("vocab.json", "merges.txt")  # tokenizer.json holds both
    return {name: data for name, data in model.tokenizer_files.items() if name not in twice}


def _header_size(model: Pretrained) -> int:
    """Nearly all of it is the tokenizer, in llama.cpp's form and in ours."""
    found = vocabulary.read(model)
    texts = [*(text for text, _, _ in found.pieces.values()), *(found.merges or ())]
    rows = model.config.vocab_size * (12 if found.merges else 16) + 10 * (
        model.config.vocab_size - len(found.pieces)
    )
    own = sum(8 + len(text) for text in gguf.as_strings(_tokenizer_files(model))) + 540 * model.config.layers
    texts += model.tokenizer.chat_templates.values()
    return rows + len("".join(texts).encode()) + 8 * len(found.merges or ()) + own + 3000


def _places(model: Pretrained) -> Iterator[tuple[str, gguf.Place]]:
    c, checkpoint = model.config, model.checkpoint
    stacks = {f"{part}.weight": (module, parts) for module, parts in model.stacks.items() for part in parts}
    for name in (name for names in shard_names(model) for name in names):
        own = model.stored_name(name)
        shape, scheme = checkpoint.shapes[own], checkpoint.schemes.get(own)
        if name in stacks:
            module, parts = stacks[name]
            name, shape = f"{module}.weight", (sum(map(len, parts.values())), shape[1])
        kind = (
            gguf.kind_of(scheme)
            if scheme
            else gguf.FLOAT_KINDS[checkpoint.dtype]
            if len(shape) == 2
            else "F32"
        )
        turned = architecture.architecture(c) in architecture.METAS_ORDER and (
            "q_proj" in name or "k_proj" in name
        )
        offset = c.norm_offset * name.endswith("norm.weight")
        yield (
            name,
            gguf.Place(architecture.tensor_name(c, name), kind, shape, scheme, c.head_dim * turned, offset),
        )


def _encoded(weight: Weight, place: gguf.Place, tally: closeness.Tally) -> np.ndarray:
    if place.head_dim:
        weight = weight[rope_rows(place.shape[0], place.head_dim).argsort()]
    if isinstance(weight, Tensor):
        return gguf.encode(weight.float() + place.offset if len(place.shape) == 1 else weight).numpy()
    data, library = np.empty((place.shape[0], place.row_bytes), np.uint8), gguf.library()
    for rows in row_chunks(place.shape):
        data[rows] = gguf.encode(weight[rows]).numpy()
        read = library.quants.dequantize(data[rows], library.GGMLQuantizationType[place.kind])
        tally.add(place.name, weight[rows], torch.from_numpy(read))
    return data


def _append(stream: IO[bytes], data: np.ndarray, alignment: int) -> None:
    """Write a tensor. The gguf package uses numpy's tofile, whose errors do not say that the disk is full."""
    stream.write(bytes(-stream.tell() % alignment))
    stream.write(np.ascontiguousarray(data).data)
    stream.write(bytes(-stream.tell() % alignment))


def _write(model: Pretrained, manifest: Manifest, path: Path, progress: Progress) -> float:
    """Returns how far its weights are from the model's, as the gguf package reads them."""
    _check(model, model.tied)
    c, library, places = model.config, gguf.library(), dict(_places(model))
    writer, tally = library.GGUFWriter(path, architecture.architecture(c)), closeness.Tally()
    kinds = Counter(
        place.kind for name, place in places.items() if len(place.shape) == 2 and HEAD not in name
    )
    [(kind, _)] = kinds.most_common(1)
    writer.add_name(general_name(str(manifest.source), model.tokenizer))
    writer.add_file_type(library.LlamaFileType["ALL_F32" if kind == "F32" else f"MOSTLY_{kind}"])
    writer.add_quantization_version(library.GGML_QUANT_VERSION)
    architecture.write_settings(writer, library, c, model.checkpoint.config)
    vocabulary.write(writer, model)
    table = {name: vars(p) | {"scheme": p.scheme and p.scheme.model_dump()} for name, p in places.items()}
    own = {"config.json": json_bytes(config_for(model, model.tied)), gguf.PLACES: json_bytes(table)}
    files = _tokenizer_files(model) | own | {MANIFEST: manifest.encode()}
    writer.add_array(gguf.KEY, gguf.as_strings(files))

    ropes = architecture.rope_tensors(c)
    for place in [*(gguf.Place(name, "F32", tuple(t.shape)) for name, t in ropes.items()), *places.values()]:
        size = math.prod(place.shape[:-1]) * place.row_bytes
        writer.add_tensor_info(
            place.name, place.shape, np.dtype("float32"), size, library.GGMLQuantizationType[place.kind]
        )
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
    finally:
        writer.close()
    shards = shard_names(model)
    with path.open("ab") as stream:
        for tensor in ropes.values():
            _append(stream, tensor.numpy(), writer.data_alignment)
        for done, names in enumerate(shards):
            progress("Exporting", done, len(shards))
            weights = {name: model.checkpoint[model.stored_name(name)] for name in names}
            restack(model, weights)
            for name in [name for name in places if name in weights]:
                _append(stream, _encoded(weights.pop(name), places[name], tally), writer.data_alignment)
            memory.release()
    progress("Exporting", len(shards), len(shards))
    return tally.report("GGUF's scales and offsets are float16")


class Gguf(Exporter):
    def stored_bytes(self, module: str, weight: Weight, dtype: torch.dtype) -> int:
        """The bytes that this module's weight, or this vector, takes in the output, with its entry."""
        if len(weight.shape) == 1:
            return _ENTRY_BYTES + 4 * weight.shape[0]
        return _ENTRY_BYTES + gguf.encode(weight).numel()

    def size(self, contents: OutputDescription) -> int:
        stored = partial(self.stored_bytes, dtype=contents.model.checkpoint.dtype)
        return contents.tensors(stored) + _header_size(contents.model)

    def check(self, contents: OutputDescription, settings: ExportSettings, size: int) -> None:
        _check(contents.model, contents.tied)

    def write(
        self,
        model: Pretrained,
        manifest: Manifest,
        path: Path,
        *,
        settings: ExportSettings,
        progress: Progress,
    ) -> Exported:
        model.check_within(self.limits)
        manifest = manifest.updated(format=self.name)
        return Exported(manifest, {"distance_weights": _write(model, manifest, path, progress)})
