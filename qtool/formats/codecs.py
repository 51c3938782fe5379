"""The quantized folder formats. Each is a module that goes to and from QuantizedWeight."""

from collections.abc import Mapping, Sequence
from importlib import import_module
from pathlib import Path
from typing import Any, Protocol

from torch import Tensor

from qtool.errors import InputError
from qtool.formats import awq, compressed_tensors, gptq, modelopt, names
from qtool.formats.stored import Quantized, Stored
from qtool.spec import Scheme
from qtool.spec.limits import Limits
from qtool.text import read_json
from qtool.weight import Weight


class Codec(Protocol):
    NAME: str
    LIMITS: Limits

    def find(
        self, settings: Any, stored: dict[str, Stored], source: object
    ) -> tuple[dict[str, Quantized], bool]:
        """The weights that these settings and headers describe, and whether there is an FP8 cache.

        It may rename others in `stored`.
        """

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
_FILES = {"quantize_config.json": gptq.NAME, "quant_config.json": awq.NAME, modelopt.FILE: modelopt.NAME}
_PACKINGS = {
    **dict.fromkeys(("auto", "gptq", "auto_gptq"), (gptq.NAME, "gptq")),
    **dict.fromkeys(("auto_round", "gptqmodel"), (gptq.NAME, "gptq_v2")),
    **dict.fromkeys(("awq", "auto_awq"), (awq.NAME, "")),
}


def identify(config: Mapping[str, Any], folder: Path, packed: bool) -> tuple[Codec, Any, Path] | None:
    """A quantized checkpoint's codec, its settings, and their file. `packed`: some weight is no float."""
    settings, source = config.get("quantization_config"), folder / "config.json"
    for name, method in _FILES.items():
        if packed and (folder / name).is_file() and isinstance(settings or {}, dict):
            beside = read_json(folder / name)
            settings, source = (
                {"quant_method": method, **beside, **(settings or {})},
                source if settings else folder / name,
            )
            break
    if not settings:
        return None
    method = str(settings.get("quant_method", "")).lower() if isinstance(settings, dict) else ""
    if method == "auto-round":  # it packs as one of the two, and names which
        packing = str(settings.get("packing_format") or "auto")
        method, layout = _PACKINGS.get(packing.removeprefix("auto_round:"), (f"auto-round as {packing}", ""))
        settings = settings | {"checkpoint_format": layout}
    if method == names.PRIVATE_METHOD:
        method = compressed_tensors.NAME
        settings = settings | {"quant_method": method}
    if method not in CODECS:
        found = f"a checkpoint quantized by {method}" if method else "an unknown quantization"
        raise InputError(f"{source} describes {found}, which qtool cannot read. Use the float model.")
    return CODECS[method], settings, source
