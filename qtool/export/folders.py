"""A checkpoint as a folder in a server's format, with every code as it was."""

import logging
import math
from collections import Counter
from collections.abc import Mapping
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from qtool.checkpoint import streaming
from qtool.checkpoint.reader import dtype_name
from qtool.export.card import CARD, Library, model_card
from qtool.export.exporter import ExportCost, Exported, Exporter, ExportSettings
from qtool.export.served_experts import transformers_loads_experts
from qtool.export.sizes import OutputDescription
from qtool.export.verify.weights import Tally
from qtool.formats import own
from qtool.formats.codecs import CODECS, Codec
from qtool.formats.compressed_tensors import KV_SCALES
from qtool.formats.manifest import Manifest
from qtool.models.config import EMBEDDING
from qtool.models.loader_modules import has_misread_nvfp4, private_experts
from qtool.models.opening import open_output
from qtool.models.pretrained import JoinedWeight, Pretrained
from qtool.models.saving import FolderWriter, copied_shards, shard_names, update_folder
from qtool.numerics.weight import Weight, dense, row_chunks
from qtool.system import memory
from qtool.system.progress import Progress

log = logging.getLogger(__name__)

BYTES_PER_TENSOR = 200  # A tensor takes this much of its shard's header and of the index.
BYTES_PER_LAYER = 240  # A quantized linear takes this much of the manifest.
SMALL_FILES_BYTES = 3000  # This is for the config, the model card and the rest of the manifest.


class Folder(Exporter):
    """A folder in the format of one of the codecs, or in Hugging Face's float format."""

    is_folder = True
    holds_whole_model = True

    def stored_bytes(self, module: str, weight: Weight, dtype: torch.dtype) -> int:
        codec = own if self.is_checkpoint else CODECS.get(self.name)
        if isinstance(weight, Tensor) or not (codec and self.constraints.holds(module)):
            return BYTES_PER_TENSOR + math.prod(weight.shape) * dtype.itemsize
        tensors = codec.encode(f"{module}.weight", weight).values()
        return BYTES_PER_LAYER + sum(BYTES_PER_TENSOR + tensor.nbytes for tensor in tensors)

    def size(self, contents: OutputDescription) -> int:
        model = contents.model
        files = model.tokenizer_files if self.is_checkpoint else model.standard_files
        weights = contents.tensors(partial(self.stored_bytes, dtype=model.checkpoint.dtype))
        return weights + _passed_on_bytes(model) + sum(map(len, files.values())) + SMALL_FILES_BYTES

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
            card = model_card(manifest, self.name, library=self._library(model))
            return Exported(update_folder(path, manifest, {CARD: card}))
        model.check_within(self.constraints)
        manifest = manifest.updated(format=self.name)
        codec = self._codec_for(model)
        shards = shard_names(model)
        schemes = model.schemes
        modules = [name.removesuffix(".weight") for names in shards for name in names]
        quantized = [module for module in modules if module in schemes]
        widened = [module for module in quantized if not (codec and codec.CONSTRAINTS.holds(module))]
        others = {name.removesuffix(".weight") for name in model.checkpoint.schemes} - schemes.keys()
        if codec is None and widened and model.checkpoint.quantized_elsewhere:
            [(title, _)] = Counter(schemes[module].grid_title for module in widened).most_common(1)
            manifest = manifest.updated(source_quantization=title)
        if codec is None:
            shards = [[name for name in names if not name.endswith(KV_SCALES)] for names in shards]
        joined = model.joined_weights() if codec and settings.joins_weights else {}
        shards = [_with_parts_joined(names, joined) for names in shards]
        copies = copied_shards(model.outline)  # `check_complete` compares these bit for bit.
        steps = 2 * len(shards) + len(copies)  # Each of the other shards is written, and later read back.

        writer = FolderWriter(model, path, codec)
        for done, names in enumerate(shards):
            progress("Exporting", done, steps)
            writer.write(
                {name: joined[name].read() if name in joined else _read(model, name, codec) for name in names}
            )
            memory.release()
        for done, names in enumerate(copies, len(shards)):
            progress("Exporting", done, steps)
            writer.write_copies(names)
        self._warn_of_changes(model, widened)
        card = model_card(manifest, self.name, library=self._library(model))
        written = writer.finish(manifest, model.standard_files | {CARD: card})

        tally = Tally()
        read_back = open_output(path, model).checkpoint
        for done, names in enumerate(shards, len(shards) + len(copies) + 1):
            for name in names:
                if name in joined:
                    tally.add(name, joined[name].read(), read_back[name])
                    continue
                given = model.checkpoint.chunks(model.stored_name(name))
                for expected, found in zip(given, read_back.chunks(name), strict=True):
                    tally.add(name, expected, found)
            progress("Exporting", done, steps)
        distance = tally.report(_cause_of_distance(model, codec, [*widened, *others]))
        return Exported(written, {"distance_weights": distance})

    def _library(self, model: Pretrained) -> Library:
        schemes = model.schemes
        if self.is_checkpoint and not own.is_standard(schemes, EMBEDDING):
            return "qtool"
        if self.is_checkpoint and not private_experts(model.outline).isdisjoint(schemes):
            return "qtool"
        if self.is_checkpoint and has_misread_nvfp4(model.outline, schemes):
            return "qtool"
        if self.name in CODECS and not transformers_loads_experts(model.outline, schemes):
            return "vllm"
        return "transformers"

    def _codec_for(self, model: Pretrained) -> Codec | None:
        """Return None if nothing stays quantized, since the config must not then say that anything is."""
        codec = CODECS.get(self.name)
        if codec and (model.checkpoint.fp8_cache or any(map(codec.CONSTRAINTS.holds, model.schemes))):
            return codec
        return None

    def _warn_of_changes(self, model: Pretrained, widened: list[str]) -> None:
        """`widened` names the quantized modules that are written as floats."""
        rounds = model.checkpoint.fp8_cache or any(scheme.activations for scheme in model.schemes.values())
        if self.name == "hf" and rounds:
            log.warning(
                "The hf format rounds neither activations nor the cache, as the quantized model does."
            )
        if self.name != "hf" and widened:
            log.warning("This format's loaders want floats for %s, so it gets them.", " and ".join(widened))


