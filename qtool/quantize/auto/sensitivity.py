"""How much each scheme of each input group would add to the model's KL divergence.

To second order, independent weight errors E cost sum(F * E²) / 2, where F is the diagonal of the Fisher
information: the squared gradient of a sequence's loss, on labels that the model itself drew.
"""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from qtool.errors import CheckError
from qtool.models.native import NativeModel
from qtool.models.pretrained import Pretrained
from qtool.numerics.grids import grid_of
from qtool.numerics.weight import dense
from qtool.quantize.auto.gradients import GradientPass
from qtool.quantize.auto.native_gradients import NativeGradients
from qtool.quantize.methods.hessian import SHRINKAGE
from qtool.spec import Scheme
from qtool.system.progress import Progress, silent

TOKENS = 4096  # So many of the calibration tokens are used,
LENGTH = 512  # in sequences of at most this length.
ROWS = 256  # So many rows of a matrix are drawn to stand for all of them.
_LEAST_EXPERT_ROWS = 8
# These are coarse stand-ins for GPTQ's damping and, for each number of bits, for its search of scales.
_DAMPING = 0.01
_SHRINKS = {2: (0.85, 0.7, 0.55, 0.4), 3: (1.0, 0.87, 0.74, 0.6), 4: (1.0, 0.93, 0.86, 0.78), 8: (1.0,)}

Unit = tuple[str, ...]
"""Modules that get the same scheme: those of one input group, or all of a block's experts."""
Losses = dict[Unit, dict[Scheme, float]]


