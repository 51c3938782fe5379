"""What `quantize` and `export` say as they end."""

import shlex
from dataclasses import asdict
from typing import Any

from qtool.api import Planned, Written
from qtool.api.results import worst_layers
from qtool.cli.console import console, table
from qtool.formats.manifest import layer_errors
from qtool.formats.names import COMPILED
from qtool.output import human_size


def describe_worst(manifest: dict[str, Any] | None) -> list[tuple[str, str]]:
    kind, found = layer_errors(manifest)[0].replace("_", " "), worst_layers(manifest).items()
    return [
        ("" if at else "worst layers", f"{name}, {kind} {error:.3g}")
        for at, (name, error) in enumerate(found)
    ]


def show(result: Planned | Written) -> None:
    path = {"path": str(result.path.absolute())}
    if isinstance(result, Planned):
        console.result(
            {"dry_run": True, **asdict(result), **path},
            f"Would write {result.path}, about {human_size(result.estimated_bytes)}.",
        )
        return
    name = f"./{result.path}" if str(result.path).startswith(("-", "~")) else str(result.path)
    summary = {
        "source_bytes": result.source_bytes,
        "bits_per_weight": round(result.bits_per_weight, 3),
        "block_bits_per_weight": round(result.block_bits_per_weight, 3),
        "worst_layers": result.worst_layers,
        "fallbacks": result.fallbacks,
        "next_command": shlex.join(["qtool", "generate", name, "--prompt", "Once upon a time"]),
    }
    rounded = result.manifest.get("fallbacks")
    rows = [
        ("size", f"{human_size(result.source_bytes)} before, {human_size(result.size_bytes)} after"),
        (
            "bits a weight",
            f"{result.bits_per_weight:.2f} in all, {result.block_bits_per_weight:.2f} in the blocks' linears",
        ),
        *describe_worst(result.manifest),
        (
            "fallbacks",
            f"{rounded} layers were rounded because their method could not solve them"
            if rounded
            else "; ".join(result.fallbacks) or "none",
        ),
        ("next", summary["next_command"]),
    ]
    verified = " Verified in a fresh process." if result.verification and result.format in COMPILED else ""
    console.note(f"Wrote {result.path}.{verified}\n" + table([("", *row) for row in rows]))
    fields = {name: getattr(result, name) for name in ("size_bytes", "format", "verification")}
    console.result({**path, **fields, "summary": summary, "manifest": result.manifest}, str(result.path))
