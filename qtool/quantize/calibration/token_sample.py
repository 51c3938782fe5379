"""An evenly spaced sample of the tokens that pass by in batches, however many they turn out to be."""

import torch
from torch import Tensor

_MOST_ROWS = 3072  # At least half as many are kept.


class TokenSample:
    """It is kept on the host, and does not depend on how the tokens are divided into batches."""

    def __init__(self, width: int) -> None:
        self.rows = torch.empty(0, width)
        self._stride = 1
        self._seen = 0

    def add(self, x: Tensor) -> None:
        # Each run of `_stride` tokens gives its last, since a sequence's first token is not typical.
        first = (-self._seen - 1) % self._stride
        self.rows = torch.cat([self.rows, x[first :: self._stride].cpu()])
        self._seen += len(x)
        while len(self.rows) > _MOST_ROWS:
            self.rows = self.rows[1::2]
            self._stride *= 2
