"""The fields of adapter_config.json, and the refusal of variants that no merge can reproduce."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, StrictFloat, StrictInt, ValidationError

from qtool.checkpoint.adapter.folders import CONFIG
from qtool.errors import InputError
from qtool.system import input_limits
from qtool.system.text import read_json

_TYPES = ("LORA", "ADALORA", "VERA", "OFT", "IA3", "LOHA", "LOKR", "LN_TUNING", "TRAINABLE_TOKENS")
_PROMPT_TYPES = ("PROMPT_TUNING", "MULTITASK_PROMPT_TUNING", "P_TUNING", "PREFIX_TUNING", "ADAPTION_PROMPT")
_TASKS = (None, "CAUSAL_LM", "FEATURE_EXTRACTION")
_INITS = ("true", "false", "none", "gaussian", "eva", "orthogonal", "mica", "nora", "pissa", "olora")

# The merge need not read these settings, because the saved tensors show their effect.
_SHOWN_BY_TENSORS = {
    "bias",
    "decompose_both",
    "decompose_factor",
    "exclude_modules",
    "feedforward_modules",
    "layers_pattern",
    "layers_to_transform",
    "lora_bias",
    "modules_to_tie",
    "oft_block_size",
    "save_projection",
    "target_modules",
    "target_modules_to_tie",
}
# These settings matter only in training, or only describe the adapter.
_WITHOUT_EFFECT = {
    "auto_mapping",
    "corda_config",
    "eva_config",
    "fan_in_fan_out",
    "inference_mode",
    "init_ia3_weights",
    "init_weights",
    "loftq_config",
    "lora_dropout",
    "megatron_core",
    "module_dropout",
    "peft_version",
    "qalora_group_size",
    "rank_dropout",
    "rank_dropout_scale",
    "revision",
    "runtime_config",
    "task_type",
    "use_effective_conv2d",
    # These are AdaLoRA's schedule.
    "beta1",
    "beta2",
    "deltaT",
    "orth_reg_weight",
    "target_r",
    "tfinal",
    "tinit",
    "total_step",
    # These are VeRA's and OFT's.
    "d_initial",
    "eps",
    "projection_prng_key",
    "vera_dropout",
    # These are early PEFT's and ms-swift's.
    "lora_dtype",
    "lorap_emb_lr",
    "lorap_lr_ratio",
    "merge_weights",
}
_MERGE_ELSEWHERE = "Merge it with the tool that trained it, and name the result."
_CAUSES = {
    "alora_invocation_tokens": "it acts only after some tokens, which no weights can do. Run it with PEFT.",
    "arrow_config": "it chooses among adapters for each token, which no weights can do. Run it with PEFT.",
}

_EMPTY_AS_NONE = BeforeValidator(lambda value: value or None)
_Flag = Literal[True, False, 1, 0, None]
_Number = Annotated[StrictInt | StrictFloat, Field(gt=-1e20, lt=1e20)]
_TokenIndices = list[Annotated[StrictInt, Field(ge=0)]]


class AdapterConfig(BaseModel):
    """The fields that the merge reads, under PEFT's names. Each kind of adapter has only some of them."""

    model_config = ConfigDict(frozen=True, defer_build=True)

    peft_type: Annotated[str, BeforeValidator(lambda value: str(value).upper())] = "LORA"
    init_lora_weights: Annotated[str, BeforeValidator(lambda value: str(value).lower())] = "true"
    base_model_name_or_path: Any = None

    r: _Number | None = None
    lora_alpha: _Number | None = None
    alpha: _Number | None = None  # LoHa and LoKr have this in the place of lora_alpha.
    # These give other ranks and alphas to the modules that match a pattern. AdaLoRA keeps masks in the first.
    rank_pattern: Annotated[dict[str, _Number | list[Any]] | None, _EMPTY_AS_NONE] = None
    alpha_pattern: Annotated[dict[str, _Number] | None, _EMPTY_AS_NONE] = None
    use_rslora: _Flag = None
    use_dora: _Flag = None

    modules_to_save: Annotated[list[Any] | None, _EMPTY_AS_NONE] = None
    target_parameters: Annotated[list[Any] | None, _EMPTY_AS_NONE] = None
    ensure_weight_tying: _Flag = None
    layer_replication: Annotated[list[tuple[StrictInt, StrictInt]] | None, _EMPTY_AS_NONE] = None

    # These are the rows of the embedding that were trained: alone, or beside a LoRA.
    token_indices: _TokenIndices | dict[str, _TokenIndices] | None = None
    trainable_token_indices: _TokenIndices | dict[str, _TokenIndices] | None = None

    # This is AdaLoRA's rank before pruning.
    init_r: Annotated[StrictInt, Field(gt=0, le=input_limits.POSITIONS)] | None = None

    # These are OFT's.
    block_share: _Flag = None
    use_cayley_neumann: _Flag = True
    num_cayley_neumann_terms: Annotated[StrictInt, Field(ge=0, le=100)] | None = None


def read_config(folder: Path) -> AdapterConfig:
    values = read_json(folder / CONFIG)
    if unsupported := _find_unsupported(values):
        key, cause = unsupported
        raise InputError(f"The adapter in {folder} sets {key} to {values[key]!r:.40}: {cause}")
    try:
        return AdapterConfig.model_validate(values)
    except ValidationError as error:
        fault = error.errors()[0]
        key = str(fault["loc"][0])
        if fault["type"] == "literal_error":  # Only flags are literals.
            raise InputError(
                f"{key} in {folder / CONFIG} is {values[key]!r:.40}. Set it to true or false."
            ) from None
        raise malformed(folder, key) from None


def malformed(folder: Path, key: str) -> InputError:
    return InputError(
        f"{key} in {folder / CONFIG} is missing or malformed. Use the file that training wrote."
    )


def _find_unsupported(values: Mapping[str, Any]) -> tuple[str, str] | None:
    """Return the first setting that rules out a merge, and the cause with its remedy."""
    kind = str(values.get("peft_type", "LORA")).upper()
    if kind in _PROMPT_TYPES:
        return "peft_type", "it adds virtual tokens, which no weights can do. Run it with PEFT."
    if kind not in _TYPES:
        return "peft_type", f"qtool merges only {', '.join(_TYPES)}. {_MERGE_ELSEWHERE}"
    if values.get("task_type") not in _TASKS:
        return "task_type", "it makes no language model. Use an adapter for CAUSAL_LM."
    if str(values.get("init_lora_weights", True)).lower() not in _INITS:
        cause = "training changed the base model too, in a way that qtool cannot repeat."
        return "init_lora_weights", f"{cause} {_MERGE_ELSEWHERE}"
    if values.get("save_projection") is False:
        return "save_projection", f"its random matrices are not saved. {_MERGE_ELSEWHERE}"

    # Any other setting that is on may be a variant that the merge would get wrong.
    known = AdapterConfig.model_fields.keys() | _SHOWN_BY_TENSORS | _WITHOUT_EFFECT
    for key, value in values.items():
        if value and key not in known:
            return key, _CAUSES.get(key, f"qtool does not know it. {_MERGE_ELSEWHERE}")
    return None
