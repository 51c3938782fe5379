"""Has transformers build a model's modules from its config, with no memory behind their weights."""

import json
import tempfile
import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from transformers import AutoConfig, PreTrainedConfig, PreTrainedModel
from transformers.models.auto import modeling_auto

from qtool.checkpoint.config_keys import QUANTIZATION_KEYS
from qtool.errors import InputError, QtoolError, UnavailableError, option
from qtool.models.config_reader import ConfigReader
from qtool.models.families import OwnCodeError, warn_of_idle_code
from qtool.models.families.olmo3 import check_rope_is_by_layer_type

# These are the kinds of model that continue a text, each with the names of its classes by model type.
_AUTO_CLASSES: dict[str, Mapping[str, Any]] = {
    "AutoModelForCausalLM": modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    "AutoModelForImageTextToText": modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
    "AutoModelForMultimodalLM": modeling_auto.MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES,
}
_EXTRA_OUTPUTS = ("output_attentions", "output_hidden_states", "output_router_logits")


@contextmanager
def quiet() -> Iterator[None]:
    """Hide transformers' advice on installing and training, which does not apply to qtool's use of it."""
    verbosity = transformers.logging.get_verbosity()
    with warnings.catch_warnings(action="ignore"), ExitStack() as restore:
        # Changing a level visits every logger in the process, which is too slow to repeat for each run.
        if verbosity < transformers.logging.ERROR:
            transformers.logging.set_verbosity_error()
            restore.callback(transformers.logging.set_verbosity, verbosity)
        yield


@contextmanager
def refusing(what: str) -> Iterator[None]:
    """Turn a failure in the model's code into a refusal. `what` completes "transformers cannot"."""
    try:
        with quiet():
            yield
    except (QtoolError, MemoryError, torch.OutOfMemoryError):
        raise
    except ImportError as error:
        raise UnavailableError(f"transformers cannot {what}: {' '.join(str(error).split())}") from error
    except Exception as error:
        raise InputError(
            f"transformers {transformers.__version__} cannot {what} ({type(error).__name__}: {error}). "
            "Check that config.json belongs to this model, or upgrade transformers."
        ) from error


def build(
    values: Mapping[str, Any], folder: Path, *, dtype: torch.dtype, trust_remote_code: bool
) -> PreTrainedModel:
    """Return the model that a config.json describes, without weights. `folder` may hold its own code."""
    own_code = _runs_own_code(values, trust_remote_code)
    if values["model_type"] == "olmo3" and not own_code:
        check_rope_is_by_layer_type(ConfigReader(values))
    with refusing(f"build this {values['model_type']} model"):
        config = AutoConfig.from_pretrained(folder, trust_remote_code=True) if own_code else _config(values)
        for each in (config, config.get_text_config(decoder=True)):
            for key in QUANTIZATION_KEYS:
                vars(each).pop(key, None)
            for key in _EXTRA_OUTPUTS:
                if getattr(each, key, False):
                    setattr(each, key, False)
        auto_class = getattr(transformers, _auto_class_name(values, own_code))
        # The plain loop over the experts takes one expert's weights at a time.
        implementations = {"experts_implementation": "eager"}
        if getattr(config.get_text_config(decoder=True), "attn_logit_softcapping", None):
            implementations["attn_implementation"] = "eager"  # torch's fused attention leaves the cap out.
        with _only_parameters_on_meta() if own_code else torch.device("meta"):
            model = auto_class.from_config(config, dtype=dtype, trust_remote_code=own_code, **implementations)
    return model.eval()


def initializes_without(model: PreTrainedModel, linears: Iterable[str]) -> bool:
    """Tell whether transformers can load a model in which these linears are packed, and so have no `weight`.

    It runs the family's initialization even on a loaded model. This uses up `model`.
    """
    for path in linears:
        del model.get_submodule(path).weight
    for module in model.modules():
        vars(module).pop("_is_hf_initialized", None)
    try:
        with quiet():
            model.initialize_weights()
    except AttributeError:
        return False
    return True


@contextmanager
def _only_parameters_on_meta() -> Iterator[None]:
    """Let modules compute their buffers, such as rotary frequencies, as they are built.

    transformers can fill those of its own classes later, but a checkpoint's own code seldom says how.
    """

    def to_meta(module: nn.Module, name: str, parameter: nn.Parameter) -> nn.Parameter:
        if parameter.is_meta:  # A tied weight must stay the same object.
            return parameter
        return nn.Parameter(parameter.to("meta"), requires_grad=parameter.requires_grad)

    with register_module_parameter_registration_hook(to_meta):  # type: ignore[arg-type]
        yield


def _config(values: Mapping[str, Any]) -> PreTrainedConfig:
    """transformers reads some values, such as an infinity, only from a file."""
    with tempfile.TemporaryDirectory(prefix="qtool-") as folder:
        Path(folder, "config.json").write_text(json.dumps(_without_implementations(values)))
        return AutoConfig.from_pretrained(folder, trust_remote_code=False)


def _without_implementations(values: Mapping[str, Any]) -> dict[str, Any]:
    """Drop a config's choice of kernels, which may name a repository whose code transformers would run."""
    return {
        key: _without_implementations(value) if isinstance(value, dict) else value
        for key, value in values.items()
        if not key.lstrip("_").startswith(("attn_implementation", "experts_implementation"))
    }


def _runs_own_code(values: Mapping[str, Any], trust_remote_code: bool) -> bool:
    """Tell whether the checkpoint's own code is to run, and refuse a type that nothing else could run."""
    family = values["model_type"]
    has_own_code = bool(values.get("auto_map"))
    if has_own_code and trust_remote_code:
        return True
    if family in transformers.CONFIG_MAPPING:
        if has_own_code:
            warn_of_idle_code(family)
        return False
    if has_own_code:
        raise OwnCodeError(
            f"Only its own code can run this {family} model, and that could do anything on this machine. "
            f"If you have read it or trust its authors, pass {option('trust_remote_code', True)}."
        )
    raise InputError(
        f"config.json has the model_type {family!r}, an architecture that neither qtool nor "
        f"transformers {transformers.__version__} knows. Upgrade transformers, or check config.json."
    )


def _auto_class_name(values: Mapping[str, Any], own_code: bool) -> str:
    """Return the kind of model that the checkpoint was saved as, which must continue a text."""
    family = values["model_type"]
    stated = values.get("architectures") or []
    if own_code:
        for name in _AUTO_CLASSES:
            if name in values["auto_map"]:
                return name
    known = {name: classes[family] for name, classes in _AUTO_CLASSES.items() if family in classes}
    for name, model_class in known.items():
        if model_class in stated:
            return name
    # A trainer may have left the name of its own wrapper, which says nothing of the model's kind.
    other_kinds = [name for name in stated if hasattr(transformers, name)]
    if other_kinds or not known:
        kind = other_kinds[0] if other_kinds else family
        raise InputError(
            f"config.json describes a {kind}, which is not a causal language model. "
            "qtool takes models that continue a text, with or without a tower for images or sound."
        )
    return next(iter(known))
