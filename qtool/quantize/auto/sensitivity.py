"""How much each scheme of each input group would add to the model's KL divergence.

To second order, independent weight errors E cost sum(F * E^2) / 2, where F is the diagonal of the Fisher
information: the squared gradient of a sequence's loss, on labels that the model itself drew.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from qtool.errors import CheckError
from qtool.kernels import Backend
from qtool.models.config import EMBEDDING, FINAL_NORM, HEAD
from qtool.models.layers import Branch, PackedLinear, mixer, read_norm
from qtool.models.layout import BranchLayout, InputGroup, branch_layouts, branch_shapes
from qtool.models.pretrained import Pretrained
from qtool.models.rope import SequenceRopes
from qtool.numerics.grids import grid_of
from qtool.numerics.weight import dense, row_chunks
from qtool.quantize.methods.hessian import SHRINKAGE
from qtool.spec import Scheme
from qtool.system.memory import Spill, release
from qtool.system.progress import Progress, silent

TOKENS = 4096
LENGTH = 512
ROWS = 256  # of a matrix, drawn to stand for all of them
# Coarse stand-ins for GPTQ's damping and, by bits, for its search of scales.
_DAMPING = 0.01
_SHRINKS = {2: (0.85, 0.7, 0.55, 0.4), 3: (1.0, 0.87, 0.74, 0.6), 4: (1.0, 0.93, 0.86, 0.78), 8: (1.0,)}

Unit = tuple[str, ...]  # modules of one input group
Losses = dict[Unit, dict[Scheme, float]]


def measure(
    model: Pretrained,
    candidates: Mapping[Unit, Sequence[Scheme]],
    sequences: Sequence[list[int]],
    gptq: bool,
    device: torch.device,
    progress: Progress = silent,
    seed: int = 0,
    scratch: Path | None = None,
) -> Losses:
    """The predicted KL, in nats a token, of quantizing one unit alone, by GPTQ or by rounding."""
    losses: Losses = {}
    # Of the attention kernels, only the plain one has a deterministic gradient on a GPU.
    with torch.inference_mode(False), sdpa_kernel(SDPBackend.MATH):
        walk = _Walk(model, _sample(sequences), device, scratch)
        for group, weights, inputs, gradients in walk.groups(progress, seed):
            units = [unit for unit in candidates if unit[0] in group.rows]
            if units and gptq:
                inputs = _innovations(torch.cat(list(inputs))).split(walk.lengths)
            pieces = zip(*(each.split(list(group.rows.values()), 1) for each in gradients), strict=True)
            by_module = dict(zip(group.rows, pieces, strict=True))
            for unit in units:
                losses[unit] = dict.fromkeys(candidates[unit], 0.0)
                for module in unit:
                    weight = weights[f"{module}.weight"]
                    rows, fisher = _draw_rows(weight, _fisher(inputs, by_module[module]))
                    for scheme in candidates[unit]:
                        losses[unit][scheme] += _loss(rows, fisher, scheme, model.checkpoint.dtype, gptq)
                if not math.isfinite(sum(losses[unit].values())):
                    raise CheckError(
                        f"The model overflows on the calibration text, so {unit[0]} cannot be measured. "
                        "Calibrate on other text, or name a scheme instead of linear:auto."
                    )
    return losses


def _sample(sequences: Sequence[list[int]]) -> list[list[int]]:
    chosen, left = [], TOKENS
    for sequence in sequences:
        if piece := sequence[: min(left, LENGTH)]:
            chosen.append(piece)
            left -= len(piece)
    return chosen


class _Walk:
    """Forward and then backward through the float model, with one branch's weights in memory."""

    def __init__(
        self, model: Pretrained, sequences: list[list[int]], device: torch.device, scratch: Path | None
    ) -> None:
        self.scratch = scratch  # each branch's input waits on disk for the way back
        self.model, self.config, self.sequences, self.device = model, model.config, sequences, device
        self.lengths = [len(sequence) for sequence in sequences]
        self.backend = Backend(device, torch.float32, fused=False)
        self.ropes = SequenceRopes(self.config, LENGTH, device)

    def groups(
        self, progress: Progress, seed: int
    ) -> Iterator[tuple[InputGroup, dict[str, Tensor], Sequence[Tensor], Sequence[Tensor]]]:
        """From the last group to the first: its weights, and each sequence's input and output gradient."""
        layouts = branch_layouts(self.config)
        task, steps = "Measuring sensitivity", 2 * len(layouts)
        embedding = self.model.matrix(EMBEDDING)
        streams = [
            dense(embedding[torch.tensor(ids)]).to(self.device) * self.config.embedding_gain
            for ids in self.sequences
        ]
        del embedding
        kept, spill = [], Spill(2 * len(layouts) * sum(self.lengths) * self.config.hidden, self.scratch)
        for done, layout in enumerate(layouts):
            progress(task, done, steps)
            kept.append([spill.put(x.to("cpu", torch.bfloat16)) for x in streams])
            branch = Branch(self.config, layout, self._read(layout), self.backend, LENGTH)
            streams = [branch(x, self._positions(x), self.ropes.table(layout.rope, len(x))) for x in streams]
        del branch
        gradients = self._head_gradients(streams, seed)
        for done, layout in enumerate(reversed(layouts), len(layouts)):
            progress(task, done, steps)
            weights = self._read(layout)
            normed, inner, mixed, outer, earlier = self._backward(layout, weights, kept.pop(), gradients)
            yield layout.out_proj, weights, mixed, outer
            yield layout.in_proj, weights, normed, inner
            gradients = earlier
            del weights, normed, inner, mixed, outer
            spill.rest()
            release()
        progress(task, steps, steps)

    def _read(self, layout: BranchLayout) -> dict[str, Tensor]:
        read = self.model.checkpoint.tensor
        return {name: read(name).to(self.device).float() for name, _ in branch_shapes(self.config, layout)}

    def _positions(self, x: Tensor) -> Tensor:
        return torch.arange(len(x), device=self.device)

    def _head_gradients(self, streams: Sequence[Tensor], seed: int) -> Sequence[Tensor]:
        generator = torch.Generator().manual_seed(seed % 2**64)
        norm = read_norm(self.config, FINAL_NORM, self.model.checkpoint, self.backend)
        weight = self.model.matrix(HEAD).to(self.device)
        head = PackedLinear(weight, None, self.backend)
        gain, cap = self.config.logit_gain, self.config.logit_cap
        gradients: list[Tensor] = []
        for x in streams:
            normed = norm(x.requires_grad_())
            logits = self.backend.ops.rescale(head(normed.detach()), gain, cap)
            p = logits.softmax(-1)
            draws = torch.rand(len(x), 1, generator=generator)
            labels = torch.searchsorted(p.cpu().cumsum(-1), draws).clamp(max=p.shape[1] - 1)
            p[self._positions(x), labels.flatten().to(self.device)] -= 1
            p *= gain * (1 - logits.div_(cap).square_()) if cap else gain
            back = torch.zeros_like(x)
            for rows in row_chunks(weight.shape):
                back.addmm_(p[:, rows], dense(weight[rows]))
            gradients += torch.autograd.grad(normed, x, back)
        return gradients

    def _backward(
        self,
        layout: BranchLayout,
        weights: Mapping[str, Tensor],
        streams: Sequence[Tensor],
        gradients: Sequence[Tensor],
    ) -> Iterator[Sequence[Tensor]]:
        """For all sequences: each group's input and gradient, and the stream's gradient."""
        branch = Branch(self.config, layout, weights, self.backend, LENGTH)
        out_proj = torch.cat([weights[f"{module}.weight"] for module in layout.out_proj.rows])
        results = []
        for stream, gradient in zip(streams, gradients, strict=True):
            x = stream.to(self.device).float().requires_grad_()
            normed = branch.norm(x)
            inner = branch.in_proj(normed)
            mix = mixer(self.config, layout, weights, self.backend, len(x))  # a used cache holds its graph
            mixed = mix(inner, self._positions(x), self.ropes.table(layout.rope, len(x)))
            outer = gradient
            if branch.post_norm:
                y = branch.out_proj(mixed.detach()).requires_grad_()
                (outer,) = torch.autograd.grad(branch.post_norm(y), y, gradient)
            at_inner, at_x = torch.autograd.grad(mixed, (inner, x), outer @ out_proj)
            results.append((normed.detach(), at_inner, mixed.detach(), outer, gradient + at_x))
        return zip(*results, strict=True)


