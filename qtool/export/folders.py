"""A checkpoint as a folder in a server's format, with every code as it was."""

import json
import logging
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from qtool import memory
from qtool.export.closeness import Tally
from qtool.export.sizes import Contents
from qtool.export.target import Settings, Target, Written
from qtool.formats.checkpoint import dtype_name
from qtool.formats.codecs import CODECS
from qtool.formats.compressed_tensors import KV_SCALES
from qtool.models.layout import branch_layouts
from qtool.models.pretrained import Pretrained
from qtool.models.saving import FolderWriter, shard_names, update_folder
from qtool.progress import Progress
from qtool.quantize.needs import Needs
from qtool.spec.limits import in_block
from qtool.weight import Weight, dense, row_chunks

log = logging.getLogger(__name__)

_LISTED = 200  # a tensor's bytes in its shard's header and in the index


def _floats(weight: Weight, dtype: torch.dtype) -> Tensor:
    values = torch.empty(weight.shape, dtype=dtype)
    for rows in row_chunks(weight.shape):
        values[rows] = dense(weight[rows])
    return values


def _card(record: Mapping[str, Any], format: str) -> bytes:
    """Names go in as JSON, with no mark that could end their block."""

    def quoted(value: object) -> str:
        return json.dumps(value).replace("`", "\\u0060")

    facts = {
        key: record[key]
        for key in ("source", "revision", "adapter", "spec", "calibration")
        if record.get(key)
    }
    base = f"base_model: {quoted(record['source'])}\n" if record.get("revision") else ""
    return (
        f"---\n{base}library_name: transformers\ntags: [qtool, {format}]\n---\n\n"
        f"# A model in the {format} format\n\nqtool wrote it from:\n\n```yaml\n"
        + "".join(f"{key}: {quoted(value)}\n" for key, value in facts.items())
        + "```\n\nThe source's licence applies. `qtool.json` records what was done to each layer.\n"
    ).encode()


def _warn(model: Pretrained, format: str, widened: list[str]) -> None:
    schemes = model.schemes
    if format == "hf" and (model.checkpoint.kv_cache or any(each.activations for each in schemes.values())):
        log.warning("The hf format rounds neither activations nor the cache, as the quantized model does.")
    if format != "hf" and widened:
        log.warning("This format's loaders want floats for %s, so it gets them.", " and ".join(widened))
    blocks = [scheme for module, scheme in schemes.items() if in_block(module)]
    if format == "gptq" and any(each.bits < 4 or each.ordered or not each.symmetric for each in blocks):
        log.warning("vLLM loads the GPTQ format only with 4 or 8 bits, no zero points and no g_idx order.")
    if format == "gptq" and not all(each.symmetric for each in blocks):
        log.warning("Zero points are written as gptq_v2. A loader that ignores that gives a wrong model.")
    groups = (layout.inward.rows for layout in branch_layouts(model.config))
    if format != "hf" and (mixed := next((g for g in groups if len(set(map(schemes.get, g))) > 1), None)):
        log.warning("vLLM fuses %s, so it will not load them in different schemes.", ", ".join(mixed))


def _write(
    model: Pretrained,
    record: Mapping[str, Any],
    folder: Path,
    format: str,
    progress: Progress,
    ranks: int = 1,
) -> tuple[dict[str, Any], float]:
    """Fill an empty folder. Returns its manifest, and how far its weights are from the model's."""
    codec, dtype, widened = CODECS.get(format), model.checkpoint.dtype, []
    shards = [
        [name for name in names if codec or not name.endswith(KV_SCALES)] for names in shard_names(model)
    ]
    parts = [model.part(rank, ranks) for rank in range(ranks)]
    writers = [
        FolderWriter(part, folder, codec, rank if ranks > 1 else None) for rank, part in enumerate(parts)
    ]
    steps = [(rank, names) for names in shards for rank in range(ranks if in_block(names[0]) else 1)]

    def read(part: Pretrained, name: str) -> Weight:
        weight, module = part.checkpoint[model.stored_name(name)], name.removesuffix(".weight")
        if isinstance(weight, Tensor) or (codec and codec.LIMITS.holds(module)):
            return weight
        widened.append(module)
        return _floats(weight, dtype)

    for done, (rank, names) in enumerate(steps):
        progress("Exporting", done, 2 * len(steps))
        writers[rank].write({name: read(parts[rank], name) for name in names})
        memory.release()
    _warn(model, format, widened)
    for writer in writers[1:]:
        writer.shards.finish()
    files = model.standard_files | {"README.md": _card(record, format)}
    written = writers[0].finish({**record, "tensor_parallel": ranks} if ranks > 1 else record, files)

    tally, results = Tally(), [Pretrained(folder, dtype, rank=rank).checkpoint for rank in range(ranks)]
    for done, (rank, names) in enumerate(steps, len(steps) + 1):
        for name in names:
            given = (parts[rank] if in_block(name) else model).checkpoint.chunks(model.stored_name(name))
            for pair in zip(given, results[rank].chunks(name), strict=True):
                tally.add(name, *pair)
        progress("Exporting", done, 2 * len(steps))
    scales = codec and codec.LIMITS.scales
    causes = [f"floats are {dtype_name(dtype)}"] * bool(widened) + [f"scales are {scales}"] * bool(scales)
    return written, tally.report(" and ".join(causes) or "it reads back otherwise")


class Folder(Target):
    folder = True

    def size(self, contents: Contents) -> int:
        codec, model = CODECS.get(self.name), contents.model

        def stored(module: str, weight: Weight) -> int:
            if isinstance(weight, Tensor) or not (codec and self.limits.holds(module)):
                return _LISTED + math.prod(weight.shape) * model.checkpoint.dtype.itemsize
            return 240 + sum(_LISTED + t.nbytes for t in codec.encode(f"{module}.weight", weight).values())

        files = model.tokenizer_files if self.is_checkpoint else model.standard_files
        return contents.tensors(stored) + sum(map(len, (files | model.licences).values())) + 3000

    def seconds(self, contents: Contents, settings: Settings) -> float:
        return 0 if self.is_checkpoint else 15 * contents.weights / 1e9

    def write(
        self,
        model: Pretrained,
        history: Mapping[str, Any],
        path: Path,
        settings: Settings,
        progress: Progress,
    ) -> Written:
        model.check_within(self.limits)
        record = {**history, "format": self.name}
        written, distance = _write(model, record, path, self.name, progress, settings.ranks)
        return written, {"distance_weights": distance}


class Own(Folder):
    """What `quantize` writes. The job has filled it already."""

    is_checkpoint = True

    def needs(self, contents: Contents, size: int, settings: Settings) -> Needs:
        return Needs()

    def write(
        self,
        model: Pretrained,
        history: Mapping[str, Any],
        path: Path,
        settings: Settings,
        progress: Progress,
    ) -> Written:
        return update_folder(path, history), None
