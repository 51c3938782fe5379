"""Writing a model as a Hugging Face folder, with a shard for each block."""

import json
import logging
import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any

import torch

from qtool.checkpoint import channel_scales
from qtool.checkpoint.channel_scales import ChannelScales, Fold
from qtool.checkpoint.reader import Checkpoint
from qtool.checkpoint.shards import ShardWriter
from qtool.checkpoint.streaming import write_in_chunks
from qtool.errors import InputError
from qtool.formats import compressed_tensors, fp8, gpt_oss, own
from qtool.formats.codecs import Codec
from qtool.formats.compressed_tensors import KV_SCALES
from qtool.formats.compressed_tensors_config import is_packed
from qtool.formats.fused_scales import share_fused_scales, share_widening_scales
from qtool.formats.manifest import Manifest
from qtool.formats.names import PRIVATE_INDEX, PRIVATE_METHOD
from qtool.formats.stored import FLOATS, Stored
from qtool.hub.extras import UNUSED_TENSORS
from qtool.models.config import EMBEDDING, HEAD
from qtool.models.loader_modules import has_misread_nvfp4, loader_modules, private_experts
from qtool.models.outline import Outline
from qtool.models.pretrained import Pretrained
from qtool.numerics.weight import Weight, dense, scheme_of
from qtool.spec import Scheme
from qtool.system.output import MANIFEST, inventory

log = logging.getLogger(__name__)

_COPIED_SHARD_ELEMENTS = 1 << 25
_LONGEST_NAME = 255
_NEVER_RESCALED = (fp8.NAME, gpt_oss.NAME)  # The tools that write these only round.
_WEIGHT_SUFFIXES = (".safetensors", ".index.json", ".bin", ".pt", ".pth")


def shard_names(model: Pretrained) -> list[list[str]]:
    """Return the names of each shard's tensors.

    There is a shard for the embedding, one for each block, and one for the head. `copied_shards` follow them.
    """
    outline = model.outline
    shards = [[f"{EMBEDDING}.weight"]]
    for block in outline.blocks:
        names = list(block.tensors)
        if model.checkpoint.fp8_cache:
            parents = dict.fromkeys(name.rsplit(".", 2)[0] for name in names)
            scales = [parent + suffix for parent in parents for suffix in KV_SCALES]
            names += [name for name in scales if name in model.checkpoint]
        shards.append(names)
    with_head = list(outline.beside_head)
    if not model.confirm_tied():
        with_head.append(f"{HEAD}.weight")
    return [*shards, with_head]


def copied_shards(outline: Outline) -> list[list[str]]:
    """Divide the tensors that are only passed on into shards that are small enough to hold in memory.

    A tensor that is larger has a shard to itself.
    """
    shards: list[list[str]] = []
    room = 0
    for name, shape in outline.copied.items():
        elements = math.prod(shape)
        if not shards or elements > room:
            shards.append([])
            room = _COPIED_SHARD_ELEMENTS
        shards[-1].append(name)
        room -= elements
    return shards


def shard_count(outline: Outline) -> int:
    return len(outline.blocks) + 2 + len(copied_shards(outline))


def folded_scales(model: Pretrained, folds: Mapping[str, Fold]) -> ChannelScales | None:
    """Return the channel scales that a model has already, followed by `folds`.

    Return None if the model may have scales that are not on record.
    """
    checkpoint = model.checkpoint
    if checkpoint.quantized_elsewhere and checkpoint.format not in _NEVER_RESCALED:
        return None
    earlier = channel_scales.read(None if checkpoint.carried else checkpoint.folder, checkpoint.manifest)
    if earlier is None or not folds:
        return earlier
    stacks = {
        module: {part: len(rows) for part, rows in parts.items()} for module, parts in model.stacks.items()
    }
    return earlier.followed_by(ChannelScales(folds, stacks))


def scales_files(scales: ChannelScales | None) -> dict[str, bytes]:
    """Return the file that records these scales, by its name, if there is anything to record."""
    return {channel_scales.FILE_NAME: scales.encode()} if scales and scales.folds else {}


