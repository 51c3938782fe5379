"""A pass of a few calibration tokens through the float model, whichever code computes its forward."""

from collections.abc import Sequence
from pathlib import Path

import torch

from qtool.models.native import NativeModel
from qtool.models.pretrained import Pretrained
from qtool.quantize.auto.gradients import GradientPass
from qtool.quantize.auto.native_gradients import NativeGradients

TOKENS = 4096  # So many of the calibration tokens are used,
LENGTH = 512  # in sequences of at most this length.


def first_tokens(sequences: Sequence[list[int]]) -> list[list[int]]:
    """Return the beginnings of the first sequences, up to TOKENS in all."""
    chosen = []
    tokens_left = TOKENS
    for sequence in sequences:
        if beginning := sequence[: min(tokens_left, LENGTH)]:
            chosen.append(beginning)
            tokens_left -= len(beginning)
    return chosen


def float_pass(
    model: Pretrained, sequences: Sequence[list[int]], *, device: torch.device, scratch: Path | None
) -> GradientPass:
    if isinstance(model, NativeModel):
        return NativeGradients(model, sequences, device=device, scratch=scratch)
    from qtool.models.transformers.model import TransformersModel
    from qtool.quantize.auto.transformers_gradients import TransformersGradients

    assert isinstance(model, TransformersModel)
    return TransformersGradients(model, sequences, device=device, scratch=scratch)
