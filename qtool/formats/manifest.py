"""qtool.json: where a checkpoint or an artifact came from, and what was really done to it."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from qtool.errors import InputError
from qtool.system.text import decode_json

FORMAT_VERSION = 1
DEFAULT_MAX_KL = 1.0


@dataclass(frozen=True)
class AdapterRecord:
    """An adapter's name, and a digest of its settings and weights."""

    name: str
    sha256: str


def encode(fields: Mapping[str, Any]) -> bytes:
    manifest = {"format_version": FORMAT_VERSION, **fields}
    return (json.dumps(manifest, indent=2, allow_nan=False) + "\n").encode()


def decode(data: bytes, name: object) -> dict[str, Any]:
    manifest = decode_json(data, name)
    try:
        encode(manifest)
    except ValueError:
        raise InputError(f"{name} holds NaN or Infinity. Write it again from the original model.") from None
    version = manifest.get("format_version")
    if type(version) is not int or version < 1:
        raise InputError(f"{name} has no valid format_version. Write it again from the original model.")
    if version > FORMAT_VERSION:
        raise InputError(
            f"{name} has format version {version}, but this qtool reads only {FORMAT_VERSION}. Upgrade it."
        )
    if type(ranks := manifest.get("tensor_parallel", 1)) is not int or ranks < 1:
        raise InputError(f"'tensor_parallel' in {name} is malformed. Write it again from the original model.")
    layers = manifest.get("layers", {})
    if not isinstance(layers, dict) or not all(
        isinstance(layer, dict) and all(isinstance(layer.get(key), str) for key in ("method", "scheme"))
        for layer in layers.values()
    ):
        raise InputError(f"'layers' in {name} is malformed. Write it again from the original model.")
    if not isinstance(manifest.get("label") or "", str):
        raise InputError(f"'label' in {name} is malformed. Write it again from the original model.")
    return manifest


def layer_errors(manifest: Mapping[str, Any] | None) -> tuple[str, dict[str, float]]:
    """The most telling kind of error that the layers have on record, and each one's."""
    layers = (manifest or {}).get("layers", {})
    for kind in ("output_error", "weight_error"):
        found = {name: layer.get(kind) for name, layer in layers.items()}
        errors = {name: e for name, e in found.items() if type(e) in (int, float) and 0 <= e < 1e30}
        if 2 * len(errors) > len(layers):
            return kind, errors
    return "weight_error", {}


def recorded_kl(manifest: Mapping[str, Any] | None) -> float | None:
    """Return the KL from the original that was measured when the model was written, if there is one."""
    match manifest:
        case {"verification": {"kl": float(kl) | int(kl)}} if kl >= 0:
            return float(kl)
    return None


def merged_adapter(manifest: Mapping[str, Any] | None) -> AdapterRecord | None:
    """Return the adapter that was merged into the model when it was written, if there is one."""
    match manifest:
        case {"adapter": {"name": str(name), "sha256": str(sha256)}}:
            return AdapterRecord(name, sha256)
    return None


def describe_kl(kl: float) -> str:
    """Say in a few words what a mean KL from the original, in nats a token, means in use."""
    if kl < 0.01:
        return "practically the original"
    if kl < 0.1:
        return "close, as a good 4-bit model is"
    if kl < 0.3:
        return "a noticeable loss"
    if kl <= DEFAULT_MAX_KL:
        return "a heavy loss"
    return "a ruined model"
