"""The Hessian of a linear's output error, made safe to invert, and the weights that a solver should aim at.

A ' marks a transpose.

Z [tokens, columns] is a linear's input on the calibration text. If a row w of its weight becomes q, the
squared error of that output is (w - q) Z'Z (w - q)'. So the Hessian is proportional to the Gram matrix Z'Z,
which is called `gram` here. Solvers use a regularized form of it:

    H_ij = (1 - SHRINKAGE) gram_ij                  for i != j
    H_ii = gram_ii + damping * mean(diag(gram))

These matrices are the largest things in memory, so the functions below work in place, or in strips.
"""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from qtool.numerics.precision import full_precision

SHRINKAGE = 0.5  # Correlations are trusted less than variances, since other text has other ones.
# This scales a linear's correction of earlier error. At 1 - SHRINKAGE, the correction is ridge regression
# with the penalty diag(gram), and above that it can overshoot.
CORRECTION = 0.5
STRIP_WIDTH = 192  # This is wide enough for a fast product, and narrow enough to skip most of a triangle.

_FALLBACK_DAMPINGS = (0.01, 0.1, 1.0)
_SMALLEST_PIVOT = 1e-10  # Below this share of the mean diagonal, float32 has lost a pivot to rounding.
_LARGEST_DIRECT_INVERSE = 256
_REVERSED_AT_ONCE = 1 << 20


class UnsolvableError(Exception):
    """The calibration data says nothing usable about this linear."""


@dataclass(frozen=True)
class Hessian:
    """The factor of H's inverse. H itself is not kept: `rows` rebuilds a part of it from `gram`."""

    gram: Tensor
    U: Tensor
    """The upper triangle for which U'U = H^-1, when H's rows and columns are taken in `sweep_order`."""
    sweep_order: Tensor
    """The columns, in the order in which GPTQ rounds them."""
    damping: float
    operand_dtype: torch.dtype = torch.float32
    """The dtype of the large products with H, U or `gram`. Those within GPTQ's sweep are always float32."""
    groupsize: int = 1
    """`sweep_order` finishes each group of this many neighbouring columns before it starts another."""

    @property
    def stored_order(self) -> Tensor:
        """The inverse of `sweep_order`. Indexing by it puts swept columns back in the weight's order."""
        return self.sweep_order.argsort()

    @cached_property
    def diagonal(self) -> Tensor:
        return self.gram.diagonal() + self.damping * mean_diagonal(self.gram)

    def rows(self, span: slice) -> Tensor:
        """Return these rows of H, in a new tensor."""
        rows = self.gram[span] * (1 - SHRINKAGE)
        rows.diagonal(span.start).copy_(self.diagonal[span])
        return rows

    def diagonal_blocks(self, size: int) -> Tensor:
        """Return the squares on H's diagonal, as [columns / size, size, size]."""
        tiles = self.gram.unflatten(1, (-1, size)).unflatten(0, (-1, size))
        blocks = (tiles.diagonal(dim1=0, dim2=2).permute(2, 0, 1) * (1 - SHRINKAGE)).contiguous()
        blocks.diagonal(dim1=1, dim2=2).copy_(self.diagonal.view(-1, size))
        return blocks

    def corrected_target(self, weight: Tensor, error_correlation: Tensor) -> Tensor:
        """Return float weights that move the output toward the float model's (Qronos; Zhang et al., 2025).

        Earlier linears are quantized, so even with its float weights W, this linear's output Z W' misses the
        float model's by an error E. The change D that undoes most of it minimises |E - Z D'|^2, so

            D = E'Z (Z'Z)^-1

        `error_correlation` is E'Z. The result is W + CORRECTION * E'Z H^-1, where H^-1 = U'U.
        """
        U = self.U
        dtype = self.operand_dtype
        # The products are transposed, so that their strips and their reordering take whole rows.
        correlation = error_correlation.to(dtype).T.contiguous().index_select(0, self.sweep_order)
        column_strips = strips(len(U))
        # Each product leaves out the part of U that is zero.
        halfway = torch.cat([U[at, at.start :].to(dtype) @ correlation[at.start :] for at in column_strips])
        change = torch.cat([U[: at.stop, at].to(dtype).T @ halfway[: at.stop] for at in column_strips])
        return weight.add(change.index_select(0, self.stored_order).T.contiguous(), alpha=CORRECTION)


def strips(width: int) -> list[slice]:
    """Cover `width` columns with slices of `STRIP_WIDTH`."""
    return [slice(start, min(start + STRIP_WIDTH, width)) for start in range(0, width, STRIP_WIDTH)]


