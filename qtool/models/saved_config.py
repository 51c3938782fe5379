"""The config.json that an output carries. transformers 4 and 5 both read it, and read it alike."""

from typing import TYPE_CHECKING, Any

from qtool.checkpoint.config_keys import QUANTIZATION_KEYS
from qtool.checkpoint.reader import dtype_name
from qtool.models.families.wrappers import TIE_KEYS
from qtool.models.rope_spellings import both_spellings
from qtool.tokenizers.portable import portable_config

if TYPE_CHECKING:
    from qtool.models.native import NativeModel

# These describe the source's files, or name code that transformers' own has replaced.
_DROPPED = (*QUANTIZATION_KEYS, "auto_map", "transformers_weights")
_DRAFT_COUNTS = ("num_nextn_predict_layers", "num_mtp_layers", "mtp_num_hidden_layers")
_CLASS_PREFIXES = {"gemma3_text": "Gemma3", "smollm3": "SmolLM3"}


def config_for(model: "NativeModel", tied: bool) -> dict[str, Any]:
    """Return the language model's config.json without any quantization settings."""
    config = {key: value for key, value in model.checkpoint.config.items() if key not in _DROPPED}
    if not model.surplus.drafts:
        config.pop("num_nextn_predict_layers", None)
    if not {"bos_token_id", "eos_token_id"} & config.keys():  # Meta's params.json has neither.
        config |= {"bos_token_id": model.tokenizer.bos_id, "eos_token_id": sorted(model.tokenizer.stop_ids)}
    config = portable_config(config, model.tokenizer)
    dtype = dtype_name(model.checkpoint.dtype)
    return {
        **config,
        **both_spellings(config, model.config),
        "architectures": _architectures(config),
        "dtype": dtype,
        "torch_dtype": dtype,
        "tie_word_embeddings": tied,
    }


def text_config_for(model: "NativeModel", architecture: str, tied: bool) -> dict[str, Any]:
    """Return the config.json of a view's text model alone, without heads that predict further tokens."""
    dropped = (*_DROPPED, *TIE_KEYS)
    config = {key: value for key, value in model.checkpoint.config.items() if key not in dropped}
    config |= {key: 0 for key in _DRAFT_COUNTS if key in config}
    dtype = dtype_name(model.checkpoint.dtype)
    return {
        **portable_config(config, model.tokenizer),
        "architectures": [architecture],
        "dtype": dtype,
        "torch_dtype": dtype,
        "tie_word_embeddings": tied,
    }


def _architectures(config: dict[str, Any]) -> list[str]:
    """Servers choose their code by this name, and a trainer may have left its own wrapper's here."""
    family = config["model_type"]
    if family == "ministral" and config.get("architectures") == ["MistralForCausalLM"]:
        return ["MistralForCausalLM"]  # More servers know this name, under which Mistral publishes it.
    return [f"{_CLASS_PREFIXES.get(family, family.capitalize())}ForCausalLM"]
