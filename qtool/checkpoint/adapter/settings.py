"""adapter_config.json, and the variants that no merge can reproduce."""

from pathlib import Path
from typing import Any

from qtool.checkpoint import tensor_names
from qtool.checkpoint.adapter.folders import CONFIG
from qtool.errors import InputError
from qtool.system import input_limits
from qtool.system.text import read_json

_TYPES = ("LORA", "ADALORA", "VERA", "OFT", "IA3", "LOHA", "LOKR", "LN_TUNING", "TRAINABLE_TOKENS")
_PROMPT_TYPES = ("PROMPT_TUNING", "MULTITASK_PROMPT_TUNING", "P_TUNING", "PREFIX_TUNING", "ADAPTION_PROMPT")
_INITS = ("true", "false", "none", "gaussian", "eva", "orthogonal", "mica", "nora", "pissa", "olora")

# Any other setting that is on may be a variant that the merge would get wrong.
_MERGED = {
    *("r", "lora_alpha", "alpha", "use_rslora", "rank_pattern", "alpha_pattern", "use_dora", "lora_bias"),
    *("bias", "modules_to_save", "trainable_token_indices", "token_indices", "init_lora_weights"),
    *("ensure_weight_tying", "modules_to_tie", "target_modules_to_tie", "peft_type", "task_type"),
    *("layer_replication", "init_r", "block_share", "use_cayley_neumann", "num_cayley_neumann_terms"),
}
_SHOWN_BY_TENSORS = {
    *("target_modules", "target_parameters", "exclude_modules", "layers_to_transform", "layers_pattern"),
    *("feedforward_modules", "decompose_both", "decompose_factor", "oft_block_size", "save_projection"),
}
_WITHOUT_EFFECT = {
    *("peft_version", "auto_mapping", "base_model_name_or_path", "revision", "inference_mode"),
    *("lora_dropout", "rank_dropout", "rank_dropout_scale", "module_dropout", "runtime_config"),
    *("init_weights", "init_ia3_weights", "eva_config", "loftq_config", "corda_config"),
    *("megatron_core", "qalora_group_size", "fan_in_fan_out", "use_effective_conv2d"),
    *("target_r", "tinit", "tfinal", "deltaT", "beta1", "beta2", "orth_reg_weight", "total_step"),
    *("projection_prng_key", "vera_dropout", "d_initial", "eps"),
    *(
        "merge_weights",
        "lora_dtype",
        "lorap_lr_ratio",
        "lorap_emb_lr",
    ),  # These are early PEFT's and swift's.
}
_MERGE_ELSEWHERE = "Merge it with the tool that trained it, and name the result."
_CAUSES = {
    "alora_invocation_tokens": "it acts only after some tokens, which no weights can do. Run it with PEFT.",
    "arrow_config": "it chooses among adapters for each token, which no weights can do. Run it with PEFT.",
}


