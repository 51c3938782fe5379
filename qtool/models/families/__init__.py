"""Each model family is a function from config.json to a DecoderConfig, with transformers' defaults."""

import logging
from collections.abc import Mapping
from typing import Any

from qtool.errors import InputError, option
from qtool.models.config import DecoderConfig
from qtool.models.config_reader import ConfigReader
from qtool.models.families.gemma import gemma2, gemma3_text
from qtool.models.families.llamas import granite, llama, ministral, mistral, smollm3
from qtool.models.families.phi import phi3
from qtool.models.families.qwen import qwen2, qwen3
from qtool.models.rope_spellings import reconciled

log = logging.getLogger(__name__)

FAMILIES = {
    family.__name__: family
    for family in (llama, mistral, ministral, qwen2, qwen3, gemma2, gemma3_text, phi3, granite, smollm3)
}

# Microsoft's Phi repositories still name the code that has since become transformers' own.
_UPSTREAMED = {"phi3": ("configuration_phi3.Phi3Config", "modeling_phi3.Phi3ForCausalLM")}


class OwnCodeError(InputError):
    """A model needs its own code, and the user has not allowed that to run."""


def is_native(values: Mapping[str, Any]) -> bool:
    """Tell whether a config.json is for qtool's own decoder, which refuses one that names no type."""
    family = values.get("model_type")
    return not isinstance(family, str) or family in FAMILIES or family == "gemma3"


def read_config(values: Mapping[str, Any]) -> DecoderConfig:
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


def _check_known(family: object) -> None:
    if not isinstance(family, str) or family not in FAMILIES:
        raise InputError(
            f"config.json has the model_type {family!r}, an architecture that qtool does not know. "
            f"Use a model of one of these: {', '.join(FAMILIES)}."
        )
