"""What `quantize` and `export` say as they end."""

import shlex
from dataclasses import asdict
from typing import Any

from qtool.api import Planned, Written
from qtool.api.results import worst_layers
from qtool.cli.console import console, table
from qtool.formats.manifest import describe_kl, layer_errors, recorded_kl
from qtool.formats.names import COMPILED
from qtool.system.output import human_size


def describe_worst(manifest: dict[str, Any] | None) -> list[tuple[str, str]]:
    kind, found = layer_errors(manifest)[0].replace("_", " "), worst_layers(manifest).items()
    return [
        ("" if at else "worst layers", f"{name}, {kind} {error:.3g}")
        for at, (name, error) in enumerate(found)
    ]


def describe_recorded_kl(manifest: dict[str, Any]) -> str | None:
    kl = recorded_kl(manifest)
    if kl is None:
        return None
    figure = f"about {kl:.3g}" if manifest["verification"].get("estimated") else f"{kl:.3g}"
    return f"{figure} from the original: {describe_kl(kl)}"


def show(result: Planned | Written) -> None:
    if isinstance(result, Planned):
        console.result(
            {"dry_run": True, **asdict(result), "path": str(result.path.absolute())},
            f"Would write {result.path}, about {human_size(result.estimated_bytes)}.",
        )
        return
    has_run = result.format in COMPILED and result.manifest["artifact"]["verified"]
    verified = " Verified in a fresh process." if has_run else ""
    console.note(f"Wrote {result.path}.{verified}\n" + table([("", *row) for row in _rows(result)]))
    fields = {
        "path": str(result.path.absolute()),
        "size_bytes": result.size_bytes,
        "format": result.format,
        "consumer": result.consumer,
        "verification": result.verification,
        "summary": {
            "source_bytes": result.source_bytes,
            "bits_per_weight": round(result.bits_per_weight, 3),
            "block_bits_per_weight": round(result.block_bits_per_weight, 3),
            "worst_layers": result.worst_layers,
            "fallbacks": result.fallbacks,
            "next_command": _next_command(result),
            "serve_command": result.serve_command,
        },
        "manifest": result.manifest,
    }
    console.result(fields, str(result.path))


def _rows(result: Written) -> list[tuple[str, str]]:
    bits = f"{result.bits_per_weight:.2f} in all, {result.block_bits_per_weight:.2f} in the blocks' linears"
    rows = [
        ("size", f"{human_size(result.source_bytes)} before, {human_size(result.size_bytes)} after"),
        ("bits a weight", bits),
        ("KL", _describe_distance(result)),
        *describe_worst(result.manifest),
        ("fallbacks", _describe_fallbacks(result)),
        ("next", _next_command(result)),
    ]
    if result.serve_command:
        rows.append(("serve", result.serve_command))
    return rows


def _describe_distance(result: Written) -> str:
    if recorded := describe_recorded_kl(result.manifest):
        return recorded
    if "verification" in result.manifest:
        return "unknown, since the source was quantized already. 'qtool eval --reference' measures it"
    return "not measured, because of --no-verify"


def _describe_fallbacks(result: Written) -> str:
    rounded = result.manifest.get("fallbacks")
    if rounded:
        return f"{rounded} layers were rounded because their method could not solve them"
    return "; ".join(result.fallbacks) or "none"


def _next_command(result: Written) -> str:
    name = f"./{result.path}" if str(result.path).startswith(("-", "~")) else str(result.path)
    if result.is_chat_model:
        return shlex.join(["qtool", "generate", name, "--chat", "--prompt", "What is the capital of France?"])
    return shlex.join(["qtool", "generate", name, "--prompt", "Once upon a time"])
