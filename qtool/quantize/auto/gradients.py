"""What a pass forward and back through the float model gives: each input group's inputs and gradients.

The loss is the cross entropy of labels that the model itself draws. `NativeGradients` makes the pass on
qtool's own decoder, and `TransformersGradients` on transformers' modules.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from qtool.models.linears import InputGroup
from qtool.system.progress import Progress

TASK = "Measuring sensitivity"


@dataclass
class GroupGradients:
    """Each list has an entry for each sequence that reaches the group. An expert sees only some tokens."""

    group: InputGroup
    inputs: list[Tensor]
    """The group's input [tokens, columns]."""
    gradients: list[Tensor]
    """The loss's gradient at the group's output [tokens, rows]."""


class GradientPass(Protocol):
    def groups(self, progress: Progress, seed: int) -> Iterator[GroupGradients]:
        """Yield the groups, from the last block's to the first's."""


def gradient_at_logits(logits: Tensor, generator: torch.Generator) -> Tensor:
    """Draw a label for each row of logits, and return softmax(logits) - onehot(label)."""
    gradient = logits.softmax(-1)
    tokens, vocab_size = gradient.shape
    draws = torch.rand(tokens, 1, generator=generator)
    labels = torch.searchsorted(gradient.cpu().cumsum(-1), draws).clamp(max=vocab_size - 1)
    gradient[torch.arange(tokens, device=gradient.device), labels.flatten().to(gradient.device)] -= 1
    return gradient
