"""The text model within a checkpoint that has towers for images or sound, as a checkpoint of its own."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from qtool.checkpoint.reader import Checkpoint
from qtool.formats.stored import Stored


@dataclass(frozen=True)
class TextPart:
    config: dict[str, Any]
    """The config.json that the text model has alone."""
    names: Mapping[str, str]
    """The text model's name for each stored tensor, except for those of the towers."""

    def view_of(self, whole: Checkpoint) -> Checkpoint:
        towers: dict[str, Mapping[str, Stored]] = {name: {} for name in whole if name not in self.names}
        view = whole.rearranged(self.names, towers)
        view.config = self.config
        return view

    def tensors_among(self, tensors: Mapping[str, Stored]) -> dict[str, Stored]:
        return {self.names[name]: stored for name, stored in tensors.items() if name in self.names}
