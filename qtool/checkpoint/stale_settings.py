"""Settings of a quantization that a config still has after its weights were turned back into floats."""

import logging
import re
from collections.abc import Mapping
from typing import Any

from qtool.checkpoint.config_keys import QUANTIZATION_KEYS
from qtool.formats.stored import FLOATS, Stored

log = logging.getLogger(__name__)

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
# Quantizers give such names to the tensors that they add. Float models have scales too, such as layer_scale.
_QUANTIZER_TENSOR = re.compile(
    r"(weight|\.input|\.activation|pre_quant)_(global_)?scale|scale_inv$|\.scales$|\.(k|v|kv)_scale$"
    r"|_quantizer\.|zero_point$|qzeros$|qweight$|_packed$|absmax$|quant_(map|state)"
    r"|\.codes$|\.SCB$|\.W_q$|\._data$"
)
_BYTE_CODES = ("I8", "U8")
_TABLES = ("I64", "BOOL")  # No quantizer stores codes so. Float models have such tables, as of positions.


def without_stale_settings(config: Mapping[str, Any], tensors: Mapping[str, Stored]) -> dict[str, Any]:
    """Return the config, less the settings of a quantization that none of these tensors has."""
    if any(holds_codes(stored) or _QUANTIZER_TENSOR.search(name) for name, stored in tensors.items()):
        return dict(config)
    return _without_storage_settings(config)


def without_settings(config: Mapping[str, Any]) -> dict[str, Any]:
    """Return the config, less the settings of any quantization."""
    result = {key: value for key, value in config.items() if key not in QUANTIZATION_KEYS}
    if isinstance(result.get("text_config"), dict):
        result["text_config"] = without_settings(result["text_config"])
    return result


def holds_codes(stored: Stored) -> bool:
    """Return whether a tensor is a weight that is not stored as floats, and not just a table of integers."""
    if stored.dtype in (*FLOATS, *_TABLES):
        return False
    if stored.name.endswith(("weight", "_packed")):
        return True
    # Fused experts have no "weight" in their names. Some models store a causal mask as bytes.
    is_narrow = stored.dtype in _BYTE_CODES or stored.dtype.startswith("F")
    return is_narrow and len(stored.shape) > 1 and not stored.name.endswith(("bias", "mask", "_extra_state"))


def _without_storage_settings(config: Mapping[str, Any]) -> dict[str, Any]:
    result = dict(config)
    if isinstance(result.get("text_config"), dict):
        result["text_config"] = _without_storage_settings(result["text_config"])
    for key in QUANTIZATION_KEYS:
        if _changes_only_storage(config.get(key)):
            log.warning("config.json has a %s, but the weights are plain floats, and are read as such.", key)
            del result[key]
    return result


def _changes_only_storage(settings: object) -> bool:
    if not isinstance(settings, dict) or settings.get("transform_config"):
        return False
    if settings.get("load_in_4bit") or settings.get("load_in_8bit"):  # Early configs name no method.
        return True
    return str(settings.get("quant_method")).lower() in _STORAGE_ONLY
