"""The quantized folder formats. Each is a module that goes to and from QuantizedWeight."""

from collections.abc import Mapping, Sequence
from importlib import import_module
from pathlib import Path
from typing import Any, Protocol

from torch import Tensor

from qtool.errors import InputError
from qtool.formats import awq, compressed_tensors, fp8, gptq, modelopt, names
from qtool.formats.stored import Quantized, Stored
from qtool.numerics.weight import Weight
from qtool.spec import Scheme
from qtool.spec.constraints import FormatConstraints
from qtool.system.text import read_json


class Reader(Protocol):
    NAME: str

    def find(
        self, settings: Any, stored: dict[str, Stored], source: object
    ) -> tuple[dict[str, Quantized], bool]:
        """The weights that these settings and headers describe, and whether there is an FP8 cache.

        It may rename others in `stored`.
        """


class Codec(Reader, Protocol):
    CONSTRAINTS: FormatConstraints

    def encode(self, name: str, weight: Weight) -> dict[str, Tensor]: ...

    def describe(
        self, schemes: Mapping[str, Scheme], ignored: Sequence[str], embedding: str, kv_cache: bool = False
    ) -> dict[str, Any]:
        """config.json's quantization_config, for modules with these schemes and linears that stay float."""

    def beside(self, settings: Mapping[str, Any]) -> dict[str, Any]:
        """The JSON files that repeat it, by name."""


CODECS: dict[str, Codec] = {
    name: import_module(f"qtool.formats.{name.replace('-', '_')}") for name in names.CODECS
}
_READERS: dict[str, Reader] = {**CODECS, fp8.NAME: fp8}
_FILES = {"quantize_config.json": gptq.NAME, "quant_config.json": awq.NAME, modelopt.FILE: modelopt.NAME}
_PACKINGS = {
    **dict.fromkeys(("auto", "gptq", "auto_gptq"), (gptq.NAME, "gptq")),
    **dict.fromkeys(("auto_round", "gptqmodel"), (gptq.NAME, "gptq_v2")),
    **dict.fromkeys(("awq", "auto_awq"), (awq.NAME, "")),
}


def _auto_round_packing(settings: Mapping[str, Any]) -> str:
    """auto-round packs as the GPTQ or the AWQ format. Early versions say which only through their backend."""
    if settings.get("packing_format"):
        return str(settings["packing_format"]).removeprefix("auto_round:")
    backend = str(settings.get("backend") or "auto")
    if "marlin" in backend and "gptq" not in backend:
        return backend
    for packing in ("gptqmodel", "awq", "gptq", "auto_round"):
        if packing in backend:
            return packing
    return backend


def _settings(config: Mapping[str, Any], folder: Path, packed: bool) -> tuple[Any, Path]:
    """The quantization's settings, from config.json or the file beside it, and the file to blame for them."""
    settings = config.get("quantization_config")
    source = folder / "config.json"
    early = config.get("compression_config")  # Early versions of compressed-tensors use this key.
    if not settings and isinstance(early, dict):
        settings = early | {"quant_method": compressed_tensors.NAME}
    for name, method in _FILES.items():
        if packed and (folder / name).is_file() and isinstance(settings or {}, dict):
            merged = {"quant_method": method, **read_json(folder / name), **(settings or {})}
            return merged, source if settings else folder / name
    return settings, source


def identify(config: Mapping[str, Any], folder: Path, packed: bool) -> tuple[Reader, Any, Path] | None:
    """A quantized checkpoint's reader, its settings, and their file. `packed`: some weight is no float."""
    settings, source = _settings(config, folder, packed)
    if not settings:
        return None
    method = str(settings.get("quant_method", "")).lower() if isinstance(settings, dict) else ""
    if method in ("auto-round", "auto_round", "intel/auto-round"):
        packing = _auto_round_packing(settings)
        method, layout = _PACKINGS.get(packing, (f"auto-round as {packing}", ""))
        settings = settings | {"checkpoint_format": layout}
    if method == names.PRIVATE_METHOD:
        method = compressed_tensors.NAME
        settings = settings | {"quant_method": method}
    if method not in _READERS:
        found = f"a checkpoint quantized by {method}" if method else "an unknown quantization"
        raise InputError(f"{source} describes {found}, which qtool cannot read. Use the float model.")
    return _READERS[method], settings, source
