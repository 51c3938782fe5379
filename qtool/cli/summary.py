"""What `quantize` and `export` say as they end."""

import shlex
from dataclasses import asdict

from qtool.api import Planned, Written
from qtool.cli.console import console, table
from qtool.formats.expert_tokens import describe_expert_tokens
from qtool.formats.manifest import Manifest, describe_kl, describe_left_float
from qtool.system.output import human_size


def show(result: Planned | Written) -> None:
    if isinstance(result, Planned):
        _show_planned(result)
    else:
        _show_written(result)


def worst_layer_rows(manifest: Manifest) -> list[tuple[str, str]]:
    """Return a table's rows for the linears with the largest errors. Only the first row has a heading."""
    kind, _ = manifest.layer_errors()
    rows: list[tuple[str, str]] = []
    for module, error in manifest.worst_layers().items():
        heading = "" if rows else "worst layers"
        rows.append((heading, f"{module}, {kind.replace('_', ' ')} {error:.3g}"))
    return rows


def describe_recorded_kl(manifest: Manifest) -> str | None:
    if manifest.kl is None:
        return None
    return f"{manifest.kl_figure()} from {manifest.kl_reference}: {describe_kl(manifest.kl)}"


def rounding_rows(manifest: Manifest) -> list[tuple[str, str]]:
    """Return a table's row that says how another tool had rounded the weights, if one had."""
    first = manifest.source_quantization
    if first is None:
        return []
    if manifest.layers:
        return [("rounded", f"twice: to {first} in the source, and again by qtool")]
    return [("rounded", f"once: to {first} in the source, whose values it holds as floats")]


def _show_planned(result: Planned) -> None:
    console.result(
        {"dry_run": True, **asdict(result), "path": str(result.path.absolute())},
        f"Would write {result.path}, about {human_size(result.estimated_bytes)}.",
    )


def _show_written(result: Written) -> None:
    manifest = Manifest.model_validate(result.manifest)
    headline = f"Wrote {result.path} and {result.header}." if result.header else f"Wrote {result.path}."
    if manifest.artifact and manifest.artifact.verified:
        headline += " Verified in a fresh process."
    indented_rows = [("", *row) for row in _rows(result, manifest)]
    console.note(f"{headline}\n{table(indented_rows)}")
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
    if result.header:
        fields["header"] = str(result.header.absolute())
    console.result(fields, str(result.path))


def _rows(result: Written, manifest: Manifest) -> list[tuple[str, str]]:
    bits = f"{result.bits_per_weight:.2f} in all, {result.block_bits_per_weight:.2f} in the blocks' linears"
    rows = [
        ("size", f"{human_size(result.source_bytes)} before, {human_size(result.size_bytes)} after"),
        ("bits a weight", bits),
        ("KL", describe_recorded_kl(manifest) or _why_kl_is_unknown(manifest)),
        *rounding_rows(manifest),
        *worst_layer_rows(manifest),
        *_left_float_rows(manifest),
        *_expert_rows(manifest),
        ("fallbacks", _describe_fallbacks(result, manifest)),
        ("next", _next_command(result)),
    ]
    if result.serve_command:
        rows.append(("serve", result.serve_command))
    return rows


def _left_float_rows(manifest: Manifest) -> list[tuple[str, str]]:
    lines = describe_left_float(manifest.left_float)
    return [("" if index else "left float", line) for index, line in enumerate(lines)]


def _expert_rows(manifest: Manifest) -> list[tuple[str, str]]:
    words = describe_expert_tokens(manifest)
    return [("experts", words)] if words else []


def _why_kl_is_unknown(manifest: Manifest) -> str:
    if manifest.verification:
        return "unknown, since the source was quantized already. 'qtool eval --reference' measures it"
    return "not measured, because of --no-verify"


def _describe_fallbacks(result: Written, manifest: Manifest) -> str:
    if manifest.fallbacks:
        return f"{manifest.fallbacks} layers were rounded because their method could not solve them"
    return "; ".join(result.fallbacks) or "none"


def _next_command(result: Written) -> str:
    name = str(result.path)
    if name.startswith(("-", "~")):  # The name would otherwise be read as a flag or a home folder.
        name = f"./{name}"
    words = ["qtool", "generate", name]
    if result.runs_own_code:
        words.append("--trust-remote-code")
    if result.is_chat_model:
        return shlex.join([*words, "--chat", "--prompt", "What is the capital of France?"])
    return shlex.join([*words, "--prompt", "Once upon a time"])
