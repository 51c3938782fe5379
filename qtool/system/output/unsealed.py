"""Telling whether a file was edited, in a stored folder whose manifest has no checksums."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

_COPYING_SECONDS = 0.25  # A copy of a folder gives its files new times, in any order.


def seems_edited(file: Path, manifest_file: Path, manifest: Mapping[str, Any]) -> bool:
    """The manifest was written last, so a later file has changed since.

    The model card is the file that people edit most, and copying the folder would hide that. It follows from
    the manifest, so it is judged by its text.
    """
    if file.name == "README.md":
        return file.read_bytes() != _card(manifest).encode()
    return file.stat().st_mtime > manifest_file.stat().st_mtime + _COPYING_SECONDS


def _card(manifest: Mapping[str, Any]) -> str:
    """Return the one model card that folders without checksums were written with."""

    def quoted(key: str) -> str:
        return json.dumps(manifest.get(key)).replace("`", "\\u0060")

    format = manifest.get("format")
    base_model = f"base_model: {quoted('source')}\n" if manifest.get("revision") else ""
    keys = [key for key in ("source", "revision", "adapter", "spec", "calibration") if manifest.get(key)]
    facts = "".join(f"{key}: {quoted(key)}\n" for key in keys)
    return (
        f"---\n{base_model}library_name: transformers\ntags: [qtool, {format}]\n---\n\n"
        f"# A model in the {format} format\n\nqtool wrote it from:\n\n```yaml\n{facts}```\n\n"
        "The source's licence applies. `qtool.json` records what was done to each layer.\n"
    )
