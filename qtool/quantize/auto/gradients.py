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
HELD_BYTES = 512 << 20  # On transformers' modules, a pass holds this much of a block's matrices.


@dataclass
class GroupGradients:
    """Each list has an entry for each sequence that reaches the group. An expert sees only some tokens."""

    group: InputGroup
    inputs: list[Tensor]
    """The group's input [tokens, columns]."""
    gradients: list[Tensor]
    """The loss's gradient at the group's output [tokens, rows]."""


class TableGradients:
    """The gradients of the embedding or the head, which have too many rows to keep whole.

    They are kept as two factors. An error e in row r adds about energy_r / sum(energy) * |s V e|² / 2 to the
    loss, where V has the `vectors` as its rows, and s has their `strengths`.
    """

    def __init__(self, rows: int, device: torch.device) -> None:
        self.row_energy = torch.zeros(rows, device=device)
        self.vectors: list[Tensor] = []
        """For each sequence, the head's inputs, or the gradients at the embedding's rows."""
        self.strengths: list[Tensor] = []

    def add_product(self, x: Tensor, gradient: Tensor) -> None:
        """Add one sequence of the head's inputs, and the gradient at its outputs."""
        self.vectors.append(x)
        self.strengths.append(torch.linalg.vector_norm(gradient, dim=1))
        self.row_energy += torch.linalg.vector_norm(gradient, dim=0).square_()

    def add_lookup(self, ids: Tensor, gradient: Tensor) -> None:
        """Add one sequence's tokens, and the gradient at their rows. A token's repeats share one error."""
        distinct, places = ids.to(gradient.device).unique(return_inverse=True)
        summed = torch.nn.functional.one_hot(places).T.to(gradient.dtype) @ gradient
        self.vectors.append(summed)
        self.strengths.append(summed.new_ones(len(summed)))
        self.row_energy[distinct] += summed.square().sum(1)


class GradientPass(Protocol):
    embedding: TableGradients
    head: TableGradients
    """These two are complete once `groups` has ended."""

    def groups(self, progress: Progress, seed: int) -> Iterator[GroupGradients]:
        """Yield the groups, from the last block's to the first's."""

    def head_inputs(self) -> Iterator[Tensor]:
        """Run only forward, and yield the head's input [tokens, columns] for each sequence."""


def gradient_at_logits(logits: Tensor, generator: torch.Generator) -> Tensor:
    """Draw a label for each row of logits, and return softmax(logits) - onehot(label)."""
    gradient = logits.softmax(-1)
    tokens, vocab_size = gradient.shape
    draws = torch.rand(tokens, 1, generator=generator)
    labels = torch.searchsorted(gradient.cpu().cumsum(-1), draws).clamp(max=vocab_size - 1)
    gradient[torch.arange(tokens, device=gradient.device), labels.flatten().to(gradient.device)] -= 1
    return gradient
