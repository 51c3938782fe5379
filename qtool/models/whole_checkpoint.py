"""A checkpoint as it is stored, with any towers, from which both views of a model are made."""

from pathlib import Path
from typing import Any

import torch

from qtool.checkpoint import weights
from qtool.checkpoint.reader import Checkpoint
from qtool.errors import InputError, option
from qtool.formats import gguf
from qtool.models.config_reader import UnsupportedSettingError
from qtool.models.families import is_viewed, read_config


def stated_config(path: Path, params: Path | None) -> dict[str, Any] | None:
    """Return a folder's or a GGUF's config.json, or None if there is only Meta's params.json, or nothing."""
    return gguf.stated_config(path) if gguf.is_gguf(path) else weights.stated_config(path, params)


def open_whole(
    path: Path, dtype: torch.dtype | None, *, params: Path | None, adapter: Path | None, dequantize: bool
) -> Checkpoint:
    """Open a checkpoint under its stored names. Only a model that qtool's decoder runs takes an adapter."""
    tied = adapter is not None and _ties_head(stated_config(path, params) or {})
    return Checkpoint(path, dtype, params, adapter, keep_names=True, dequantize=dequantize, tied=tied)


def _ties_head(stated: dict[str, Any]) -> bool:
    lacking = f"this {stated.get('model_type')} model"
    if is_viewed(stated):
        try:
            return read_config(stated).tied
        except UnsupportedSettingError as error:
            lacking = error.setting
    raise InputError(
        f"{option('adapter')} needs qtool's own decoder, which lacks {lacking}. "
        "Merge the adapter with PEFT's merge_and_unload, and name the result."
    )
