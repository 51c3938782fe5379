"""inspect."""

import json
from collections import Counter

from qtool.cli import options as o
from qtool.cli.console import console, table
from qtool.cli.request import Request
from qtool.output import human_size, size_on_disk


def inspect(
    model: o.Model = None,
    revision: o.Revision = None,
    token: o.Token = None,
    params_path: o.ParamsPath = None,
) -> None:
    """Show what a checkpoint or an artifact is, without loading its weights or code."""
    from qtool.formats.checkpoint import dtype_name
    from qtool.runtime.loading import ArtifactModel

    request = Request(model, revision, token, params=params_path)
    opened = request.open()
    manifest = opened.manifest or {}
    if isinstance(opened, ArtifactModel):
        kind, dtype = str(opened.artifact.format), manifest.get("dtype")
    else:
        checkpoint = opened.pretrained.checkpoint
        kind = checkpoint.format
        dtype = dtype_name(checkpoint.dtype)
    size = size_on_disk(request.source.path)
    fields = {
        "path": str(request.source.path),
        "format": kind,
        "dtype": dtype,
        "max_seq_length": opened.max_seq_length,
    }
    rows = [*fields.items(), ("size", human_size(size))]
    rows += [
        (key, manifest[key])
        for key in ("source", "revision", "fallbacks", "tensor_parallel")
        if manifest.get(key)
    ]
    rows += [(key, json.dumps(manifest[key])) for key in ("spec", "calibration") if manifest.get(key)]
    layers = Counter(
        f"{layer['scheme']} ({layer['method']})" for layer in manifest.get("layers", {}).values()
    )
    rows += [("layers", f"{count} x {name}") for name, count in layers.items()]
    console.result({**fields, "size_bytes": size, "manifest": opened.manifest}, table(rows))