class AdapterSettings:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.values = read_json(folder / CONFIG)
        self.kind = str(self.values.get("peft_type", "LORA")).upper()
        self.init = str(self.values.get("init_lora_weights", True)).lower()
        self._check_kind()
        self._check_variant()

    def _check_kind(self) -> None:
        if self.kind in _PROMPT_TYPES:
            raise self._refusal(
                "peft_type", "it adds virtual tokens, which no weights can do. Run it with PEFT."
            )
        if self.kind not in _TYPES:
            raise self._refusal("peft_type", f"qtool merges only {', '.join(_TYPES)}. {_MERGE_ELSEWHERE}")
        if self.values.get("task_type") not in (None, "CAUSAL_LM", "FEATURE_EXTRACTION"):
            raise self._refusal("task_type", "it makes no language model. Use an adapter for CAUSAL_LM.")

    def _check_variant(self) -> None:
        if self.init not in _INITS:
            raise self._refusal(
                "init_lora_weights",
                f"training changed the base model too, in a way that qtool cannot repeat. {_MERGE_ELSEWHERE}",
            )
        if self.values.get("save_projection") is False:
            raise self._refusal("save_projection", f"its random matrices are not saved. {_MERGE_ELSEWHERE}")
        for key in ("use_rslora", "use_dora", "ensure_weight_tying", "block_share", "use_cayley_neumann"):
            if self.values.get(key) not in (None, True, False):
                raise InputError(
                    f"{key} in {self.folder / CONFIG} is {self.values[key]!r:.40}. Set it to true or false."
                )
        for key, value in self.values.items():
            if value and key not in _MERGED | _SHOWN_BY_TENSORS | _WITHOUT_EFFECT:
                raise self._refusal(key, _CAUSES.get(key, f"qtool does not know it. {_MERGE_ELSEWHERE}"))

    def _refusal(self, key: str, cause: str) -> InputError:
        return InputError(f"The adapter in {self.folder} sets {key} to {self.values[key]!r:.40}: {cause}")

    def _malformed(self, key: str) -> InputError:
        return InputError(
            f"{key} in {self.folder / CONFIG} is missing or malformed. Use the file that training wrote."
        )

    def misfit(self, name: str) -> InputError:
        return InputError(
            f"{name} of the adapter in {self.folder} does not fit this model. Name its own base model."
        )

    def number(self, key: str) -> float:
        """A positive setting that all modules share."""
        value: Any = self.values.get(key)
        if type(value) not in (int, float) or not 0 < value < 1e20:
            raise self._malformed(key)
        return value

    def count(self, key: str, most: int = input_limits.POSITIONS) -> int:
        value = self.values.get(key)
        if type(value) is not int or not 0 < value <= most:
            raise self._malformed(key)
        return value

    def block_order(self, layers: int) -> list[int] | None:
        """For each block of the trained model, the base's block that it repeats. None means no change."""
        spans = self.values.get("layer_replication")
        if not spans:
            return None
        if not isinstance(spans, list) or len(spans) > layers * 16:
            raise self._malformed("layer_replication")
        order: list[int] = []
        for span in spans:
            match span:
                case [int(start), int(stop)] if 0 <= start < stop <= layers:
                    order += range(start, stop)
                case _:
                    raise self.misfit("layer_replication")
        return order

    def rank(self, module: str) -> int:
        rank = self._number(module, "r", "rank_pattern")
        if rank < 1 or rank != int(rank):
            raise self._malformed("r")
        return int(rank)

    def scaling(self, module: str) -> float:
        """What the product of a module's factors is multiplied by."""
        lycoris = self.kind in ("LOHA", "LOKR")
        alpha = self._number(module, "alpha" if lycoris else "lora_alpha", "alpha_pattern")
        rank = self.rank(module)
        return alpha / (rank**0.5 if self.values.get("use_rslora") else rank)

    def _number(self, module: str, key: str, patterns_key: str) -> float:
        patterns = self.values.get(patterns_key) or {}
        if not isinstance(patterns, dict):
            raise self._malformed(patterns_key)
        if self._lists("target_parameters", f"{module}.weight"):
            module = f"{module}.weight"
        value: Any = self.values.get(key)
        for pattern, own in patterns.items():
            plain = tensor_names.text_name(tensor_names.unwrapped(pattern))
            if input_limits.matches(rf"(.*\.)?({plain})$", module):
                value = own
                break
        if type(value) not in (int, float) or not abs(value) < 1e20:
            raise self._malformed(key)
        return value

    def _lists(self, key: str, name: str) -> bool:
        """Whether a setting lists this name, as PEFT does by its end."""
        listed = self.values.get(key) or []
        if not isinstance(listed, list):
            raise self._malformed(key)
        return any(name.endswith(tensor_names.text_name(str(each))) for each in listed)

    def trains_copy_of(self, module: str) -> bool:
        """Whether PEFT gave the module weights of its own, which a tied module does not share."""
        return self._lists("modules_to_save", module)

    def token_indices(self, module: str) -> list[int]:
        """The rows of this table that were trained."""
        key = "token_indices" if "token_indices" in self.values else "trainable_token_indices"
        indices = self.values.get(key)
        if isinstance(indices, dict):
            fitting = (own for name, own in indices.items() if module.endswith(tensor_names.text_name(name)))
            indices = next(fitting, None)
        if not isinstance(indices, list) or not all(type(index) is int and index >= 0 for index in indices):
            raise self._malformed(key)
        return indices
