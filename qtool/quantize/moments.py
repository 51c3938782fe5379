"""What calibration learns about an input group.

X is the group's input in the float model, and Z in the model quantized so far. Both are [tokens, K].
"""

import torch
from torch import Tensor

_STRIP = 192  # columns of Z'Z at a time: wide enough for a fast product, narrow enough to skip most of a half


class Moments:
    """H = Z'Z, and D = E'Z, where E is the float model's output minus the float weights' output on Z."""

    def __init__(self, weight: Tensor) -> None:
        self.weight = weight
        self._upper = weight.new_zeros(weight.shape[1], weight.shape[1])
        self._drift: Tensor | None = None
        self._cross: Tensor | None = None

    def add(self, x: Tensor, z: Tensor, residual_error: Tensor | None = None) -> None:
        """`residual_error` is the float residual stream minus ours, for a layer that adds to it."""
        for start in range(0, z.shape[1], _STRIP):
            self._upper[start : start + _STRIP, start:].addmm_(z[:, start : start + _STRIP].T, z[:, start:])
        if residual_error is None:  # E'Z = W (X - Z)'Z, and W can wait
            self._cross = _accumulate(self._cross, x - z, z)
        else:
            self._drift = _accumulate(self._drift, torch.addmm(residual_error, x - z, self.weight.T), z)

    def hessian(self) -> Tensor:
        return self._upper.triu().add_(self._upper.triu(1).T)

    def drift(self, rows: slice) -> Tensor:
        if self._cross is not None:
            return self.weight[rows] @ self._cross
        assert self._drift is not None
        return self._drift[rows]


def _accumulate(total: Tensor | None, a: Tensor, b: Tensor) -> Tensor:
    return a.T @ b if total is None else total.addmm_(a.T, b)
