"""The Hessian Z'Z, made safe to invert, and the weights that it says to aim at."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

SHRINKAGE = 0.5  # correlations are trusted less than variances, since other text has other ones
CORRECTION = 0.5  # the share of earlier layers' error that a layer tries to undo


class UnsolvableError(Exception):
    """The calibration data says nothing usable about this layer."""


@dataclass(frozen=True)
class Hessian:
    """H is Z'Z, shrunk and damped, and is never held whole. U'U is its inverse, with columns in `order`."""

    products: Tensor
    U: Tensor
    order: Tensor
    damping: float

    @cached_property
    def diagonal(self) -> Tensor:
        return self.products.diagonal() + self.damping * mean_energy(self.products)

    def rows(self, span: slice) -> Tensor:
        rows = self.products[span] * (1 - SHRINKAGE)
        rows.diagonal(span.start).copy_(self.diagonal[span])
        return rows

    def blocks(self, size: int) -> Tensor:
        """Those on H's diagonal, [K / size, size, size]."""
        tiles = self.products.unflatten(1, (-1, size)).unflatten(0, (-1, size))
        blocks = (tiles.diagonal(dim1=0, dim2=2).permute(2, 0, 1) * (1 - SHRINKAGE)).contiguous()
        blocks.diagonal(dim1=1, dim2=2).copy_(self.diagonal.view(-1, size))
        return blocks

    def aim(self, weight: Tensor, drift: Tensor) -> Tensor:
        """Weights that move the output toward the float model's, after Qronos (Zhang et al., 2025)."""
        drift, U = drift[:, self.order], self.U
        half = torch.cat([drift[:, s.start :] @ U[s, s.start :].T for s in strips(len(U))], 1)
        whole = torch.cat([half[:, : s.stop] @ U[: s.stop, s] for s in strips(len(U))], 1)
        return weight + CORRECTION * whole[:, self.order.argsort()]


def strips(width: int) -> list[slice]:
    """Columns at a time: wide enough for a fast product, narrow enough to skip most of a triangle."""
    return [slice(start, min(start + 192, width)) for start in range(0, width, 192)]


def energy(M: Tensor, products: Tensor) -> float:
    """The trace of M Z'Z M', from one triangle of Z'Z."""
    total = 0.0
    for s in strips(len(products)):
        row = torch.addmm(M[:, s] @ products[s, s], M[:, : s.start], products[: s.start, s], alpha=2)
        total += float(row.mul_(M[:, s]).sum(dtype=torch.float64))
    return total


def mean_energy(products: Tensor) -> float:
    mean = float(products.diagonal().mean())
    if not 0 < mean < torch.inf:
        raise UnsolvableError("its inputs are all zero" if mean == 0 else "its inputs overflow")
    return mean


def regularize(products: Tensor, damping: float) -> Tensor:
    H = products * (1 - SHRINKAGE)
    H.diagonal().copy_(products.diagonal() + damping * mean_energy(products))
    return H


def factorize(products: Tensor, percdamp: float, actorder: bool) -> Hessian:
    """Raises the damping for as long as float32 cannot invert the result."""
    order = torch.arange(len(products), device=products.device)
    if actorder:
        order = products.diagonal().argsort(descending=True, stable=True)
    backward, L = order.flip(0), torch.empty_like(products).T  # in LAPACK's order, so that it makes no copy
    for damping in [percdamp, *(more for more in (0.01, 0.1, 1.0) if more > percdamp)]:
        hessian = Hessian(products, L, order, damping)
        # Factoring H back to front gives the inverse of U, which saves two of three cubic steps.
        for s in strips(len(L)):
            L.T[s] = products[backward[s]][:, backward].mul_(1 - SHRINKAGE)
        L.diagonal().copy_(hessian.diagonal[backward])
        _, failed = torch.linalg.cholesky_ex(L, out=(L, L.new_empty((), dtype=torch.int32)))
        if not failed and bool((L.diagonal().square() > 1e-10 * hessian.diagonal.mean()).all()):
            _reverse(_invert(L).T.view(-1))
            return hessian
    raise UnsolvableError("its Hessian cannot be inverted")


def _reverse(values: Tensor, step: int = 1 << 20) -> None:
    for start in range(0, half := len(values) // 2, step):
        end = min(start + step, half)
        front, back = values[start:end], values[len(values) - end : len(values) - start]
        kept = front.flip(0)
        front.copy_(back.flip(0))
        back.copy_(kept)


def _invert(L: Tensor) -> Tensor:
    """A lower triangle's inverse, in place. By halves it takes a third of one solve's work."""
    if len(L) <= 256:
        return L.copy_(torch.linalg.solve_triangular(L, torch.eye(len(L), device=L.device), upper=False))
    half = len(L) // 2
    first, second = L[:half, :half], L[half:, half:]
    corner = L[half:, :half]
    corner.copy_(torch.linalg.solve_triangular(second, corner, upper=False))
    corner.copy_(torch.linalg.solve_triangular(first, corner, upper=False, left=False).neg_())
    _invert(first)
    _invert(second)
    return L
