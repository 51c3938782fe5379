"""The compact calibration set, on which GPTQ solves a narrow model in about half the time.

A Hessian gains most from inputs that are unlike those it has. So the set has short sequences from many
documents, and takes those that bring the most new pairs of tokens. That suits only the shipped corpus: in
other text, the most novel sequences could be its rubbish.
"""

import math
from collections import Counter
from itertools import pairwise

LENGTH = 256
SHARES = {"code": 1.5}
"""A file of the corpus that is not named here has a share of 1. Code suffers most from a small share."""

_TOKENS_PER_INPUT = 10
_LEAST_TOKENS = 15 << 10
# A sequence counts as this much longer, since a very short one is all new and yet has little context.
_LENGTH_PENALTY = 64


def limit(widest: int, length: int) -> int:
    """Return how many sequences of `length` tokens suit a model whose widest linear has this many inputs."""
    return math.ceil(max(_TOKENS_PER_INPUT * widest, _LEAST_TOKENS) / length)


class NovelFirst:
    """Takes sequences out of queues, each time the one that is least like all that it has taken."""

    def __init__(self) -> None:
        self._seen: Counter[tuple[int, int]] = Counter()

    def __call__(self, queue: list[list[int]]) -> list[int]:
        sequence = max(queue, key=self._novelty)
        queue.remove(sequence)
        self._seen.update(pairwise(sequence))
        return sequence

    def _novelty(self, sequence: list[int]) -> float:
        gain = math.fsum(1 / (1 + self._seen[pair]) for pair in set(pairwise(sequence)))
        return gain / (len(sequence) + _LENGTH_PENALTY)
