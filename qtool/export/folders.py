"""A checkpoint as a folder in a server's format, with every code as it was."""

import json
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from qtool.export.closeness import Tally
from qtool.formats.checkpoint import dtype_name
from qtool.formats.codecs import CODECS
from qtool.formats.compressed_tensors import KV_SCALES
from qtool.models.layout import branch_layouts
from qtool.models.pretrained import Pretrained
from qtool.models.saving import FolderWriter, shard_names
from qtool.progress import Progress
from qtool.tokenizers.standard import standard_files
from qtool.weight import Weight, dense, row_chunks

log = logging.getLogger(__name__)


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
    blocks = [scheme for module, scheme in schemes.items() if ".layers." in module]
    if format == "gptq" and any(each.bits < 4 or each.ordered or not each.symmetric for each in blocks):
        log.warning("vLLM loads the GPTQ format only with 4 or 8 bits, no zero points and no g_idx order.")
    if format == "gptq" and not all(each.symmetric for each in blocks):
        log.warning("Zero points are written as gptq_v2. A loader that ignores that gives a wrong model.")
    groups = (layout.inward.rows for layout in branch_layouts(model.config))
    if format != "hf" and (mixed := next((g for g in groups if len(set(map(schemes.get, g))) > 1), None)):
        log.warning("vLLM fuses %s, so it will not load them in different schemes.", ", ".join(mixed))


def write(
    model: Pretrained, record: Mapping[str, Any], folder: Path, format: str, progress: Progress
) -> tuple[dict[str, Any], float]:
    """Fill an empty folder. Returns its manifest, and how far its weights are from the model's."""
    codec, dtype = CODECS.get(format), model.checkpoint.dtype
    writer, widened = FolderWriter(model, folder, codec), []
    shards = [
        [name for name in names if codec or not name.endswith(KV_SCALES)] for names in shard_names(model)
    ]
    for done, names in enumerate(shards):
        progress("Exporting", done, 2 * len(shards))
        weights = {name: model.checkpoint[model.stored_name(name)] for name in names}
        for name in names:
            module = name.removesuffix(".weight")
            if not isinstance(weights[name], Tensor) and not (codec and codec.LIMITS.holds(module)):
                weights[name] = _floats(weights[name], dtype)
                widened.append(module)
        writer.write(weights)
    _warn(model, format, widened)
    files = standard_files(model.tokenizer_files, model.tokenizer) | {"README.md": _card(record, format)}
    written = writer.finish(record, files)

    tally, result = Tally(), Pretrained(folder, dtype)
    for done, names in enumerate(shards, len(shards) + 1):
        for name in names:
            tally.add(name, model.checkpoint[model.stored_name(name)], result.checkpoint[name])
        progress("Exporting", done, 2 * len(shards))
    scales = codec and codec.LIMITS.scales
    causes = [f"floats are {dtype_name(dtype)}"] * bool(widened) + [f"scales are {scales}"] * bool(scales)
    return written, tally.report(" and ".join(causes) or "it reads back otherwise")
