"""inspect."""

import json
from collections import Counter
from typing import Any

from qtool.api.model_request import ModelRequest
from qtool.cli import options as o
from qtool.cli.console import console, printable, table
from qtool.cli.summary import describe_recorded_kl, describe_worst
from qtool.system.output import human_size, size_on_disk


def inspect(model: o.Model = None, **options: Any) -> None:
    """Show what a checkpoint or an artifact is, without loading its weights or code."""
    from qtool.checkpoint.reader import dtype_name
    from qtool.formats.artifact import check_whole
    from qtool.runtime.loading import ArtifactModel

    request = ModelRequest(model, **options)
    _ = request.opened  # A model that will be refused is not downloaded.
    request.fetch_weights()
    opened = request.opened
    path = request.source.path
    manifest = opened.manifest or {}
    records = manifest.get("layers", {}).values()
    if isinstance(opened, ArtifactModel):
        check_whole(opened.artifact)
        kind, dtype, facts = str(opened.artifact.format), manifest.get("dtype"), manifest["artifact"]
        family, parameters = facts.get("family"), facts.get("parameters")
        schemes = facts.get("schemes") or Counter(layer["scheme"] for layer in records)
    else:
        found, facts = opened.pretrained, {}
        kind, dtype = found.checkpoint.format, dtype_name(found.checkpoint.dtype)
        family, parameters, schemes = found.describe().values()
    fields = {
        "path": str(path),
        "format": kind,
        "family": family,
        "parameters": parameters,
        "dtype": dtype,
        "max_seq_length": opened.max_seq_length,
    }
    size = size_on_disk(path)
    rows = {**fields, "size": human_size(size)}
    rows |= {key: manifest.get(key) for key in ("source", "revision", "adapter", "spec", "calibration")}
    rows |= {key: manifest.get(key) or None for key in ("fallbacks", "tensor_parallel")}
    rows |= {
        key: facts.get(key)
        for key in ("device", "platform", "cpu_paths", "cuda_arch", "executorch", "verified")
    }
    shown = [(k, v if isinstance(v, str) else json.dumps(v)) for k, v in rows.items() if v is not None]
    if kl := describe_recorded_kl(manifest):
        shown.append(("KL", kl))
    done = Counter(f"{layer['scheme']} ({layer['method']})" for layer in records) if kind != "hf" else None
    counts = done or (schemes if isinstance(schemes, dict) else {})
    shown += [("layers", f"{count} x {name}") for name, count in counts.items()]
    console.result(
        {**fields, "size_bytes": size, "schemes": schemes, "manifest": opened.manifest},
        printable(table([*shown, *describe_worst(manifest)])),
    )