def json_bytes(value: object) -> bytes:
    return (json.dumps(value, indent=2) + "\n").encode()


class FolderWriter:
    """Writes a folder one shard at a time, in the order of `shard_names` and then of `copied_shards`.

    Without a codec, every weight must be a float one.
    """

    def __init__(self, model: Pretrained, folder: Path, codec: Codec | None) -> None:
        self.model = model
        self.folder = folder
        self.codec = codec
        self.shards = ShardWriter(folder, shard_count(model.outline))
        self.schemes: dict[str, Scheme | None] = {}
        """The scheme of each matrix that has been written, or None for a float one."""
        self.fp8_cache = False
        self._fused = [each for group in model.outline.groups for each in group.siblings() if len(each) > 1]

    def state(self) -> dict[str, Any]:
        """Return JSON data from which `restore` can resume an interrupted run."""
        schemes = {module: scheme.model_dump() if scheme else None for module, scheme in self.schemes.items()}
        shards = {"written": self.shards.written, "size": self.shards.size, "files": self.shards.files}
        return {"schemes": schemes, "kv_cache": self.fp8_cache, "shards": shards}

    def restore(self, state: Mapping[str, Any]) -> set[str]:
        """Resume from a `state`. Return the names of the shards that the caller must put in the folder."""
        self.schemes = {
            module: Scheme(**fields) if fields else None for module, fields in state["schemes"].items()
        }
        self.fp8_cache = state["kv_cache"]
        self.shards.written = state["shards"]["written"]
        self.shards.size = state["shards"]["size"]
        self.shards.files = state["shards"]["files"]
        return set(self.shards.files.values())

    def write(self, weights: dict[str, Weight]) -> Path:
        """Write the next shard, and return its file. This empties `weights`, to free their memory."""
        fused = [modules for modules in self._fused if f"{modules[0]}.weight" in weights]
        share_fused_scales(weights, fused)
        self.model.arrange_for_saving(weights)
        codec = self.codec or own
        tensors: dict[str, torch.Tensor] = {}
        for name in list(weights):
            weight = weights.pop(name).to(torch.device("cpu"))
            if len(weight.shape) == 2 and name.endswith(".weight"):
                self.schemes[name.removesuffix(".weight")] = scheme_of(weight)
            self.fp8_cache |= name.endswith(KV_SCALES)
            tensors |= codec.encode(name, weight)
        share_widening_scales(tensors, [list(map(self.model.saved_name, modules)) for modules in fused])
        return self.shards.write(tensors)

    def write_copies(self, names: Sequence[str]) -> Path:
        """Write one of the `copied_shards`, and return its file. A large tensor is never held whole."""
        checkpoint = self.model.checkpoint
        name = names[0]
        if name in checkpoint.schemes or math.prod(checkpoint.shapes[name]) <= _COPIED_SHARD_ELEMENTS:
            return self.write({name: _read_copied(checkpoint, name) for name in names})
        if len(checkpoint.shapes[name]) == 2 and name.endswith(".weight"):
            self.schemes[name.removesuffix(".weight")] = None
        return self.shards.copy({name: _as_read(checkpoint, name)})

    def finish(
        self, manifest: Manifest, files: Mapping[str, bytes], folds: Mapping[str, Fold] | None = None
    ) -> Manifest:
        """Add the config, these files and the manifest, and return the manifest as it was written.

        `folds` are the channel scales that were folded since the weights were read from the model.
        """
        config = self.model.saved_config(tied=self.model.saved_name(HEAD) not in self.schemes)
        settings = self._quantization_config()
        beside = {}
        if self.codec:
            config["quantization_config"] = settings
            beside = self.codec.beside(settings)
        self.shards.finish(PRIVATE_INDEX if settings.get("quant_method") == PRIVATE_METHOD else None)
        written = {name: json_bytes(value) for name, value in {"config.json": config, **beside}.items()}
        scales = folded_scales(self.model, folds or {})
        if scales is None or scales.folds:
            manifest = manifest.updated(folded_scales=True)
        written |= scales_files(scales)
        self.model.extra_files.copy_to(self.folder)
        if unused := self.model.unused_tensors():
            write_in_chunks(self.folder / UNUSED_TENSORS, unused)
        return complete_folder(self.folder, manifest, {**files, **written})

    def _quantization_config(self) -> dict[str, Any]:
        if self.codec is None:
            return {}
        patterns = self.codec in (own, compressed_tensors)
        quantized, ignored = loader_modules(self.model, self.schemes, patterns=patterns)
        settings = self.codec.describe(quantized, ignored, self.model.saved_name(EMBEDDING), self.fp8_cache)
        if not private_experts(self.model.outline).isdisjoint(quantized):
            settings["quant_method"] = PRIVATE_METHOD  # A server might otherwise pass over those experts.
        if self.codec is own and has_misread_nvfp4(self.model.outline, quantized):
            settings["quant_method"] = PRIVATE_METHOD  # No server was named, so transformers might get it.
        is_for_others = settings["quant_method"] != PRIVATE_METHOD and not self.model.address.decoder_only
        if patterns and is_for_others:
            settings |= self._loading_settings(quantized)
        return settings

    def _loading_settings(self, quantized: Mapping[str, Scheme]) -> dict[str, Any]:
        """Have transformers unpack the weights as it loads them, if the family's code needs that."""
        packed = {module for module, scheme in quantized.items() if is_packed(scheme)}
        if not packed or self.model.loads_packed(packed):
            return {}
        schemes = set(quantized.values())
        if len(schemes) == 1 and not any(scheme.activations for scheme in schemes):
            return {"dequantize": True}
        log.warning(
            "transformers cannot load this folder. It takes a %s model with packed weights only if all of "
            "them have one scheme, which rounds no activations.",
            self.model.outline.family,
        )
        return {}


