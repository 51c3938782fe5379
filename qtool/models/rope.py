"""The table of rotary angles."""

import math

import torch
from torch import Tensor
from torch.nn import functional as F

from qtool.models.config import DecoderConfig, Rope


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


def _frequencies(rope: Rope, width: int) -> Tensor:
    return 1 / rope.theta ** (torch.arange(0, width, 2, dtype=torch.float32) / width)


def stretch_factors(rope: Rope, width: int) -> Tensor:
    """What each frequency is divided by."""
    return 1 / (1 + (1 / rope.factor - 1) * _stretched(rope, _frequencies(rope, width)))


def rope_table(rope: Rope, dim: int, capacity: int, long: bool = False) -> Tensor:
    """[capacity, dim]: each position's cosines, then its sines. Pairs that do not turn come last in each.

    `long` chooses LongRoPE's long factors.
    """
    width = dim if rope.width is None else rope.width
    frequencies = _frequencies(rope, width)
    if rope.type == "longrope":
        frequencies /= torch.tensor(rope.long if long else rope.short)
    else:
        frequencies = torch.lerp(frequencies, frequencies / rope.factor, _stretched(rope, frequencies))
    angles, still = (
        torch.outer(torch.arange(capacity, dtype=torch.float32), frequencies),
        (0, (dim - width) // 2),
    )
    cos, sin = angles.cos() * rope.attention_factor, angles.sin() * rope.attention_factor
    return torch.cat([F.pad(cos, still, value=1), F.pad(sin, still)], -1)


def long_rope_after(config: DecoderConfig, capacity: int) -> int | None:
    """The length beyond which LongRoPE turns a whole sequence by its long factors.

    It is None if no sequence of up to `capacity` tokens takes them.
    """
    if config.rope.type == "longrope" and capacity > config.rope.original_length:
        return config.rope.original_length
    return None


def rope_tables(config: DecoderConfig, length: int, long: bool | None = None) -> Tensor:
    """A model's one or two, end to end. They turn both q and k, so they also carry the scores' gain.

    Unless `long` chooses, LongRoPE's factors are those of a sequence that has `length` tokens.
    """
    if long is None:
        long = long_rope_after(config, length) is not None
    ropes = [config.rope]
    if config.second_rope and any(config.rope_choices):
        ropes.append(config.second_rope)
    tables = [rope_table(rope, config.head_dim, length, long) for rope in ropes]
    return torch.cat(tables) * config.attention_gain**0.5


class SequenceRopes:
    """The tables for whole sequences of different lengths, each with the factors of its own length."""

    def __init__(self, config: DecoderConfig, longest: int, device: torch.device) -> None:
        self._long_after = long_rope_after(config, longest)
        self._short = rope_tables(config, longest, long=False).to(device).split(longest)
        self._long = rope_tables(config, longest).to(device).split(longest)

    def table(self, index: int, length: int) -> Tensor:
        """The table that a layout's `rope` names, for a sequence of `length` tokens."""
        is_long = self._long_after is not None and length > self._long_after
        return self._long[index] if is_long else self._short[index]
