"""Random weights that cost almost nothing at any size, with which a model's code shows its structure."""

import math
import zlib
from collections.abc import Mapping

import torch
from torch import Tensor

from qtool.models.transformers.forward_pass import ForwardPass

_RANK = 8


class MadeUpWeights(ForwardPass):
    """Each name has weights of its own, which are the same in every run and every process.

    A matrix multiplies as A M B, where M is 8 x 8 and its own, and A and B are shared by all of its shape.
    """

    def __init__(self, blanks: Mapping[str, Tensor]) -> None:
        """`blanks` has a tensor of each weight's shape and dtype, on the meta device."""
        self.blanks = blanks
        self._made: dict[tuple[str, tuple[int, ...]], Tensor] = {}

    def tensor(self, name: str) -> Tensor:
        blank = self.blanks[name]
        if not blank.is_floating_point():
            return torch.zeros(blank.shape, dtype=blank.dtype)
        if blank.dim() < 2:  # Norms need weights that are far from both 0 and -1.
            return 1 + self._normal(name, *blank.shape).tanh() / 2
        return (self._normal(name, blank.shape[-1]) * self._normal("rows", *blank.shape[:-1], 1)) / 4

    def linear(self, name: str, x: Tensor) -> Tensor:
        rows, width = self.blanks[name].shape
        reduced = x @ self._normal("inputs", width, _RANK) / math.sqrt(width)
        return reduced @ self._normal(name, _RANK, _RANK) @ self._normal("outputs", _RANK, rows) / _RANK

    def rows(self, name: str, ids: Tensor) -> Tensor:
        return torch.sin((ids[..., None] + 1) * self._normal(name, self.blanks[name].shape[1]))

    def _normal(self, seed: str, *shape: int) -> Tensor:
        if (seed, shape) not in self._made:
            generator = torch.Generator().manual_seed(zlib.crc32(seed.encode()))
            self._made[seed, shape] = torch.randn(shape, generator=generator)
        return self._made[seed, shape]
