"""A checkpoint as a folder in a server's format, with every code as it was."""

import logging
import math
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from qtool.checkpoint.reader import dtype_name
from qtool.export.card import CARD, model_card
from qtool.export.exporter import ExportCost, Exported, Exporter, ExportSettings
from qtool.export.sizes import OutputDescription
from qtool.export.verify.weights import Tally
from qtool.formats import own
from qtool.formats.codecs import CODECS
from qtool.formats.compressed_tensors import KV_SCALES
from qtool.formats.manifest import Manifest
from qtool.models.config import EMBEDDING
from qtool.models.pretrained import Pretrained
from qtool.models.saving import FolderWriter, shard_names, update_folder
from qtool.numerics.weight import Weight, dense, row_chunks
from qtool.system import memory
from qtool.system.progress import Progress

log = logging.getLogger(__name__)

_LISTED = 200  # a tensor's bytes in its shard's header and in the index
_RECORDED = 240  # a quantized layer's bytes in the manifest
_SMALL_FILES = 3000  # the config, the model card and the rest of the manifest


def _floats(weight: Weight, dtype: torch.dtype) -> Tensor:
    values = torch.empty(weight.shape, dtype=dtype)
    for rows in row_chunks(weight.shape):
        values[rows] = dense(weight[rows])
    return values


def _warn(model: Pretrained, format: str, widened: list[str]) -> None:
    schemes = model.schemes
    if format == "hf" and (model.checkpoint.kv_cache or any(each.activations for each in schemes.values())):
        log.warning("The hf format rounds neither activations nor the cache, as the quantized model does.")
    if format != "hf" and widened:
        log.warning("This format's loaders want floats for %s, so it gets them.", " and ".join(widened))


def _write(
    model: Pretrained, manifest: Manifest, folder: Path, format: str, progress: Progress
) -> tuple[Manifest, float]:
    """Fill an empty folder. Returns its manifest, and how far its weights are from the model's."""
    codec = CODECS.get(format)
    if codec and not (model.checkpoint.kv_cache or any(map(codec.CONSTRAINTS.holds, model.schemes))):
        codec = None  # Nothing stays quantized, so the config must not say that anything is.
    dtype = model.checkpoint.dtype
    widened: list[str] = []
    shards = [
        [name for name in names if codec or not name.endswith(KV_SCALES)] for names in shard_names(model)
    ]

    def read(name: str) -> Weight:
        weight = model.checkpoint[model.stored_name(name)]
        module = name.removesuffix(".weight")
        if isinstance(weight, Tensor) or (codec and codec.CONSTRAINTS.holds(module)):
            return weight
        widened.append(module)
        return _floats(weight, dtype)

    writer = FolderWriter(model, folder, codec)
    for done, names in enumerate(shards):
        progress("Exporting", done, 2 * len(shards))
        writer.write({name: read(name) for name in names})
        memory.release()
    _warn(model, format, widened)
    written = writer.finish(manifest, model.standard_files | {CARD: model_card(manifest, format)})

    tally = Tally()
    result = Pretrained(folder, dtype).checkpoint
    for done, names in enumerate(shards, len(shards) + 1):
        for name in names:
            given = model.checkpoint.chunks(model.stored_name(name))
            for pair in zip(given, result.chunks(name), strict=True):
                tally.add(name, *pair)
        progress("Exporting", done, 2 * len(shards))
    causes = []
    if widened:
        causes.append(f"floats are {dtype_name(dtype)}")
    if codec and codec.CONSTRAINTS.scales:
        causes.append(f"scales are {codec.CONSTRAINTS.scales}")
    return written, tally.report(" and ".join(causes) or "it reads back otherwise")


class Folder(Exporter):
    is_folder = True

    def stored_bytes(self, module: str, weight: Weight, dtype: torch.dtype) -> int:
        codec = own if self.is_checkpoint else CODECS.get(self.name)
        if isinstance(weight, Tensor) or not (codec and self.limits.holds(module)):
            return _LISTED + math.prod(weight.shape) * dtype.itemsize
        tensors = codec.encode(f"{module}.weight", weight).values()
        return _RECORDED + sum(_LISTED + tensor.nbytes for tensor in tensors)

    def size(self, contents: OutputDescription) -> int:
        model = contents.model
        files = model.tokenizer_files if self.is_checkpoint else model.standard_files
        weights = contents.tensors(partial(self.stored_bytes, dtype=model.checkpoint.dtype))
        return weights + sum(map(len, (files | model.licences).values())) + _SMALL_FILES

    def estimate(self, contents: OutputDescription, settings: ExportSettings, size: int) -> ExportCost:
        return ExportCost() if self.is_checkpoint else super().estimate(contents, settings, size)

    def write(
        self,
        model: Pretrained,
        manifest: Manifest,
        path: Path,
        *,
        settings: ExportSettings,
        progress: Progress,
    ) -> Exported:
        if self.is_checkpoint:  # Quantizing has filled the folder, so only the card is left to add.
            card = model_card(manifest, self.name, is_standard=own.is_standard(model.schemes, EMBEDDING))
            return Exported(update_folder(path, manifest, {CARD: card}))
        model.check_within(self.limits)
        manifest, distance = _write(model, manifest.updated(format=self.name), path, self.name, progress)
        return Exported(manifest, {"distance_weights": distance})
