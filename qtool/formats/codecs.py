"""The quantized folder formats. A codec is a module that converts to and from `QuantizedWeight`."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from torch import Tensor

from qtool.errors import InputError
from qtool.formats import awq, compressed_tensors, fp8, gpt_oss, gptq, mlx, modelopt, own
from qtool.formats.names import PRIVATE_METHOD
from qtool.formats.stored import Quantized, Stored
from qtool.numerics.weight import Weight
from qtool.spec import Scheme
from qtool.spec.constraints import FormatConstraints
from qtool.system.text import read_json


class Reader(Protocol):
    NAME: str
    """The format's name, which is also its `quant_method` in config.json."""

    def find(
        self, settings: Any, stored: dict[str, Stored], source: object
    ) -> tuple[dict[str, Quantized], bool]:
        """Return the quantized weights among a folder's tensors, and whether it has an FP8 cache's scales.

        `settings` is the quantization_config, and `source` is the file to blame for it. A reader may rename
        the other tensors in `stored` to the names that qtool uses.
        """


class Codec(Reader, Protocol):
    CONSTRAINTS: FormatConstraints

    def encode(self, name: str, weight: Weight) -> dict[str, Tensor]:
        """Return the tensors that store a weight, which is a float one or within `CONSTRAINTS`."""

    def describe(
        self, schemes: Mapping[str, Scheme], ignored: Sequence[str], embedding: str, fp8_cache: bool = False
    ) -> dict[str, Any]:
        """Return config.json's quantization_config.

        `schemes` has the quantized modules, `ignored` the linears that stay float, and `embedding` is the
        name of the embedding's module.
        """

    def beside(self, settings: Mapping[str, Any]) -> dict[str, Any]:
        """Return the JSON files, by name, in which the format repeats its quantization_config."""


CODECS: dict[str, Codec] = {
    compressed_tensors.NAME: compressed_tensors,
    gptq.NAME: gptq,
    awq.NAME: awq,
    modelopt.NAME: modelopt,
}

_OTHER_READERS: dict[str, Reader] = {fp8.NAME: fp8, gpt_oss.NAME: gpt_oss, mlx.NAME: mlx}

# Some tools keep their settings in a file beside config.json. Each such file implies a quant_method.
_SETTINGS_FILES = {
    gptq.SETTINGS_FILE: gptq.NAME,
    awq.SETTINGS_FILE: awq.NAME,
    modelopt.SETTINGS_FILE: modelopt.NAME,
}

_AUTO_ROUND_METHODS = ("auto-round", "auto_round", "intel/auto-round")
# Each of auto-round's packings is another tool's quant_method, with a checkpoint_format.
_AUTO_ROUND_PACKINGS = {
    "auto": (gptq.NAME, "gptq"),
    "gptq": (gptq.NAME, "gptq"),
    "auto_gptq": (gptq.NAME, "gptq"),
    "auto_round": (gptq.NAME, "gptq_v2"),
    "gptqmodel": (gptq.NAME, "gptq_v2"),
    "awq": (awq.NAME, ""),
    "auto_awq": (awq.NAME, ""),
}


class Identified(NamedTuple):
    reader: Reader
    settings: Any
    source: Path


def identify(config: Mapping[str, Any], folder: Path, packed: bool) -> Identified | None:
    """Find out how a checkpoint is quantized, if it is. `packed` says that some weight is not a float."""
    settings, source = _settings(config, folder, packed)
    if not settings:
        return None
    method = str(settings.get("quant_method", "")).lower() if isinstance(settings, dict) else ""
    if method in _AUTO_ROUND_METHODS:
        packing = _auto_round_packing(settings)
        method, layout = _AUTO_ROUND_PACKINGS.get(packing, (f"auto-round as {packing}", ""))
        settings = settings | {"checkpoint_format": layout}
    if method.startswith(f"{modelopt.NAME}_"):  # Some configs have a server's name, such as modelopt_fp4.
        method = modelopt.NAME
    if method == PRIVATE_METHOD:
        settings = settings | {"quant_method": compressed_tensors.NAME}
        return Identified(own if own.SCHEMES_KEY in settings else compressed_tensors, settings, source)
    reader = CODECS.get(method) or _OTHER_READERS.get(method)
    if reader is None:
        found = f"a checkpoint quantized by {method}" if method else "an unknown quantization"
        raise InputError(f"{source} describes {found}, which qtool cannot read. Use the float model.")
    return Identified(reader, settings, source)


def stated_settings(config: Mapping[str, Any]) -> Any:
    """Return a config's quantization settings. A model with towers may have them in its text_config."""
    if of_mlx := mlx.stated_settings(config):  # mlx-lm may have left the source's quantization_config.
        return of_mlx
    if config.get("quantization_config"):
        return config["quantization_config"]
    early = config.get("compression_config")  # Early versions of compressed-tensors use this key.
    if isinstance(early, dict):
        return early | {"quant_method": compressed_tensors.NAME}
    text_config = config.get("text_config")
    return text_config.get("quantization_config") if isinstance(text_config, dict) else None


def _settings(config: Mapping[str, Any], folder: Path, packed: bool) -> tuple[Any, Path]:
    """Return the quantization's settings, and the file to blame for them."""
    settings = stated_settings(config)
    source = folder / "config.json"
    if packed and isinstance(settings or {}, dict):
        for name, method in _SETTINGS_FILES.items():
            file = folder / name
            if file.is_file():
                merged = {"quant_method": method, **read_json(file), **(settings or {})}
                return merged, source if settings else file
    return settings, source


def _auto_round_packing(settings: Mapping[str, Any]) -> str:
    """Return how auto-round packed its weights. Early versions say so only through their backend."""
    if settings.get("packing_format"):
        return str(settings["packing_format"]).removeprefix("auto_round:")
    backend = str(settings.get("backend") or "auto")
    if "marlin" in backend and "gptq" not in backend:
        return backend
    for packing in ("gptqmodel", "awq", "gptq", "auto_round"):
        if packing in backend:
            return packing
    return backend
