"""The arithmetic of each kind of adapter.

Each function turns a lazy tensor into another, whose rows are computed in float32 as they are read.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache

import torch
from torch import Tensor

from qtool.checkpoint import zeroed_tensors
from qtool.errors import InputError
from qtool.formats.stored import ALL, Stored
from qtool.numerics.weight import row_chunks

Parts = Mapping[str, Stored]
_TINY = torch.finfo(torch.float32).tiny


def _values(stored: Stored, rows: slice = ALL) -> Tensor:
    values = stored.read(torch.float32, rows)
    if not values.isfinite().all():
        raise InputError(f"{stored.name} in {stored.file} holds NaN or infinite values. Use an earlier save.")
    return values


def changed(base: Stored, change: Callable[[Tensor, slice], Tensor]) -> Stored:
    """`change` is given a copy of some of the base's rows, and their place."""
    return replace(base, fetch=lambda rows: change(base.read(torch.float32, rows), rows))


def lora(base: Stored, parts: Parts, scaling: float, *, embedding: bool) -> Stored:
    """W + scaling * B A. An embedding is stored as the transpose of that."""

    def change(weight: Tensor, rows: slice) -> Tensor:
        down = _values(parts["lora_a"])
        up = _values(parts["lora_b"])
        if not down.any() and not up.any():  # Training starts with one of the two at zero, and never both.
            raise zeroed_tensors.refusal(parts["lora_a"])
        if embedding:
            return weight.addmm_(down.T[rows].contiguous(), up.T.contiguous(), alpha=scaling)
        return weight.addmm_(up[rows], down, alpha=scaling)

    return changed(base, change)


def dora(direction: Stored, magnitude: Stored, *, embedding: bool) -> Stored:
    """Give the weights of each output the trained length (Liu et al., 2024)."""

    @cache
    def column_norms() -> Tensor:
        squares = torch.zeros(direction.shape[1])
        for rows in row_chunks(direction.shape, 1 << 22):
            squares += direction.read(torch.float32, rows).square_().sum(0)
        return squares.sqrt()

    def change(weight: Tensor, rows: slice) -> Tensor:
        if embedding:  # Its outputs are its columns.
            return weight.div_(column_norms().clamp(min=_TINY)).mul_(_values(magnitude))
        norms = weight.norm(dim=1, keepdim=True).clamp(min=_TINY)
        return weight.div_(norms).mul_(_values(magnitude)[rows, None])

    return changed(direction, change)


def pissa_residual(base: Stored, rank: int) -> Stored:
    """The base less its largest singular components, which PiSSA moves into the adapter before training."""

    @cache
    def directions() -> Tensor:
        return torch.linalg.svd(base.read(torch.float32), full_matrices=False).Vh[:rank].clone()

    return changed(base, lambda weight, _: weight.addmm_(weight @ directions().T, directions(), alpha=-1))


def olora_residual(base: Stored, rank: int, scaling: float) -> Stored:
    """The base less scaling * Q[:, :rank] R[:rank], where W = Q R, which OLoRA moves into the adapter."""

    @cache
    def factors() -> tuple[Tensor, Tensor]:
        weight = base.read(torch.float32)
        basis = torch.linalg.qr(weight[:, :rank]).Q  # These columns of Q depend on no later column of W.
        return basis, basis.T @ weight

    return changed(base, lambda weight, rows: weight.addmm_(factors()[0][rows], factors()[1], alpha=-scaling))


def adalora(base: Stored, parts: Parts, scaling: float) -> Stored:
    """W + scaling * B diag(E) A (Zhang et al., 2023)."""

    def change(weight: Tensor, rows: slice) -> Tensor:
        down = _values(parts["lora_a"]) * _values(parts["lora_e"])
        return weight.addmm_(_values(parts["lora_b"], rows), down, alpha=scaling)

    return changed(base, change)


def vera(base: Stored, parts: Parts) -> Stored:
    """W + diag(b) B diag(d) A, where only the vectors b and d were trained (Kopiczko et al., 2024)."""
    outputs, inputs = base.shape

    def change(weight: Tensor, rows: slice) -> Tensor:
        down = _values(parts["vera_lambda_d"])[:, None] * _values(parts["vera_a"])[:, :inputs]
        up = _values(parts["vera_lambda_b"])[:, None] * _values(parts["vera_b"])[:outputs]
        return weight.addmm_(up[rows], down)

    return changed(base, change)