def _innovations(X: Tensor) -> Tensor:
    """What is left of each input channel when the channels that GPTQ solves after it have predicted it.

    A column's rounding error reaches the output only through that. A regression on many channels would fit
    these few tokens exactly, so wide inputs go in slices, and the residuals get their lost variance back.
    """
    damping = _DAMPING * X.square().sum(0).mean() + 1e-20
    for part in X.split(max(len(X) // 2, 1), 1):
        order = part.square().sum(0).argsort(stable=True)
        ordered = part[:, order]
        H = ordered.T @ ordered
        H.diagonal().div_(1 - SHRINKAGE).add_(damping)
        L, failed = torch.linalg.cholesky_ex(H)
        if not failed:
            fitted = torch.arange(len(H), device=X.device) / len(X)
            white = torch.linalg.solve_triangular(L.T, ordered, upper=True, left=False)
            part[:, order] = white * (L.diagonal() * (1 - fitted).rsqrt())
    return X


def _fisher(inputs: Sequence[Tensor], gradients: Sequence[Tensor]) -> Tensor:
    """Half the Fisher diagonal, a token. Squaring by sequence counts errors that attention adds up."""
    total = inputs[0].new_zeros(gradients[0].shape[1], inputs[0].shape[1])
    for x, gradient in zip(inputs, gradients, strict=True):
        total += (gradient.T @ x).square_()
    return total / (2 * sum(map(len, inputs)))


def _draw_rows(weight: Tensor, fisher: Tensor) -> tuple[Tensor, Tensor]:
    """Rows drawn in proportion to their likely loss, and their Fisher scaled to keep the expected sum."""
    mass = (fisher.sum(1) * weight.square().mean(1)).cpu().double()
    if len(weight) <= ROWS or not 0 < mass.sum() < math.inf:
        return weight, fisher
    share = mass / mass.sum()
    rows, counts = torch.searchsorted(share.cumsum(0), (torch.arange(ROWS) + 0.5) / ROWS).unique(
        return_counts=True
    )
    return weight[rows], fisher[rows] * (counts / (ROWS * share[rows])).float().to(fisher.device)[:, None]


def _loss(weight: Tensor, fisher: Tensor, scheme: Scheme, dtype: torch.dtype, search: bool) -> float:
    groups, fisher = (each.unflatten(1, (-1, scheme.group(weight.shape[1]))) for each in (weight, fisher))
    columns = fisher.sum(0)
    grid = grid_of(scheme, dtype)
    merits, losses = [], []
    for shrink in _SHRINKS[scheme.bits] if search else (1.0,):
        error = grid.rounding_error(groups, grid.span(groups, shrink)).square_()
        merits.append((error * columns).sum(-1, keepdim=True))
        losses.append(error.mul_(fisher).sum(-1, keepdim=True))
    return float(torch.cat(losses, -1).gather(-1, torch.cat(merits, -1).argmin(-1, keepdim=True)).sum())
