"""A model's address as JSON data, which is how one rank names it to the others."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from qtool.checkpoint.reader import dtype_name
from qtool.formats.stored import FLOATS
from qtool.models.pretrained import Address


def dtype_named(name: str) -> torch.dtype:
    return {dtype_name(dtype): dtype for dtype in FLOATS.values()}[name]


def encode_address(address: Address) -> dict[str, Any]:
    return {
        "path": str(address.path),
        "dtype": dtype_name(address.dtype),
        "params": str(address.params) if address.params else None,
        "adapter": str(address.adapter) if address.adapter else None,
        "trust_remote_code": address.trust_remote_code,
        "dequantize": address.dequantize,
        "text_only": address.text_only,
        "decoder_only": address.decoder_only,
        "is_view": address.is_view,
    }


def decode_address(data: Mapping[str, Any]) -> Address:
    return Address(
        path=Path(data["path"]),
        dtype=dtype_named(data["dtype"]),
        params=Path(data["params"]) if data["params"] else None,
        adapter=Path(data["adapter"]) if data["adapter"] else None,
        trust_remote_code=data["trust_remote_code"],
        dequantize=data["dequantize"],
        text_only=data["text_only"],
        decoder_only=data["decoder_only"],
        is_view=data["is_view"],
    )
