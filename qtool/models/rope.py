"""The table of rotary angles."""

import math

import torch
from torch import Tensor

from qtool.models.config import Rope


def _stretched(rope: Rope, frequencies: Tensor) -> Tensor:
    """For each frequency, how far it moves from itself (0) to itself over the factor (1)."""
    if rope.type == "llama3":
        turns = rope.original_length * frequencies / (2 * math.pi)
        return 1 - ((turns - rope.low) / max(rope.high - rope.low, 1e-9)).clamp(0, 1)
    if rope.type == "yarn":  # Peng et al., 2023, with the ramp over indices that its code has
        pairs = len(frequencies)
        first, last = (
            pairs * math.log(rope.original_length / (2 * math.pi * turns)) / math.log(rope.theta)
            for turns in (rope.high, rope.low)
        )
        if rope.truncate:
            first, last = math.floor(first), math.ceil(last)
        first, last = max(first, 0), min(last, 2 * pairs - 1)
        return ((torch.arange(pairs) - first) / (last - first or 0.001)).clamp(0, 1)
    return torch.ones_like(frequencies)


def rope_table(rope: Rope, dim: int, capacity: int) -> Tensor:
    """[capacity, dim]: each position's cosines, then its sines."""
    frequencies = 1 / rope.theta ** (torch.arange(0, dim, 2, dtype=torch.float32) / dim)
    frequencies = torch.lerp(frequencies, frequencies / rope.factor, _stretched(rope, frequencies))
    angles = torch.outer(torch.arange(capacity, dtype=torch.float32), frequencies)
    return torch.cat([angles.cos(), angles.sin()], -1) * rope.attention_factor
