"""Applying an adapter to a checkpoint as it is opened. Each tensor is changed only when it is read."""

import logging
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from qtool.checkpoint.adapter import blocks, rescaled
from qtool.checkpoint.adapter.merging import Adapter
from qtool.errors import InputError, option
from qtool.formats.manifest import Manifest
from qtool.formats.stored import FLOATS, Quantized, Stored

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Base:
    """The model that an adapter is merged into, and also the result."""

    path: Path
    config: dict[str, Any]
    manifest: Manifest | None
    floats: dict[str, Stored]
    quantized: dict[str, Quantized]
    quantized_elsewhere: bool


def check_mergeable(base: Base, adapter: Adapter) -> None:
    if base.manifest is None:
        return
    ranks = base.manifest.tensor_parallel
    if ranks > 1:
        raise InputError(
            f"{base.path} is split for {ranks} ranks. Give {option('adapter')} the original model."
        )
    merged = base.manifest.adapter
    if merged and merged.sha256 == adapter.record().sha256:
        raise InputError(
            f"{base.path} has the adapter {merged.name} merged in already. Leave out {option('adapter')}."
        )


def into_whole_model(base: Base, adapter: Adapter, *, tied: bool) -> Base:
    """Merge into a float model whose tensors have their stored names."""
    if base.quantized:
        raise rescaled.needs_floats(base.path)
    rescaled.check_unchanged(adapter, base.path, base.manifest, quantized=base.quantized_elsewhere)
    if adapter.settings.config.layer_replication:
        raise blocks.refusal(adapter.settings)
    changed, config_changes = adapter.merge_whole_model(base.floats, base.config, tied=tied)
    return replace(base, config=base.config | config_changes, floats=base.floats | changed)


def into_decoder(base: Base, adapter: Adapter, dtype: torch.dtype) -> Base:
    """Merge into a model whose tensors have the decoder's names.

    A quantized weight that the adapter changes becomes a float one, in `dtype`. The adapter was trained on
    the original model, so any folded channel scales are taken out before the merge, and put back after it.
    """
    manifest = base.manifest
    was_quantized = bool(base.quantized) or base.quantized_elsewhere
    factors = rescaled.factors_for(adapter, base.path, manifest, quantized=was_quantized)
    floats, config = blocks.replicated(base.floats, base.config, adapter.settings)
    dtype_label = next(name for name, each in FLOATS.items() if each == dtype)
    dequantized = {
        name: rescaled.dequantized(each, name, dtype_label) for name, each in base.quantized.items()
    }
    originals = {
        name: rescaled.unfolded(each, factors.get(name)) for name, each in (floats | dequantized).items()
    }
    was_tied = bool(manifest and manifest.source_tied)
    changed, config_changes = adapter.merge(originals, config, was_tied=was_tied)
    floats = floats | {name: rescaled.folded(each, factors.get(name)) for name, each in changed.items()}
    widened = changed.keys() & base.quantized.keys()
    if widened:
        log.warning(
            "The adapter changes %d quantized weights, which are kept as floats. For a smaller model, "
            "name the float one, with %s and %s.",
            len(widened),
            option("adapter"),
            option("quant"),
        )
    if widened and manifest:
        kept = {module: each for module, each in manifest.layers.items() if f"{module}.weight" not in widened}
        manifest = manifest.updated(layers=kept)
    return replace(
        base,
        config=config | config_changes,
        manifest=manifest,
        floats=floats,
        quantized={name: each for name, each in base.quantized.items() if name not in widened},
    )
