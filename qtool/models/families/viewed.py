"""What qtool knows of a family that transformers' modules quantize, and that its own decoder only runs."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from qtool.models.config import DecoderConfig
from qtool.models.config_reader import ConfigReader


@dataclass(frozen=True)
class ViewedFamily:
    read: Callable[[ConfigReader], DecoderConfig]
    architecture: str
    """The class in transformers of the text model alone."""
    respellings: Mapping[str, str] = field(default_factory=dict)
    """Patterns in the names that some checkpoints have for tensors, each with what the decoder has there."""
    unread: str = ""
    """A pattern in the names of tensors that a checkpoint may hold even where its config has no place."""
    interleaved_experts: bool = False
    """Whether fused experts are [experts, inputs, outputs], with gate and up in alternate columns."""

    def respelled(self, name: str) -> str:
        """Return the decoder's name for a tensor of the text model."""
        for pattern, replacement in self.respellings.items():
            name = re.sub(pattern, replacement, name)
        return name
