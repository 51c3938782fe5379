"""Opening a checkpoint on qtool's own decoder if that knows its family, and else on transformers' modules."""

from collections.abc import Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

from qtool import hub
from qtool.checkpoint import weights
from qtool.errors import InputError, missing_extra
from qtool.formats import gguf
from qtool.hub.names import repo_name
from qtool.models.config_reader import UnsupportedSettingError
from qtool.models.families import OwnCodeError, is_native
from qtool.models.native import NativeModel
from qtool.models.pretrained import Address, Pretrained


def open_pretrained(
    path: Path,
    dtype: torch.dtype | None = None,
    *,
    tokenizer: Path | None = None,
    params: Path | None = None,
    adapter: Path | None = None,
    rank: int = 0,
    trust_remote_code: bool = False,
    dequantize: bool = False,
) -> Pretrained:
    """Open a model, without reading any of its weights.

    With `dequantize`, weights that another tool has quantized are read as floats.
    """
    stated = None if gguf.is_gguf(path) else weights.stated_config(path, params)
    if stated is None or is_native(stated):
        try:
            return NativeModel(
                path,
                dtype,
                tokenizer=tokenizer,
                params=params,
                adapter=adapter,
                rank=rank,
                dequantize=dequantize,
            )
        except OwnCodeError:
            if not trust_remote_code:
                raise
            lacking = "code of its own"
        except UnsupportedSettingError as error:
            if stated is None:
                raise
            lacking = error.setting
    else:
        lacking = f"the type {stated['model_type']!r}"
    _require_transformers(lacking)
    from qtool.models.transformers.model import TransformersModel

    return TransformersModel(
        path,
        dtype,
        tokenizer=tokenizer,
        params=params,
        adapter=adapter,
        trust_remote_code=trust_remote_code,
        dequantize=dequantize,
    )


def check_buildable(values: Mapping[str, Any], folder: Path, *, trust_remote_code: bool) -> None:
    """Refuse a model of a type that qtool's own decoder lacks, as far as its config.json alone shows."""
    _require_transformers(f"the type {values['model_type']!r}")
    from qtool.models.transformers.building import build

    build(values, folder, dtype=torch.float32, trust_remote_code=trust_remote_code)


def _require_transformers(lacking: str) -> None:
    if find_spec("transformers") is None:
        purpose = f"A model with {lacking}, which qtool's own decoder lacks,"
        raise missing_extra(purpose, "transformers", "transformers")


def open_output(folder: Path, source: Pretrained) -> Pretrained:
    """Open a folder that was written from `source`, in the way that `source` was opened."""
    return open_pretrained(
        folder, source.checkpoint.dtype, trust_remote_code=source.address.trust_remote_code
    )


def open_address(address: Address, rank: int = 0) -> Pretrained:
    """Open another process's model. On a machine that lacks it, a Hub model is fetched by its commit."""
    path = address.path
    repo = path.parent.parent
    if not path.exists() and path.parent.name == "snapshots" and repo.name.startswith("models--"):
        path = hub.resolve(repo_name(repo), path.name).path
    if not path.exists():
        raise InputError(f"{path} does not exist on this rank's machine. Put the model there too.")
    return open_pretrained(
        path,
        address.dtype,
        params=address.params,
        adapter=address.adapter,
        rank=rank,
        trust_remote_code=address.trust_remote_code,
        dequantize=address.dequantize,
    )