def _read_copied(checkpoint: Checkpoint, name: str) -> torch.Tensor:
    """Only the outline's linears were checked against the format, so a quantized tower becomes floats."""
    weight = checkpoint[name]
    return weight if isinstance(weight, torch.Tensor) else dense(weight).to(checkpoint.dtype)


def _as_read(checkpoint: Checkpoint, name: str) -> Stored:
    """Return a lazy tensor in the dtype in which the checkpoint gives it."""
    stored = checkpoint.entry(name)
    if name in checkpoint.as_stored:
        return stored
    dtype = next(label for label, each in FLOATS.items() if each == checkpoint.dtype)
    return replace(stored, dtype=dtype, fetch=partial(checkpoint.tensor, name))


def update_folder(
    folder: Path, changes: Manifest | None = None, files: Mapping[str, bytes] | None = None
) -> Manifest:
    """Add or replace files and manifest fields in a finished folder that is not published yet.

    Return the new manifest. Nothing else may change the folder, since the manifest describes its files.
    """
    manifest = Manifest.model_validate(json.loads((folder / MANIFEST).read_bytes()))
    if changes:
        manifest = manifest.updated(**changes.data())
    return complete_folder(folder, manifest, files or {})


def check_carried_names(names: Collection[str]) -> None:
    """Refuse small files that would land outside a folder, or that a loader would take for its weights.

    The names may come from a GGUF that somebody else made.
    """
    for name in names:
        parts = name.split("/")
        is_plain = name.isprintable() and "\\" not in name and len(name.encode()) <= _LONGEST_NAME
        is_inside = not {"", ".", ".."} & set(parts)
        is_below_a_file = any(str(parent) in (*names, MANIFEST) for parent in PurePosixPath(name).parents)
        if not is_plain or not is_inside or is_below_a_file or parts[0].endswith(_WEIGHT_SUFFIXES):
            raise InputError(
                f"The model carries a file named {name!a}, which has no place in a model's folder. "
                "Use a copy of the model that you trust."
            )


def complete_folder(folder: Path, manifest: Manifest, files: Mapping[str, bytes]) -> Manifest:
    """Write these files, and then the manifest that lists all of the folder's files."""
    check_carried_names(files)
    for name, data in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)
    sealed = Manifest.model_validate(inventory.sealed(manifest.data(), folder))
    (folder / MANIFEST).write_bytes(sealed.encode())
    return sealed