def measure(
    model: Pretrained,
    candidates: Mapping[Unit, Sequence[Scheme]],
    sequences: Sequence[list[int]],
    *,
    gptq: bool,
    device: torch.device,
    progress: Progress = silent,
    seed: int = 0,
    scratch: Path | None = None,
) -> Losses:
    """Predict the KL, in nats a token, of quantizing each unit alone, by GPTQ or else by rounding."""
    sample = _sample(sequences)
    tokens = sum(map(len, sample))
    unit_of = {module: unit for unit in candidates for module in unit}
    losses = {unit: dict.fromkeys(schemes, 0.0) for unit, schemes in candidates.items()}
    # Of the attention kernels, only the plain one has a deterministic gradient on a GPU.
    with torch.inference_mode(False), sdpa_kernel(SDPBackend.MATH):
        for found in _gradient_pass(model, sample, device=device, scratch=scratch).groups(progress, seed):
            linears = [linear for linear in found.group.linears if linear.name in unit_of]
            if not linears or not found.inputs:
                continue
            inputs = found.inputs
            if gptq:
                inputs = list(_innovations(torch.cat(inputs)).split([len(x) for x in inputs]))
            for linear in linears:
                unit = unit_of[linear.name]
                gradients = [found.group.split(gradient)[linear.name] for gradient in found.gradients]
                weight = dense(model.matrix(linear.name)).to(device).float()
                # A block's experts share one unit, so a few rows of each are enough.
                count = ROWS if linear.expert is None else max(3 * ROWS // len(unit), _LEAST_EXPERT_ROWS)
                rows, fisher = _draw_rows(weight, _fisher(inputs, gradients, tokens), count)
                for scheme in candidates[unit]:
                    loss = _loss(rows, fisher, scheme, dtype=model.checkpoint.dtype, search=gptq)
                    losses[unit][scheme] += loss
                _check_finite(losses[unit], linear.name)
    return losses


def _gradient_pass(
    model: Pretrained, sequences: Sequence[list[int]], *, device: torch.device, scratch: Path | None
) -> GradientPass:
    if isinstance(model, NativeModel):
        return NativeGradients(model, sequences, device=device, scratch=scratch)
    from qtool.models.transformers.model import TransformersModel
    from qtool.quantize.auto.transformers_gradients import TransformersGradients

    assert isinstance(model, TransformersModel)
    return TransformersGradients(model, sequences, device=device, scratch=scratch)


def _check_finite(losses: Mapping[Scheme, float], module: str) -> None:
    if not math.isfinite(sum(losses.values())):
        raise CheckError(
            f"The model overflows on the calibration text, so {module} cannot be measured. "
            "Calibrate on other text, or name a scheme instead of linear:auto."
        )


def _sample(sequences: Sequence[list[int]]) -> list[list[int]]:
    """Return the beginnings of the first sequences, up to TOKENS in all."""
    chosen = []
    tokens_left = TOKENS
    for sequence in sequences:
        if beginning := sequence[: min(tokens_left, LENGTH)]:
            chosen.append(beginning)
            tokens_left -= len(beginning)
    return chosen


def _innovations(inputs: Tensor) -> Tensor:
    """Replace each input channel by what the channels that GPTQ solves after it cannot predict of it.

    A column's rounding error reaches the output only through that remainder. With the channels X in rising
    order of energy and X'X = L L', the remainders are the columns of X inv(L') times the diagonal of L.

    A regression on many channels would fit these few tokens exactly. So wide inputs go in slices, and a
    remainder after k channels and n tokens gets its lost variance back, by the factor 1 / (1 - k / n).
    """
    tokens = len(inputs)
    damping = _DAMPING * inputs.square().sum(0).mean() + 1e-20
    for part in inputs.split(max(tokens // 2, 1), 1):
        order = part.square().sum(0).argsort(stable=True)
        ordered = part[:, order]
        gram = ordered.T @ ordered
        gram.diagonal().div_(1 - SHRINKAGE).add_(damping)
        lower, failed = torch.linalg.cholesky_ex(gram)
        if not failed:
            fitted_share = torch.arange(len(gram), device=inputs.device) / tokens
            whitened = torch.linalg.solve_triangular(lower.T, ordered, upper=True, left=False)
            part[:, order] = whitened * (lower.diagonal() * (1 - fitted_share).rsqrt())
    return inputs


def _fisher(inputs: Sequence[Tensor], gradients: Sequence[Tensor], tokens: int) -> Tensor:
    """Return F / 2 for one token: the sum over sequences of (G'X)², divided by twice the number of tokens.

    Squaring each sequence's gradient, and not each token's, counts the errors that attention adds up.
    """
    total = inputs[0].new_zeros(gradients[0].shape[1], inputs[0].shape[1])
    for x, gradient in zip(inputs, gradients, strict=True):
        total += (gradient.T @ x).square_()
    return total / (2 * tokens)


def _draw_rows(weight: Tensor, fisher: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Draw rows in proportion to their likely loss, and scale their Fisher to keep the expected sum."""
    likely_loss = (fisher.sum(1) * weight.square().mean(1)).cpu().double()
    if len(weight) <= count or not 0 < likely_loss.sum() < math.inf:
        return weight, fisher
    share = likely_loss / likely_loss.sum()
    quantiles = (torch.arange(count) + 0.5) / count
    rows, counts = torch.searchsorted(share.cumsum(0), quantiles).unique(return_counts=True)
    importance = (counts / (count * share[rows])).float().to(fisher.device)
    return weight[rows], fisher[rows] * importance[:, None]


def _loss(weight: Tensor, fisher: Tensor, scheme: Scheme, *, dtype: torch.dtype, search: bool) -> float:
    """Return sum(fisher * E²), where E is the error of rounding `weight` in a scheme.

    With `search`, each group takes the best of a few shrunken ranges. As in GPTQ, that choice knows only how
    much each column matters, and not each weight.
    """
    by_group = (-1, scheme.group(weight.shape[1]))
    groups = weight.unflatten(1, by_group)
    fisher = fisher.unflatten(1, by_group)
    column_importance = fisher.sum(0)
    grid = grid_of(scheme, dtype)
    search_costs = []
    losses = []
    for shrink in _SHRINKS[scheme.bits] if search else (1.0,):
        squared_error = grid.rounding_error(groups, grid.span(groups, shrink)).square_()
        search_costs.append((squared_error * column_importance).sum(-1, keepdim=True))
        losses.append(squared_error.mul_(fisher).sum(-1, keepdim=True))
    best = torch.cat(search_costs, -1).argmin(-1, keepdim=True)
    return float(torch.cat(losses, -1).gather(-1, best).sum())
