"""GPTQ (Frantar et al., 2022), aimed at the float model's output as in Qronos (Zhang et al., 2025).

Groups are static: their grids are fixed before the solve, so activation order leaves no trace in the file.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from qtool.spec import Scheme
from qtool.weight import QuantizedWeight, fit_grid, from_grid, nearest, row_chunks

CORRECTION = 0.5  # the share of earlier layers' error that a layer tries to undo
SHRINKS = [0.78 + 0.025 * step for step in range(13)]


class UnsolvableError(Exception):
    """The calibration data says nothing usable about this layer."""


@dataclass(frozen=True)
class Factor:
    """U'U is the inverse of the damped Hessian, with its columns in `order`."""

    U: Tensor
    order: Tensor
    damping: float


def factorize(H: Tensor, percdamp: float, actorder: bool) -> Factor:
    """Raises the damping for as long as float32 cannot invert H."""
    diagonal = H.diagonal()
    mean = float(diagonal.mean())
    if not 0 < mean < torch.inf:
        raise UnsolvableError("its inputs are all zero" if mean == 0 else "its inputs overflow")
    order = (
        diagonal.argsort(descending=True, stable=True) if actorder else torch.arange(len(H), device=H.device)
    )
    backward = order.flip(0)
    for damping in [percdamp, *(more for more in (0.01, 0.1, 1.0) if more > percdamp)]:
        damped = H[backward[:, None], backward]
        damped.diagonal().add_(damping * mean)
        # Factoring H back to front gives the inverse of U, which saves two of three cubic steps.
        L, failed = torch.linalg.cholesky_ex(damped)
        if not failed and bool((L.diagonal().square() > 1e-5 * damped.diagonal()).all()):
            identity = torch.eye(len(H), device=H.device, out=damped)
            return Factor(torch.linalg.solve_triangular(L, identity, upper=False).flip(0, 1), order, damping)
    raise UnsolvableError("its Hessian cannot be inverted")


def search_grid(W: Tensor, importance: Tensor, scheme: Scheme, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Scales and zeros [N, G, 1] with the least rounding error, weighted by each column's importance."""
    size = scheme.group(W.shape[1])
    importance = (importance / importance.max()).reshape(-1, size)
    found = []
    for rows in row_chunks(W.shape, 1 << 17 if W.is_cpu else 1 << 26):
        groups = W[rows].unflatten(1, (-1, size))
        grids = [fit_grid(groups, scheme, dtype, shrink) for shrink in SHRINKS]
        errors = [
            nearest(groups, s, z, scheme)
            .sub_(z)
            .mul_(s)
            .sub_(groups)
            .square_()
            .mul_(importance)
            .sum(-1, True)
            for s, z in grids
        ]
        best = torch.cat(errors, -1).argmin(-1, keepdim=True)
        found.append([torch.cat(choices, -1).gather(-1, best) for choices in zip(*grids, strict=True)])
    return torch.cat([scales for scales, _ in found]), torch.cat([zeros for _, zeros in found])


def solve(weight: Tensor, drift: Tensor, factor: Factor, scheme: Scheme, blocksize: int) -> QuantizedWeight:
    U, order = factor.U, factor.order
    restore = order.argsort()
    W = weight.float() + CORRECTION * (drift[:, order] @ U.T @ U)[:, restore]
    scales, zeros = search_grid(W, U.diagonal()[restore] ** -2, scheme, weight.dtype)

    # From here a column of the weight is a row, so that each step reads contiguous memory.
    W = W.T[order].contiguous()
    S, Z = scales.squeeze(-1).T.contiguous(), zeros.squeeze(-1).T.contiguous()
    group = (order // scheme.group(len(W))).tolist()
    U = U / U.diagonal()[:, None]
    Q = torch.empty_like(W)
    for start in range(0, len(W), blocksize):
        end = min(start + blocksize, len(W))
        Err = torch.empty_like(W[start:end])
        for i in range(start, end):
            w = torch.addmv(W[i], Err[: i - start].T, U[start:i, i], alpha=-1)
            s, z = S[group[i]], Z[group[i]]
            Q[i] = q = nearest(w, s, z, scheme)
            torch.addcmul(w, q.sub_(z), s, value=-1, out=Err[i - start])
        W[end:].addmm_(U[start:end, end:].T, Err, alpha=-1)
    result = from_grid(Q[restore].T.contiguous(), scales, zeros, scheme, weight.dtype)
    if not (W.isfinite().all() and result.scales.isfinite().all()):
        raise UnsolvableError("its solution is not finite")
    return result
