"""The fixed shape of a recorded step, and the one int64 tensor by which it is told what to run:

    ids | positions | the last row that is not padding | sequence starts | slots | draws

A cache of one slot needs no starts or slots, and only a step that samples has draws. An artifact has neither.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from qtool.kernels.gpu.sampling_ops import DRAW_FIELDS, Draw
from qtool.models.step import Span

PADDING = -1  # A token at this position changes no state, whichever slot it names.
SHORT_STEP_TOKENS = (1, 4, 8, 16)
"""A sequence's step of up to LONGEST_TRIAL tokens is padded to one of these counts."""


class StepShape(NamedTuple):
    """All that a step's launches depend on."""

    tokens: int
    sequences: int = 1
    long_rope: bool = False
    every_row: bool = True
    """Whether each token gets logits, or only the last."""

    @property
    def is_decoding(self) -> bool:
        return self.tokens == self.sequences

    def holds(self, spans: Sequence[Span]) -> bool:
        """Tell whether a step can be padded to this shape. Each sequence that it lacks takes one token."""
        spare_sequences = self.sequences - len(spans)
        tokens = sum(len(span.ids) for span in spans) + spare_sequences
        has_same_rope = all(span.long_rope == self.long_rope for span in spans)
        return has_same_rope and spare_sequences >= 0 and tokens <= self.tokens


class Inputs(NamedTuple):
    """The whole tensor, and then its parts."""

    whole: Tensor
    ids: Tensor
    positions: Tensor
    last_row: Tensor
    sequence_starts: Tensor | None
    slots: Tensor | None
    draws: Tensor | None


class InputLayout(NamedTuple):
    shape: StepShape
    has_slots: bool
    has_draws: bool

    def new_inputs(self) -> Inputs:
        """Return the inputs as meta tensors."""
        tokens = self.shape.tokens
        sequences = self.shape.sequences
        sizes = [tokens, tokens, 1]
        sizes += [sequences + 1, sequences] if self.has_slots else [0, 0]
        sizes.append(sequences * DRAW_FIELDS if self.has_draws else 0)
        whole = torch.empty(sum(sizes), dtype=torch.int64, device="meta")
        ids, positions, last_row, sequence_starts, slots, draws = whole.split(sizes)
        return Inputs(
            whole=whole,
            ids=ids,
            positions=positions,
            last_row=last_row,
            sequence_starts=sequence_starts if self.has_slots else None,
            slots=slots if self.has_slots else None,
            draws=draws if self.has_draws else None,
        )

    def numbers(self, spans: Sequence[Span], draws: Sequence[Draw] = ()) -> list[int]:
        """Return what the inputs must hold for a step. All of its padding comes after its own tokens."""
        ids: list[int] = []
        positions: list[int] = []
        starts = []
        for span in spans:
            starts.append(len(ids))
            ids += span.ids
            positions += range(span.start, span.start + len(span.ids))
        tokens = self.shape.tokens
        padding = tokens - len(ids)
        numbers = [*ids, *[0] * padding, *positions, *[PADDING] * padding, len(ids) - 1]

        if self.has_slots:
            spare_sequences = self.shape.sequences - len(spans)
            numbers += [*starts, *range(tokens - spare_sequences, tokens + 1)]
            numbers += [span.slot for span in spans] + [0] * spare_sequences
        if self.has_draws:
            for draw in [*draws, *[Draw()] * (self.shape.sequences - len(draws))]:
                numbers += draw.encode()
        return numbers