def oft(base: Stored, triangles: Stored, *, size: int, terms: int | None) -> Stored:
    """W R^T, where R turns each run of `size` inputs by the Cayley transform of a skew-symmetric Q.

    That is (I - Q) (I + Q)^-1. With `terms`, it is PEFT's series I + 2 Q + 2 Q^2 + ... + Q^(terms - 1).
    """

    def rotations() -> Tensor:
        upper = torch.zeros(triangles.shape[0], size, size)
        upper[:, *torch.triu_indices(size, size, 1)] = _values(triangles)
        skew = upper - upper.mT
        identity = torch.eye(size).expand_as(skew)
        if terms is None:
            return torch.linalg.solve(identity + skew, identity - skew)
        coefficients = [2.0] * (terms - 1)
        if terms > 2:  # PEFT takes three terms to mean four.
            coefficients = [2.0] * max(terms - 2, 2) + [1.0]
        series = identity.clone()
        for power, coefficient in enumerate(coefficients, 1):
            series += coefficient * skew.matrix_power(power)
        return series

    def change(weight: Tensor, _: slice) -> Tensor:
        runs = weight.view(len(weight), -1, size).transpose(0, 1)
        return (runs @ rotations().mT).transpose(0, 1).flatten(1)

    return changed(base, change)


def loha(base: Stored, parts: Parts, scaling: float) -> Stored:
    """W plus the elementwise product of two low-rank matrices."""

    def change(weight: Tensor, rows: slice) -> Tensor:
        first = _values(parts["hada_w1_a"], rows) @ _values(parts["hada_w1_b"])
        second = _values(parts["hada_w2_a"], rows) @ _values(parts["hada_w2_b"])
        return weight.addcmul_(first, second, value=scaling)

    return changed(base, change)


def lokr(base: Stored, parts: Parts, scaling: float) -> Stored:
    """W plus the Kronecker product of two matrices, each of which is stored whole or as two factors."""

    def matrix(name: str) -> Tensor:
        if name in parts:
            return _values(parts[name])
        return _values(parts[f"{name}_a"]) @ _values(parts[f"{name}_b"])

    def change(weight: Tensor, rows: slice) -> Tensor:
        outer = matrix("lokr_w1")
        inner = matrix("lokr_w2")
        index = torch.arange(base.shape[0])[rows]
        product = outer[index // len(inner), :, None] * inner[index % len(inner), None, :]
        return weight.add_(product.flatten(1), alpha=scaling)

    return changed(base, change)


def ia3(base: Stored, gains: Stored) -> Stored:
    """A row of gains scales a linear's inputs. A column scales its outputs, and so its bias too."""

    def change(weight: Tensor, rows: slice) -> Tensor:
        if gains.shape[0] == 1:
            return weight.mul_(_values(gains))
        column = _values(gains, rows)
        return weight.mul_(column if weight.dim() == 2 else column.flatten())

    return changed(base, change)


def added(base: Stored, update: Stored, scaling: float) -> Stored:
    return changed(base, lambda values, rows: values.add_(_values(update, rows), alpha=scaling))


def with_rows(base: Stored, indices: Sequence[int], trained: Stored) -> Stored:
    """A table in which the rows at `indices` are replaced."""

    def change(weight: Tensor, rows: slice) -> Tensor:
        start, stop, _ = rows.indices(base.shape[0])
        index = torch.tensor(indices)
        inside = (index >= start) & (index < stop)
        weight[index[inside] - start] = _values(trained)[inside]
        return weight

    return changed(base, change)


def resized(base: Stored, height: int) -> Stored:
    """A table that is cut to so many rows, or extended with zeros."""

    def fetch(rows: slice) -> Tensor:
        start, stop, _ = rows.indices(height)
        values = torch.zeros(stop - start, base.shape[1])
        kept = min(stop, base.shape[0]) - start
        if kept > 0:
            values[:kept] = base.read(torch.float32, slice(start, start + kept))
        return values

    return replace(base, shape=(height, base.shape[1]), fetch=fetch)


def zero_bias(weight: Stored) -> Stored:
    height = weight.shape[0]
    return replace(weight, shape=(height,), fetch=lambda rows: torch.zeros(height)[rows])