def _passed_on_bytes(model: Pretrained) -> int:
    """Return the size of the tensors and files that a folder only copies."""
    checkpoint = model.checkpoint
    total = model.extra_files.size()
    for name, shape in model.outline.copied.items():
        if name in checkpoint.as_stored:
            total += BYTES_PER_TENSOR + streaming.stored_bytes(checkpoint.entry(name))
        else:
            total += BYTES_PER_TENSOR + math.prod(shape) * checkpoint.dtype.itemsize
    return total + sum(map(streaming.stored_bytes, model.unused_tensors().values()))


def _with_parts_joined(names: list[str], joined: Mapping[str, JoinedWeight]) -> list[str]:
    """Return a shard's names, with each joined weight in the place of its parts."""
    parts = {part for weight in joined.values() for part in weight.parts}
    in_shard = [name for name, weight in joined.items() if weight.parts[0] in names]
    return [name for name in names if name not in parts] + in_shard


def _read(model: Pretrained, name: str, codec: Codec | None) -> Weight:
    """Return a weight as it is stored, or as floats if the codec cannot hold it quantized.

    Only the outline's linears were checked against the format. Another tool may also have quantized a router,
    or Gemma 4's per-layer embedding.
    """
    weight = model.checkpoint[model.stored_name(name)]
    module = name.removesuffix(".weight")
    is_held = codec and module in model.outline.linears and codec.CONSTRAINTS.holds(module)
    return weight if is_held else as_floats(weight, model.checkpoint.dtype)


def as_floats(weight: Weight, dtype: torch.dtype) -> Tensor:
    """Return a float tensor as it is, and a quantized weight's values in `dtype`."""
    if isinstance(weight, Tensor):
        return weight
    floats = torch.empty(weight.shape, dtype=dtype)
    for rows in row_chunks(weight.shape):
        floats[rows] = dense(weight[rows])
    return floats


def _cause_of_distance(model: Pretrained, codec: Codec | None, widened: list[str]) -> str:
    """Return why the written weights may differ from the model's, as a part of a sentence."""
    causes = []
    if widened:
        causes.append(f"floats are {dtype_name(model.checkpoint.dtype)}")
    if codec and codec.CONSTRAINTS.scale_dtype_name:
        causes.append(f"scales are {codec.CONSTRAINTS.scale_dtype_name}")
    return " and ".join(causes) or "it reads back otherwise"