def squared_output(weight: Tensor, gram: Tensor, operand_dtype: torch.dtype = torch.float32) -> float:
    """Return |Z W'|^2 = trace(W gram W') for a float32 weight W, multiplying in `operand_dtype`.

    `gram` is symmetric, so the part above each diagonal block counts twice, and the part below is not read.
    """
    total = 0.0
    operand = weight.to(operand_dtype)
    for strip in strips(len(gram)):
        counted = gram[: strip.stop, strip].to(operand_dtype, copy=True)
        counted[: strip.start] *= 2
        product = (operand[:, : strip.stop] @ counted).float()
        total += float(product.mul_(weight[:, strip]).sum(1).sum(dtype=torch.float64))
    return total


def mean_diagonal(gram: Tensor) -> float:
    """Return the mean of the diagonal, or raise `UnsolvableError` if nothing can be measured against it."""
    mean = float(gram.diagonal().mean())
    if not 0 < mean < torch.inf:
        raise UnsolvableError("its inputs are all zero" if mean == 0 else "its inputs overflow")
    return mean


def regularize(gram: Tensor, damping: float) -> Tensor:
    """Return the whole of H."""
    H = gram * (1 - SHRINKAGE)
    H.diagonal().copy_(gram.diagonal() + damping * mean_diagonal(gram))
    return H


def factorize(
    gram: Tensor,
    percdamp: float,
    actorder: bool,
    groupsize: int = 1,
    *,
    operand_dtype: torch.dtype = torch.float32,
) -> Hessian:
    """Compute U. The damping starts at `percdamp`, and rises for as long as float32 cannot factor H.

    The usual way takes three cubic steps: factor H, invert it, and factor the inverse. This takes one, and
    the inverse of a triangle. Let J be the matrix that reverses the order of the columns, and factor
    J H J = L L'. Then H^-1 = (J L^-1 J)' (J L^-1 J), and J L^-1 J is upper triangular, so it is U.
    """
    if actorder:
        order = _largest_first(gram.diagonal(), groupsize)
    else:
        order = torch.arange(len(gram), device=gram.device)
    backward = order.flip(0)
    # This one buffer holds J H J, then L, and at last U. It is column-major, so that LAPACK makes no copy.
    factor = torch.empty_like(gram).T
    dampings = [percdamp, *(damping for damping in _FALLBACK_DAMPINGS if damping > percdamp)]
    for damping in dampings:
        hessian = Hessian(
            gram=gram,
            U=factor,
            sweep_order=order,
            damping=damping,
            operand_dtype=operand_dtype,
            groupsize=groupsize,
        )
        for strip in strips(len(factor)):
            factor.T[strip] = gram[backward[strip]].index_select(1, backward).mul_(1 - SHRINKAGE)
        factor.diagonal().copy_(hessian.diagonal[backward])
        if _factor_and_invert(factor, least_pivot=_SMALLEST_PIVOT * hessian.diagonal.mean()):
            _reverse(factor.T.view(-1))  # Reversing a matrix's memory reverses both its rows and its columns.
            return hessian
    raise UnsolvableError("its Hessian cannot be inverted")


def _factor_and_invert(matrix: Tensor, *, least_pivot: Tensor) -> bool:
    """Overwrite a matrix L L' with L^-1, and return whether float32 was enough for that."""
    with full_precision():
        _, failed = torch.linalg.cholesky_ex(matrix, out=(matrix, matrix.new_empty((), dtype=torch.int32)))
        if failed or not (matrix.diagonal().square() > least_pivot).all():
            return False
        _invert_lower_triangle(matrix)
    return True


def _largest_first(diagonal: Tensor, groupsize: int) -> Tensor:
    """Order the groups of columns by their inputs' size, and then the columns within each group."""
    groups = diagonal.reshape(-1, groupsize)
    group_order = groups.sum(1).argsort(descending=True, stable=True)
    within = groups[group_order].argsort(dim=1, descending=True, stable=True)
    return (group_order[:, None] * groupsize + within).flatten()


def _reverse(values: Tensor) -> None:
    """Reverse a vector in place."""
    length = len(values)
    for start in range(0, length // 2, _REVERSED_AT_ONCE):
        end = min(start + _REVERSED_AT_ONCE, length // 2)
        front = values[start:end]
        back = values[length - end : length - start]
        reversed_front = front.flip(0)
        front.copy_(back.flip(0))
        back.copy_(reversed_front)


def _invert_lower_triangle(L: Tensor) -> None:
    """Invert L in place. Done by halves, it takes a third of the work of one triangular solve:

    [A 0]^-1   [ A^-1          0   ]
    [C B]    = [-B^-1 C A^-1   B^-1]
    """
    if len(L) <= _LARGEST_DIRECT_INVERSE:
        L.copy_(torch.linalg.solve_triangular(L, torch.eye(len(L), device=L.device), upper=False))
        return
    half = len(L) // 2
    A = L[:half, :half]
    B = L[half:, half:]
    C = L[half:, :half]
    C.copy_(torch.linalg.solve_triangular(B, C, upper=False))
    C.copy_(torch.linalg.solve_triangular(A, C, upper=False, left=False).neg_())
    _invert_lower_triangle(A)
    _invert_lower_triangle(B)
