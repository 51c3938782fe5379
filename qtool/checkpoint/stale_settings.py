"""Settings of a quantization that a config still has after its weights were turned back into floats."""

import logging
import re
from collections.abc import Mapping
from typing import Any

from qtool.formats.stored import FLOATS, Stored

log = logging.getLogger(__name__)

KEYS = ("quantization_config", "compression_config")

# These methods change how weights are stored, and nothing else. With BitNet, say, floats are not the model.
_STORAGE_ONLY = {
    "aqlm",
    "auto-round",
    "awq",
    "bitsandbytes",
    "bitsandbytes_4bit",
    "bitsandbytes_8bit",
    "compressed-tensors",
    "eetq",
    "fbgemm_fp8",
    "fp8",
    "gptq",
    "hqq",
    "intel/auto-round",
    "modelopt",
    "mxfp4",
    "quanto",
    "torchao",
}
# Quantizers give such names to the tensors that they add.
_QUANTIZER_TENSOR = re.compile(r"scale|zero|qweight|packed|absmax|quant_|codes|\.SCB$|\.W_q$|\._data$")


def without_stale_settings(config: Mapping[str, Any], tensors: Mapping[str, Stored]) -> dict[str, Any]:
    """Return the config, less the settings of a quantization that none of these tensors has."""
    result = dict(config)
    if any(_is_quantized(name, stored) for name, stored in tensors.items()):
        return result
    for key in KEYS:
        if _changes_only_storage(config.get(key)):
            log.warning("config.json has a %s, but the weights are plain floats, and are read as such.", key)
            del result[key]
    return result


def _is_quantized(name: str, stored: Stored) -> bool:
    return bool(_QUANTIZER_TENSOR.search(name)) or (name.endswith(".weight") and stored.dtype not in FLOATS)


def _changes_only_storage(settings: object) -> bool:
    if not isinstance(settings, dict) or settings.get("transform_config"):
        return False
    if settings.get("load_in_4bit") or settings.get("load_in_8bit"):  # Early configs name no method.
        return True
    return str(settings.get("quant_method")).lower() in _STORAGE_ONLY
