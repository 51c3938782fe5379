"""How far the weights that a conversion wrote are from those that it was given."""

import logging
import math
from collections import defaultdict

import torch

from qtool.errors import CheckError
from qtool.numerics.weight import Weight, dense, row_chunks

log = logging.getLogger(__name__)

LIMIT = 0.01  # bfloat16's rounding is under 0.004, and one code in a hundred that is off by one gives more


class Tally:
    def __init__(self) -> None:
        self._lost, self._whole = defaultdict[str, float](float), defaultdict[str, float](float)

    def add(self, name: str, given: Weight, read: Weight) -> None:
        for rows in row_chunks(given.shape) if len(given.shape) == 2 else [slice(None)]:
            values = dense(given[rows])
            self._lost[name] += float((dense(read[rows]) - values).square().sum(dtype=torch.float64))
            self._whole[name] += float(values.square().sum(dtype=torch.float64))

    def report(self, cause: str) -> float:
        """The worst tensor's relative distance, which is said unless it is zero."""
        distances = {
            name: math.sqrt(lost / max(self._whole[name], 1e-30)) for name, lost in self._lost.items()
        }
        for name, distance in distances.items():
            if not distance <= LIMIT:
                raise CheckError(
                    f"{name} would change by {distance:.1%}, because {cause}. The output was not kept. "
                    "Export the float model with --quant, which solves on the format's own grid."
                )
        if worst := max(distances.values(), default=0.0):
            log.warning("No code changed, but %s, which moves a tensor by up to %.2g%%.", cause, 100 * worst)
        return worst
