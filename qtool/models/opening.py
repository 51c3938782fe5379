"""Opening a checkpoint on qtool's own decoder or on transformers' modules, to quantize it or to run it."""

from collections.abc import Mapping
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

from qtool import hub
from qtool.errors import InputError, missing_extra
from qtool.hub.names import repo_name
from qtool.models.config_reader import UnsupportedSettingError
from qtool.models.families import OwnCodeError, check_viewable, is_native, is_viewed, warn_of_idle_code
from qtool.models.native import NativeModel, native_view
from qtool.models.pretrained import Address, Pretrained
from qtool.models.text_part import TextPart
from qtool.models.whole_checkpoint import stated_config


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
    """Open a model to quantize or convert it, without reading any of its weights.

    With `dequantize`, weights that another tool has quantized are read as floats. With `text_only`,
    towers for images and sound are left out.
    """
    stated = stated_config(path, params)
    find_text_part = partial(
        _find_text_part,
        path,
        params,
        adapter=adapter,
        trust_remote_code=trust_remote_code,
        dequantize=dequantize,
    )
    text_part = None
    if text_only and stated and not is_native(stated):
        text_part = find_text_part()
    if text_part:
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
    _require_transformers(lacking, stated)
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


def open_for_running(
    path: Path,
    dtype: torch.dtype | None = None,
    *,
    tokenizer: Path | None = None,
    params: Path | None = None,
    adapter: Path | None = None,
    trust_remote_code: bool = False,
    text_only: bool = False,
) -> Pretrained:
    """Open a model on qtool's own decoder if that can run it, in which case transformers is not imported."""
    stated = stated_config(path, params)
    if stated and is_viewed(stated):
        try:
            check_viewable(stated, trust_remote_code=trust_remote_code)
            view = NativeModel(
                path, dtype, tokenizer=tokenizer, params=params, adapter=adapter, text_only=text_only
            )
        except UnsupportedSettingError as error:
            _require_transformers(error.setting)
        except InputError:
            # transformers may run what the decoder cannot. If it cannot either, its own refusal follows.
            if find_spec("transformers") is None:
                raise
        else:
            if stated.get("auto_map"):
                warn_of_idle_code(stated["model_type"])
            return view
    return open_pretrained(
        path,
        dtype,
        tokenizer=tokenizer,
        params=params,
        adapter=adapter,
        trust_remote_code=trust_remote_code,
        text_only=text_only,
    )


def check_buildable(values: Mapping[str, Any], folder: Path, *, trust_remote_code: bool) -> None:
    """Refuse a model of a type that qtool's own decoder lacks, as far as its config.json alone shows."""
    if is_viewed(values) and find_spec("transformers") is None:  # It runs without transformers.
        return
    _require_transformers(f"the type {values['model_type']!r}")
    from qtool.models.transformers.building import build

    build(values, folder, dtype=torch.float32, trust_remote_code=trust_remote_code)


def _require_transformers(lacking: str, stated: Mapping[str, Any] | None = None) -> None:
    if find_spec("transformers") is None:
        purpose = f"A model with {lacking}, which qtool's own decoder lacks,"
        if stated and is_viewed(stated):
            purpose = f"Quantizing or converting a {stated['model_type']} model"
        raise missing_extra(purpose, "transformers", "transformers")


def _find_text_part(
    path: Path, params: Path | None, *, adapter: Path | None, trust_remote_code: bool, dequantize: bool
) -> TextPart | None:
    _require_transformers("towers of another family than Gemma 3")
    from qtool.models.transformers.text_only import find_text_part

    return find_text_part(
        path, params, adapter=adapter, trust_remote_code=trust_remote_code, dequantize=dequantize
    )


def open_output(folder: Path, source: Pretrained) -> Pretrained:
    """Open a folder that was written from `source`, in the way that `source` was opened."""
    if source.address.is_view:
        return NativeModel(folder, source.checkpoint.dtype)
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
    model: Pretrained
    if address.is_view and is_viewed(stated_config(path, address.params) or {}):
        model = NativeModel(
            path,
            address.dtype,
            params=address.params,
            adapter=address.adapter,
            rank=rank,
            dequantize=address.dequantize,
            text_only=address.text_only,
        )
    else:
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
    if address.is_view:
        model = native_view(model)
    return model.decoder_only() if address.decoder_only else model
