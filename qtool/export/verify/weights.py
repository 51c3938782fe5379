"""Measures how far the weights that a conversion wrote are from those that it was given."""

import logging
import math
from collections import defaultdict

import torch
from torch import Tensor

from qtool.errors import CheckError, option
from qtool.numerics.weight import Weight, dense, row_chunks

log = logging.getLogger(__name__)

# Rounding to bfloat16 moves a tensor by under 0.004. One code in a hundred that is off by one exceeds this.
LIMIT = 0.01


def _squared_norm(values: Tensor) -> float:
    return float(values.square().sum(dtype=torch.float64))


class Tally:
    """Adds up, for each tensor, the terms of its relative distance |read - given| / |given|."""

    def __init__(self) -> None:
        self._squared_changes: dict[str, float] = defaultdict(float)
        self._squared_norms: dict[str, float] = defaultdict(float)

    def add(self, name: str, given: Weight, read: Weight) -> None:
        """Count a tensor, or some of its rows, as it was given and as it reads back from the output."""
        chunks = row_chunks(given.shape) if len(given.shape) == 2 else [slice(None)]
        if not given.shape:
            given = dense(given).reshape(1)
            read = dense(read).reshape(1)
        for rows in chunks:
            values = dense(given[rows])
            self._squared_changes[name] += _squared_norm(dense(read[rows]) - values)
            self._squared_norms[name] += _squared_norm(values)

    def report(self, cause: str) -> float:
        """Return the largest distance. Warn of it unless it is zero, and refuse it if it is over LIMIT.

        `cause` is a clause that says why the format changes a weight.
        """
        worst = 0.0
        for name, squared_change in self._squared_changes.items():
            distance = math.sqrt(squared_change / max(self._squared_norms[name], 1e-30))
            if not distance <= LIMIT:  # NaN fails this too.
                raise CheckError(
                    f"{name} would change by {distance:.1%}, because {cause}. The output was not kept. "
                    f"Export the float model with {option('quant')}, which solves on the format's own grid."
                )
            worst = max(worst, distance)
        if worst:
            log.warning("No code changed, but %s, which moves a tensor by up to %.2g%%.", cause, 100 * worst)
        return worst
