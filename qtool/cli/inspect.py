"""The command `inspect`."""

import json
from collections import Counter
from typing import Any, Unpack

from qtool.api.loading import ModelLoader
from qtool.api.model_request import ModelRequest
from qtool.api.options import FindOptions
from qtool.cli.console import console, printable, table
from qtool.cli.options import ModelArgument
from qtool.cli.summary import describe_recorded_kl, rounding_rows, worst_layer_rows
from qtool.formats.manifest import Manifest
from qtool.system.output import human_size, size_on_disk


def inspect(model: ModelArgument = None, **options: Unpack[FindOptions]) -> None:
    """Show what a checkpoint or an artifact is, without loading its weights or code.

    Examples:
      qtool inspect smollm2-135m
      qtool inspect model.so --json
    """
    from qtool.checkpoint.reader import dtype_name
    from qtool.formats.artifact import check_whole
    from qtool.formats.gguf import files_of
    from qtool.runtime.loading import ArtifactModel

    loader = ModelLoader(ModelRequest.of(model, {**options}))
    _ = loader.opened  # A model that will be refused is not downloaded.
    loader.fetch_weights()
    opened = loader.opened
    manifest = opened.manifest or Manifest()
    if isinstance(opened, ArtifactModel):
        check_whole(opened.artifact)
        facts = opened.artifact.facts
        format: str = opened.artifact.format
        dtype = manifest.dtype
        description: dict[str, Any] = {
            "family": facts.family,
            "parameters": facts.parameters,
            "schemes": facts.schemes or Counter(layer.scheme for layer in manifest.layers.values()),
        }
    else:
        format = opened.pretrained.checkpoint.format
        dtype = dtype_name(opened.pretrained.checkpoint.dtype)
        description = opened.pretrained.describe()
    fields = {
        "path": str(loader.source.path),
        "format": format,
        "family": description["family"],
        "parameters": description["parameters"],
        "dtype": dtype,
        "max_seq_length": opened.max_positions,
    }
    path = loader.source.path
    size = sum(map(size_on_disk, files_of(path) if format == "gguf" else [path]))
    schemes = description["schemes"]
    rows = [
        *_fact_rows({**fields, "size": human_size(size), **_recorded_facts(manifest)}),
        *_fact_rows({"KL": describe_recorded_kl(manifest)}),
        *rounding_rows(manifest),
        *_layer_rows(manifest, schemes, is_dequantized=format == "hf"),
        *worst_layer_rows(manifest),
    ]
    manifest_data = opened.manifest.data() if opened.manifest else None
    console.result(
        {**fields, "size_bytes": size, "schemes": schemes, "manifest": manifest_data}, printable(table(rows))
    )


def _recorded_facts(manifest: Manifest) -> dict[str, Any]:
    """Return the parts of the manifest that the table shows. Those that it lacks are None."""
    data = manifest.data()
    facts = {key: data.get(key) for key in ("source", "revision", "adapter", "spec", "calibration")}
    facts |= {key: data.get(key) or None for key in ("fallbacks", "tensor_parallel")}
    compiled = manifest.artifact.data() if manifest.artifact else {}
    for key in ("device", "platform", "cpu_paths", "cuda_arch", "executorch", "verified"):
        facts[key] = compiled.get(key)
    return facts


def _fact_rows(facts: dict[str, Any]) -> list[tuple[str, str]]:
    return [
        (name, value if isinstance(value, str) else json.dumps(value))
        for name, value in facts.items()
        if value is not None
    ]


def _layer_rows(
    manifest: Manifest, schemes: dict[str, int], *, is_dequantized: bool
) -> list[tuple[str, str]]:
    """Count the linears of each scheme, and of each method too where the manifest records them."""
    counts = schemes
    if manifest.layers and not is_dequantized:
        counts = Counter(f"{layer.scheme} ({layer.method})" for layer in manifest.layers.values())
    return [("layers", f"{count} x {name}") for name, count in counts.items()]
