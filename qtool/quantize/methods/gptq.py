"""GPTQ (Frantar et al., 2022), then coordinate descent on its codes and scales.

Groups are static: their grids are fixed before the solve, so activation order leaves no trace in the file.
Inside, a weight is transposed, so that each step reads contiguous memory.
"""

import torch
from torch import Tensor

from qtool.numerics.weight import QuantizedWeight, from_grid, nearest
from qtool.quantize.methods import clipping, scaling
from qtool.quantize.methods.hessian import Hessian, UnsolvableError
from qtool.quantize.methods.interface import Method
from qtool.spec import Scheme

PASSES = 2
EXPONENTS = (0.25, 0.75)  # of its channel scales
_SPAN = 192  # rows of H to a product, which with fewer waits on memory


def solve(W: Tensor, hessian: Hessian, scheme: Scheme, dtype: torch.dtype, blocksize: int) -> QuantizedWeight:
    size = scheme.group(W.shape[1])
    importance = hessian.U.diagonal()[hessian.order.argsort()] ** -2
    importance = (importance / importance.max()).reshape(-1, size)
    grid = clipping.search(W, lambda error: error.square_().mul_(importance).sum(-1), scheme, dtype)
    W, S, Z = (each.flatten(1).T.contiguous() for each in (W, *grid))
    Q = _sweep(W, S, Z, hessian, scheme, blocksize)
    for _ in range(PASSES):
        _refit_scales(W, Q, S, Z, hessian, dtype)
        _refit_codes(W, Q, S, Z, hessian, scheme, blocksize)
    if not (Q.isfinite().all() and S.isfinite().all()):
        raise UnsolvableError("its solution is not finite")
    Q, S, Z = (each.T.contiguous() for each in (Q, S, Z))
    return from_grid(Q, S[..., None], Z[..., None], scheme, dtype)


def _sweep(W: Tensor, S: Tensor, Z: Tensor, hessian: Hessian, scheme: Scheme, blocksize: int) -> Tensor:
    """Round each column in turn, and move its error onto those that are left."""
    W = W[hessian.order]
    group = (hessian.order // scheme.group(len(W))).tolist()
    Q = torch.empty_like(W)
    for start in range(0, len(W), blocksize):
        end = min(start + blocksize, len(W))
        Err = torch.empty_like(W[start:end])
        U = hessian.U[start:end, start:] / hessian.U.diagonal()[start:end, None]
        for i in range(start, end):
            w = torch.addmv(W[i], Err[: i - start].T, U[: i - start, i - start], alpha=-1)
            s, z = S[group[i]], Z[group[i]]
            Q[i] = q = nearest(w, s, z, scheme)
            torch.addcmul(w, q.sub_(z), s, value=-1, out=Err[i - start])
        W[end:].addmm_(U[:, end - start :].T, Err, alpha=-1)
    return Q[hessian.order.argsort()]


def _error(W: Tensor, Q: Tensor, S: Tensor, Z: Tensor) -> Tensor:
    return W - (Q.unflatten(0, (len(S), -1)) - Z[:, None]).mul_(S[:, None]).flatten(0, 1)


def _refit_scales(W: Tensor, Q: Tensor, S: Tensor, Z: Tensor, hessian: Hessian, dtype: torch.dtype) -> None:
    """Give each group in turn its least-squares scale, as stored."""
    error, size = _error(W, Q, S, Z), len(W) // len(S)
    span = size * -(-_SPAN // size)
    for start in range(0, len(W), span):
        end = min(start + span, len(W))
        pull = (H := hessian.rows(slice(start, end))) @ error
        for g in range(start // size, end // size):
            columns = slice(g * size, (g + 1) * size)
            levels, own, H = Q[columns] - Z[g], H[:size, columns], H[size:]
            step = (levels * pull[:size]).sum(0) / (levels * (own @ levels)).sum(0)
            fitted = (S[g] + step).to(dtype).float()
            fitted = fitted.where((fitted > 0) & fitted.isfinite(), S[g])
            error[columns] -= levels.mul_(fitted - S[g])
            pull = pull[size:].addmm_(H[:, columns], levels, alpha=-1)
            S[g] = fitted


def _refit_codes(
    W: Tensor, Q: Tensor, S: Tensor, Z: Tensor, hessian: Hessian, scheme: Scheme, blocksize: int
) -> None:
    """Give each column in turn its best codes, now that all the others are known."""
    error, size, top = _error(W, Q, S, Z), len(W) // len(S), (1 << scheme.bits) - 1
    for start in range(0, len(W), blocksize):
        end = min(start + blocksize, len(W))
        rows = hessian.rows(slice(start, end)).div_(hessian.diagonal[start:end, None])
        wanted, moved = rows @ error, torch.empty_like(W[start:end])
        for i in range(start, end):
            at, s, old = i - start, S[i // size], Q[i]
            step = torch.addmv(wanted[at], moved[:at].T, rows[at, start:i], alpha=-1)
            new = torch.addcdiv(old, step, s).round_().clamp_(0, top)
            torch.mul(new - old, s, out=moved[at])
            old.copy_(new)
        error[start:end] -= moved


METHOD = Method(
    solve=lambda rows, hessian: solve(rows.W, hessian, rows.recipe.scheme, rows.dtype, rows.recipe.blocksize),
    scales=lambda rows, inputs, settle: settle(scaling.Balance(rows.W, inputs.hessian).scales(*EXPONENTS)),
    needs_scales=False,
)
