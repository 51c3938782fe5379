"""Each model family is a function from config.json to a DecoderConfig, with transformers' defaults.

qtool's decoder quantizes and runs the `FAMILIES`. It only runs the `VIEWED_FAMILIES`, which are quantized on
transformers' modules.
"""

import logging
from collections.abc import Mapping
from typing import Any

from qtool.errors import InputError, option
from qtool.models.config import DecoderConfig
from qtool.models.config_reader import ConfigReader, UnsupportedSettingError
from qtool.models.families.gemma import gemma2, gemma3_text
from qtool.models.families.gemma4 import GEMMA4, GEMMA4_UNIFIED
from qtool.models.families.glm4 import GLM4
from qtool.models.families.glm4_moe import GLM4_MOE
from qtool.models.families.gpt_oss import GPT_OSS
from qtool.models.families.granitemoe import GRANITEMOE
from qtool.models.families.lfm2 import LFM2
from qtool.models.families.llamas import granite, llama, ministral, mistral, smollm3
from qtool.models.families.ministral3 import MINISTRAL3
from qtool.models.families.mixtral import MIXTRAL
from qtool.models.families.olmo3 import OLMO3
from qtool.models.families.phi import phi3
from qtool.models.families.qwen import qwen2, qwen3
from qtool.models.families.qwen3_5 import QWEN3_5, QWEN3_5_MOE
from qtool.models.families.qwen3_moe import QWEN3_MOE
from qtool.models.families.viewed import ViewedFamily
from qtool.models.families.wrappers import WRAPPERS, text_config_of
from qtool.models.rope_spellings import reconciled

log = logging.getLogger(__name__)

FAMILIES = {
    family.__name__: family
    for family in (llama, mistral, ministral, qwen2, qwen3, gemma2, gemma3_text, phi3, granite, smollm3)
}
VIEWED_FAMILIES = {
    "granitemoe": GRANITEMOE,
    "qwen3_moe": QWEN3_MOE,
    "mixtral": MIXTRAL,
    "gpt_oss": GPT_OSS,
    "glm4_moe": GLM4_MOE,
    "qwen3_5_text": QWEN3_5,
    "qwen3_5_moe_text": QWEN3_5_MOE,
    "lfm2": LFM2,
    "gemma4_text": GEMMA4,
    "gemma4_unified_text": GEMMA4_UNIFIED,
    "ministral3": MINISTRAL3,
    "olmo3": OLMO3,
    "glm4": GLM4,
}
_WRAPPED_MISTRAL = ViewedFamily(mistral, "MistralForCausalLM")

# Microsoft's Phi repositories still name the code that has since become transformers' own.
_UPSTREAMED = {"phi3": ("configuration_phi3.Phi3Config", "modeling_phi3.Phi3ForCausalLM")}


class OwnCodeError(InputError):
    """A model needs its own code, and the user has not allowed that to run."""


def is_native(values: Mapping[str, Any]) -> bool:
    """Tell whether a config.json is for qtool's own decoder, which refuses one that names no type."""
    family = values.get("model_type")
    return not isinstance(family, str) or family in FAMILIES or family == "gemma3"


def is_viewed(values: Mapping[str, Any]) -> bool:
    """Tell whether a config.json is of a type that qtool's decoder runs, but does not quantize."""
    family = values.get("model_type")
    return isinstance(family, str) and (family in VIEWED_FAMILIES or family in WRAPPERS)


def viewed_family(values: Mapping[str, Any]) -> ViewedFamily:
    """Return the family of the text model, for a config.json that `is_viewed`."""
    family = text_config_of(values)["model_type"]
    return _WRAPPED_MISTRAL if family == "mistral" else VIEWED_FAMILIES[family]


def check_viewable(values: Mapping[str, Any], *, trust_remote_code: bool) -> None:
    """Refuse a model that qtool's decoder lacks by its type, or because its own code is to run."""
    if values.get("auto_map") and trust_remote_code:
        raise UnsupportedSettingError("code of its own", f"Leave out {option('trust_remote_code', True)}.")
    if not is_native(values) and not is_viewed(values):
        raise UnsupportedSettingError(f"the type {values['model_type']!r}", "Use another model.")


def read_config(values: Mapping[str, Any]) -> DecoderConfig:
    if is_viewed(values):
        return viewed_family(values).read(ConfigReader(reconciled(text_config_of(values))))
    _check_known(values.get("model_type"))
    return FAMILIES[values["model_type"]](ConfigReader(reconciled(values)))


def check_architecture(values: Mapping[str, Any]) -> None:
    """Refuse a config.json that describes a model of no family, before its tensors cause a worse message."""
    family = values.get("model_type")
    if family != "gemma3":  # Its text model is a gemma3_text.
        _check_known(family)
    classes = ConfigReader(values).section("auto_map").values
    loader = "AutoModelForCausalLM" if "AutoModelForCausalLM" in classes else "AutoModel"
    for key in (loader, "AutoConfig"):
        code = classes.get(key)
        class_name = str(code).rpartition("--")[2]  # Code in another repository is named REPOSITORY--CLASS.
        if code and class_name not in _UPSTREAMED.get(str(family), ()):
            raise OwnCodeError(
                f"auto_map in config.json names the model's own code, {code}, which could do anything. "
                f"If you have read it or trust its authors, pass {option('trust_remote_code', True)}. "
                f"If it computes what transformers' {family} does, delete auto_map from config.json."
            )
    if classes.get(loader):
        log.warning(
            "auto_map in config.json names %s, which is not run. The model is read as transformers' own %s, "
            "so any edit to that code is left out.",
            classes[loader],
            family,
        )


def warn_of_idle_code(family: str) -> None:
    log.warning(
        "auto_map in config.json names the model's own code, which is not run without %s. "
        "The model is read as transformers' own %s.",
        option("trust_remote_code", True),
        family,
    )


def _check_known(family: object) -> None:
    if not isinstance(family, str) or family not in FAMILIES:
        raise InputError(
            f"config.json has the model_type {family!r}, an architecture that qtool does not know. "
            f"Use a model of one of these: {', '.join([*FAMILIES, *VIEWED_FAMILIES])}."
        )
