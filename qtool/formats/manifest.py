"""qtool.json: where a checkpoint or an artifact came from, and what was really done to it."""

import json
from collections.abc import Mapping
from typing import Any

from qtool.errors import InputError
from qtool.text import decode_json

FORMAT_VERSION = 1


def encode(fields: Mapping[str, Any]) -> bytes:
    manifest = {"format_version": FORMAT_VERSION, **fields}
    return (json.dumps(manifest, indent=2, allow_nan=False) + "\n").encode()


def decode(data: bytes, name: object) -> dict[str, Any]:
    manifest = decode_json(data, name)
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
        isinstance(layer, dict) and {"method", "scheme"} <= layer.keys() for layer in layers.values()
    ):
        raise InputError(f"'layers' in {name} is malformed. Write it again from the original model.")
    return manifest
