"""What an adapter's config means for each module: its rank, its scaling, and which rows were trained."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from qtool.checkpoint import tensor_names
from qtool.checkpoint.adapter.config import malformed, read_config
from qtool.errors import InputError
from qtool.system import input_limits

_MOST_SPANS_PER_BLOCK = 16  # No real layer_replication comes near this.


class AdapterSettings:
    """The config of the adapter in a folder. Opening it refuses a variant that cannot be merged."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.config = read_config(folder)

    @property
    def init_changes_base(self) -> bool:
        """Whether a part of each weight was moved into the adapter before training, as PiSSA and OLoRA do."""
        return self.config.init_lora_weights in ("pissa", "olora")

    def misfit(self, name: str) -> InputError:
        """Return the error for a tensor or a setting that belongs to another base model."""
        return InputError(
            f"{name} of the adapter in {self.folder} does not fit this model. Name its own base model, "
            "or merge it with PEFT's merge_and_unload and name the result."
        )

    def positive(self, key: str) -> Any:
        """Return a number of the config that this kind of adapter must have."""
        value = getattr(self.config, key)
        if value is None or value <= 0:
            raise malformed(self.folder, key)
        return value

    def rank(self, module: str) -> int:
        rank = self._number_for(module, "r", self.config.rank_pattern)
        if rank < 1 or rank != int(rank):
            raise malformed(self.folder, "r")
        return int(rank)

    def scaling(self, module: str) -> float:
        """Return what a module's update is multiplied by: alpha / rank, or alpha / sqrt(rank) for rsLoRA."""
        key = "alpha" if self.config.peft_type in ("LOHA", "LOKR") else "lora_alpha"
        alpha = self._number_for(module, key, self.config.alpha_pattern)
        rank = self.rank(module)
        return alpha / (rank**0.5 if self.config.use_rslora else rank)

    def _number_for(self, module: str, key: str, patterns: Mapping[str, Any] | None) -> float:
        """Return the value of the first pattern that matches the module, or else the config's `key`."""
        name = module
        if _is_listed(f"{module}.weight", self.config.target_parameters):
            name = f"{module}.weight"  # PEFT then matches the patterns against the parameter's name.
        value = getattr(self.config, key)
        for pattern, own_value in (patterns or {}).items():
            plain_pattern = tensor_names.text_name(tensor_names.unwrapped(pattern))
            if input_limits.matches(rf"(.*\.)?({plain_pattern})$", name):
                value = own_value
                break
        if not isinstance(value, int | float):
            raise malformed(self.folder, key)
        return value

    def block_order(self, blocks: int) -> list[int] | None:
        """Return, for each block of the trained model, which of the base's it repeats. None is no change."""
        spans = self.config.layer_replication
        if not spans:
            return None
        if len(spans) > blocks * _MOST_SPANS_PER_BLOCK:
            raise malformed(self.folder, "layer_replication")
        order: list[int] = []
        for start, stop in spans:
            if not 0 <= start < stop <= blocks:
                raise self.misfit("layer_replication")
            order += range(start, stop)
        return order

    def trains_copy_of(self, module: str) -> bool:
        """Return whether PEFT gave the module weights of its own, which a tied module does not share."""
        return _is_listed(module, self.config.modules_to_save)

    def token_indices(self, module: str) -> list[int]:
        """Return the rows of the embedding or the head that were trained."""
        key = (
            "token_indices" if "token_indices" in self.config.model_fields_set else "trainable_token_indices"
        )
        indices = getattr(self.config, key)
        if isinstance(indices, list):
            return indices
        for name, own_indices in (indices or {}).items():
            if _is_listed(module, [name]):
                return own_indices
        raise malformed(self.folder, key)


def _is_listed(name: str, endings: Sequence[Any] | None) -> bool:
    """Return whether a list in the config has this name. PEFT lists a name by its end."""
    return any(name.endswith(tensor_names.text_name(str(ending))) for ending in endings or ())
