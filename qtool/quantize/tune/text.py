"""The tokens that tuning learns from, and those that it holds back to judge the result."""

import random
from dataclasses import dataclass
from functools import cached_property

from qtool.errors import InputError
from qtool.quantize.calibration.selection import CalibrationSet, digest

Step = list[list[int]]
"""The sequences whose gradients are summed for one update."""

_HELD_BACK_SHARE = 1 / 24
# For a given number of tokens, many small steps gain more than a few large ones. An update has a cost of its
# own, so short sequences share one.
_LEAST_TOKENS_PER_STEP = 192


def count_tokens(sequences: list[list[int]]) -> int:
    return sum(map(len, sequences))


@dataclass(frozen=True)
class TuningText:
    steps: list[Step]
    held_back: list[list[int]]

    @classmethod
    def of(cls, calibration: CalibrationSet) -> "TuningText":
        """Take about as many tokens as calibration has, and spare ones first.

        The method has fitted its own tokens, so those show less of the error that other text meets.
        """
        sequences = list(calibration.spare)
        missing = calibration.tokens - count_tokens(sequences)
        for sequence in calibration.sequences:
            if missing > 0 or len(sequences) < 2:
                sequences.append(sequence)
                missing -= len(sequence)
        if len(sequences) < 2:
            raise InputError(
                "Tuning needs two calibration sequences, one to learn from and one to judge by. Give more "
                'text, lower calibration_seq_length, or leave out "tune".'
            )
        wanted = _HELD_BACK_SHARE * count_tokens(sequences)
        held_back = [sequences.pop(0)]
        while count_tokens(held_back) < wanted and len(sequences) > 1:
            held_back.append(sequences.pop(0))

        random.Random(calibration.seed).shuffle(sequences)
        steps: list[Step] = [[]]
        for sequence in sequences:
            if count_tokens(steps[-1]) >= _LEAST_TOKENS_PER_STEP:
                steps.append([])
            steps[-1].append(sequence)
        return cls(steps, held_back)

    @cached_property
    def learnt(self) -> list[list[int]]:
        return [sequence for step in self.steps for sequence in step]

    @property
    def longest(self) -> int:
        return max(map(len, [*self.learnt, *self.held_back]))

    @cached_property
    def sha256(self) -> str:
        return digest(self.learnt)
