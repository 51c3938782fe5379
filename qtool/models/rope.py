"""The tables of rotary angles (Su et al., 2021).

Pair i of a head of width d turns by position * theta^(-2i / d). A model that was stretched to longer texts
divides some of those frequencies by a factor.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from qtool.models.config import DecoderConfig, Rope
from qtool.models.step import Span, Step


def _frequencies(rope: Rope, width: int) -> Tensor:
    return 1 / rope.theta ** (torch.arange(0, width, 2, dtype=torch.float32) / width)


def _stretch_weights(rope: Rope, frequencies: Tensor) -> Tensor:
    """Return how far each frequency moves, from 0 (it stays) to 1 (it is divided by the factor)."""
    if rope.type == "llama3":
        turns = rope.original_length * frequencies / (2 * math.pi)
        return 1 - ((turns - rope.low) / max(rope.high - rope.low, 1e-9)).clamp(0, 1)
    if rope.type == "yarn":
        return _yarn_ramp(rope, pairs=len(frequencies))
    return torch.ones_like(frequencies)


def _yarn_ramp(rope: Rope, pairs: int) -> Tensor:
    """YaRN (Peng et al., 2023) ramps over the pairs' indices, as its code does, and not over their turns."""

    def index_with(turns: float) -> float:
        return pairs * math.log(rope.original_length / (2 * math.pi * turns)) / math.log(rope.theta)

    first = index_with(rope.high)
    last = index_with(rope.low)
    if rope.truncate:
        first = math.floor(first)
        last = math.ceil(last)
    first = max(first, 0)
    last = min(last, 2 * pairs - 1)
    ramp_width = last - first or 0.001  # An empty ramp becomes a step.
    return ((torch.arange(pairs) - first) / ramp_width).clamp(0, 1)


def stretch_factors(rope: Rope, width: int) -> Tensor:
    """Return what each frequency is divided by."""
    return 1 / (1 + (1 / rope.factor - 1) * _stretch_weights(rope, _frequencies(rope, width)))


def rope_table(rope: Rope, dim: int, capacity: int, long: bool = False) -> Tensor:
    """Return [capacity, dim]: each position's cosines, then its sines. `long` chooses LongRoPE's factors.

    Pairs that do not turn come last in each half, with a cosine of 1 and a sine of 0.
    """
    width = dim if rope.width is None else rope.width
    frequencies = _frequencies(rope, width)
    if rope.type == "proportional":
        frequencies = _frequencies(rope, dim)[: width // 2] / rope.factor
    elif rope.type == "longrope":
        frequencies /= torch.tensor(rope.long if long else rope.short)
    else:
        frequencies = torch.lerp(frequencies, frequencies / rope.factor, _stretch_weights(rope, frequencies))
    angles = torch.outer(torch.arange(capacity, dtype=torch.float32), frequencies)
    padding = (0, (dim - width) // 2)
    cosines = F.pad(angles.cos() * rope.attention_factor, padding, value=1)
    sines = F.pad(angles.sin() * rope.attention_factor, padding)
    return torch.cat([cosines, sines], -1)


def long_rope_after(config: DecoderConfig, capacity: int) -> int | None:
    """Return the length beyond which LongRoPE turns a whole sequence by its long factors.

    It is None if no sequence of up to `capacity` tokens takes them.
    """
    if config.rope.type == "longrope" and capacity > config.rope.original_length:
        return config.rope.original_length
    return None


class RopeTables:
    """A model's one or two rotary tables, for sequences of up to `capacity` tokens.

    A table turns both the queries and the keys, so it also carries the root of the scores' scale, beyond
    the 1 / sqrt(width of a head) that the ops apply. `scales` has that factor of each table.
    """

    def __init__(self, config: DecoderConfig, capacity: int, device: torch.device) -> None:
        self.capacity = capacity
        self.device = device
        self.long_after = long_rope_after(config, capacity)
        self._ropes = [config.rope]
        if config.second_rope and any(config.rope_choices):
            self._ropes.append(config.second_rope)
        dims = [rope.head_dim or config.head_dim for rope in self._ropes]
        self.scales = [(config.attention_scale * (dim / config.head_dim) ** 0.5) ** 0.5 for dim in dims]

        def tables(long: bool) -> list[Tensor]:
            return [
                (rope_table(rope, dim, capacity, long=long) * scale).to(device)
                for rope, dim, scale in zip(self._ropes, dims, self.scales, strict=True)
            ]

        self.short = tables(long=False)
        self.long = tables(long=True) if self.long_after else self.short

    def table(self, index: int, long: bool) -> Tensor:
        return self.long[index] if long else self.short[index]

    def magnitude(self, index: int) -> float:
        """Return what a table multiplies the length of a pair by."""
        return self._ropes[index].attention_factor * self.scales[index]

    def whole_sequences(self, lengths: Sequence[int]) -> Step:
        """Return a step over whole sequences that are embedded already, so its ids are all zero.

        Each sequence has LongRoPE's factors for its own length.
        """
        spans = [
            Span(slot, ids=[0] * length, long_rope=length > (self.long_after or math.inf))
            for slot, length in enumerate(lengths)
        ]
        return Step.of(spans, self.device)
