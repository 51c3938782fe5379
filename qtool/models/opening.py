"""Opening a checkpoint on qtool's own decoder if that knows its family, and else on transformers' modules."""

from collections.abc import Mapping
from functools import partial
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
from qtool.models.text_part import TextPart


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
    text_only: bool = False,
) -> Pretrained:
    """Open a model, without reading any of its weights.

    With `dequantize`, weights that another tool has quantized are read as floats. With `text_only`,
    towers for images and sound are left out.
    """
    stated = None if gguf.is_gguf(path) else weights.stated_config(path, params)
    find_text_part = partial(
        _find_text_part, path, params, trust_remote_code=trust_remote_code, dequantize=dequantize
    )
    text_part = None
    if text_only and stated and not is_native(stated):
        text_part = find_text_part()
    if text_part and not adapter:  # An adapter names the whole model's modules, and is refused below.
        stated = text_part.config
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
                text_only=text_only,
                text_part=text_part,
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
    if text_only and text_part is None and stated and is_native(stated):  # This may be a Gemma 3.
        text_part = find_text_part()
    from qtool.models.transformers.model import TransformersModel

    return TransformersModel(
        path,
        dtype,
        tokenizer=tokenizer,
        params=params,
        adapter=adapter,
        trust_remote_code=trust_remote_code,
        dequantize=dequantize,
        text_part=text_part,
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


def _find_text_part(
    path: Path, params: Path | None, *, trust_remote_code: bool, dequantize: bool
) -> TextPart | None:
    _require_transformers("towers of another family than Gemma 3")
    from qtool.models.transformers.text_only import find_text_part

    return find_text_part(path, params, trust_remote_code=trust_remote_code, dequantize=dequantize)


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
    model = open_pretrained(
        path,
        address.dtype,
        params=address.params,
        adapter=address.adapter,
        rank=rank,
        trust_remote_code=address.trust_remote_code,
        dequantize=address.dequantize,
        text_only=address.text_only,
    )
    return model.decoder_only() if address.decoder_only and isinstance(model, NativeModel) else model
