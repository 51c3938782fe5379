"""Checkpoints that another tool has quantized, read as the floats that they mean.

Each quantized weight becomes one lazy float tensor, under the name that a float checkpoint has for it. The
rest of qtool then sees neither scales nor a quantization_config.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from qtool.checkpoint.dequantized import bitsandbytes, block_fp8, mxfp4
from qtool.checkpoint.dequantized.tensor import Dequantized, Found
from qtool.formats.codecs import stated_settings
from qtool.formats.stored import Stored, commonest_dtype

_STATED_DTYPES = {"float32": torch.float32, "float16": torch.float16, "bfloat16": torch.bfloat16}


@dataclass(frozen=True)
class Dequantization:
    """How a checkpoint's floats were made."""

    name: str
    """What the user is told that the checkpoint is, such as "block FP8"."""
    method: str
    """Its `quant_method`."""
    dtype: torch.dtype
    """The dtype of the model that was quantized."""
    sources: Mapping[str, tuple[Stored, ...]]
    """The stored tensors that make each float one."""
    dropped: tuple[Stored, ...]
    """The quantizer's tensors that belong to no weight, such as the scales of an FP8 cache."""
    may_be_rescaled: bool
    """Whether the quantizer may have folded channel scales into the weights."""

    @property
    def stored_tensors(self) -> list[Stored]:
        return [*(part for parts in self.sources.values() for part in parts), *self.dropped]


def find(
    config: Mapping[str, Any], tensors: Mapping[str, Stored], source: Path, *, keep_codes: bool = False
) -> Found | None:
    """Return the quantized weights, if they are of these kinds. `source` is the config's file.

    With `keep_codes`, weights that lie on one of qtool's grids are checked, and then left to their codec.
    """
    settings = stated_settings(config)
    if not isinstance(settings, dict):
        return None
    found = (
        block_fp8.find(settings, tensors, source)
        or mxfp4.find(settings, tensors, family=config.get("model_type"))
        or bitsandbytes.find(settings, tensors, family=config.get("model_type"))
    )
    if found is None or not found.weights or (keep_codes and found.has_grid):
        return None
    return found


def as_floats(
    found: Found, config: Mapping[str, Any], tensors: Mapping[str, Stored], dtype: torch.dtype | None
) -> tuple[dict[str, Stored], Dequantization]:
    """Return the float model's tensors. Weights are dequantized to `dtype`, or else to the model's own."""
    sources = {name: weight.parts for name, weight in found.weights.items()}
    used = {id(part) for parts in (*sources.values(), found.dropped) for part in parts}
    floats = {name: stored for name, stored in tensors.items() if id(stored) not in used}
    own_dtype = _stated_dtype(config) or commonest_dtype(floats.values())
    for name, weight in found.weights.items():
        floats[name] = Dequantized.of(name, weight, dtype or own_dtype)
    dequantization = Dequantization(
        name=found.name,
        method=found.method,
        dtype=own_dtype,
        sources=sources,
        dropped=found.dropped,
        may_be_rescaled=found.may_be_rescaled,
    )
    return floats, dequantization


def _stated_dtype(config: Mapping[str, Any]) -> torch.dtype | None:
    """Return None unless the config names a dtype in which a model can compute. Some name FP8's."""
    for section in (config, config.get("text_config")):
        if isinstance(section, dict):
            stated = str(section.get("dtype") or section.get("torch_dtype"))
            if stated in _STATED_DTYPES:
                return _STATED_DTYPES[stated]
    return None
