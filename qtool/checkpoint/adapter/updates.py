"""The arithmetic of each kind of adapter.

Each function turns a lazy tensor into another, whose rows are computed in float32 as they are read.
In the formulas, W is the base weight, and A (`down`) and B (`up`) are the adapter's low-rank factors.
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
_CHUNK_ELEMENTS = 1 << 22
_TINY = torch.finfo(torch.float32).tiny


def _values(stored: Stored, rows: slice = ALL) -> Tensor:
    values = stored.read(torch.float32, rows)
    if not values.isfinite().all():
        raise InputError(f"{stored.name} in {stored.file} holds NaN or infinite values. Use an earlier save.")
    return values


def changed(base: Stored, change: Callable[[Tensor, slice], Tensor]) -> Stored:
    """Return a lazy tensor whose rows are `change(a copy of those rows of the base, their slice)`."""
    return replace(base, fetch=lambda rows: change(base.read(torch.float32, rows), rows))


def lora(base: Stored, parts: Parts, scaling: float, *, embedding: bool) -> Stored:
    """Return W + scaling * B A. For an embedding, the update is transposed."""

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
    """Return m * V / |V| for each output's weights V, where m is its trained length (Liu et al., 2024)."""

    @cache
    def column_norms() -> Tensor:
        squares = torch.zeros(direction.shape[1])
        for rows in row_chunks(direction.shape, _CHUNK_ELEMENTS):
            squares += direction.read(torch.float32, rows).square_().sum(0)
        return squares.sqrt()

    def change(weight: Tensor, rows: slice) -> Tensor:
        if embedding:  # Its outputs are its columns.
            return weight.div_(column_norms().clamp(min=_TINY)).mul_(_values(magnitude))
        norms = weight.norm(dim=1, keepdim=True).clamp(min=_TINY)
        return weight.div_(norms).mul_(_values(magnitude)[rows, None])

    return changed(direction, change)


def pissa_residual(base: Stored, rank: int) -> Stored:
    """Return W - W V V^T, where V has the first `rank` right singular vectors of W.

    PiSSA moves those largest components into the adapter before training.
    """

    @cache
    def directions() -> Tensor:
        return torch.linalg.svd(base.read(torch.float32), full_matrices=False).Vh[:rank].clone()

    def change(weight: Tensor, _: slice) -> Tensor:
        return weight.addmm_(weight @ directions().T, directions(), alpha=-1)

    return changed(base, change)


def olora_residual(base: Stored, rank: int, scaling: float) -> Stored:
    """Return W - scaling * Q[:, :rank] R[:rank], where W = Q R. OLoRA moves that part into the adapter."""

    @cache
    def factors() -> tuple[Tensor, Tensor]:
        weight = base.read(torch.float32)
        basis = torch.linalg.qr(weight[:, :rank]).Q  # These columns of Q depend on no later column of W.
        return basis, basis.T @ weight

    def change(weight: Tensor, rows: slice) -> Tensor:
        basis, coordinates = factors()
        return weight.addmm_(basis[rows], coordinates, alpha=-scaling)

    return changed(base, change)


def adalora(base: Stored, parts: Parts, scaling: float) -> Stored:
    """Return W + scaling * B diag(E) A (Zhang et al., 2023)."""

    def change(weight: Tensor, rows: slice) -> Tensor:
        down = _values(parts["lora_a"]) * _values(parts["lora_e"])
        return weight.addmm_(_values(parts["lora_b"], rows), down, alpha=scaling)

    return changed(base, change)


def vera(base: Stored, parts: Parts) -> Stored:
    """Return W + diag(b) B diag(d) A, where only the vectors b and d are trained (Kopiczko et al., 2024)."""
    outputs, inputs = base.shape

    def change(weight: Tensor, rows: slice) -> Tensor:
        down = _values(parts["vera_lambda_d"])[:, None] * _values(parts["vera_a"])[:, :inputs]
        up = _values(parts["vera_lambda_b"])[:, None] * _values(parts["vera_b"])[:outputs]
        return weight.addmm_(up[rows], down)

    return changed(base, change)


def oft(base: Stored, triangles: Stored, *, size: int, terms: int | None) -> Stored:
    """Return W R^T, where R rotates each run of `size` inputs by the Cayley transform of a skew matrix Q.

    That is (I - Q) (I + Q)^-1. With `terms`, it is PEFT's series I + 2 Q + 2 Q^2 + ... + Q^(terms - 1).
    """

    def rotations() -> Tensor:
        upper = torch.zeros(triangles.shape[0], size, size)
        row_indices, column_indices = torch.triu_indices(size, size, offset=1)
        upper[:, row_indices, column_indices] = _values(triangles)
        skew = upper - upper.mT
        identity = torch.eye(size).expand_as(skew)
        if terms is None:
            return torch.linalg.solve(identity + skew, identity - skew)
        highest_power = 3 if terms == 3 else terms - 1  # PEFT takes three terms to mean four.
        series = identity.clone()
        for power in range(1, highest_power + 1):
            coefficient = 1.0 if power == highest_power and power > 1 else 2.0
            series += coefficient * skew.matrix_power(power)
        return series

    def change(weight: Tensor, _: slice) -> Tensor:
        runs = weight.view(len(weight), -1, size).transpose(0, 1)
        return (runs @ rotations().mT).transpose(0, 1).flatten(1)

    return changed(base, change)


def loha(base: Stored, parts: Parts, scaling: float) -> Stored:
    """Return W + scaling * (B1 A1) * (B2 A2), where the two low-rank matrices multiply elementwise."""

    def change(weight: Tensor, rows: slice) -> Tensor:
        first = _values(parts["hada_w1_a"], rows) @ _values(parts["hada_w1_b"])
        second = _values(parts["hada_w2_a"], rows) @ _values(parts["hada_w2_b"])
        return weight.addcmul_(first, second, value=scaling)

    return changed(base, change)


def lokr(base: Stored, parts: Parts, scaling: float) -> Stored:
    """Return W + scaling * kron(outer, inner). Each of the two is stored whole, or as two factors."""

    def matrix(name: str) -> Tensor:
        if name in parts:
            return _values(parts[name])
        return _values(parts[f"{name}_a"]) @ _values(parts[f"{name}_b"])

    def change(weight: Tensor, rows: slice) -> Tensor:
        outer = matrix("lokr_w1")
        inner = matrix("lokr_w2")
        # Row i of the Kronecker product is kron(outer[i // n], inner[i % n]), where inner has n rows.
        index = torch.arange(base.shape[0])[rows]
        product = outer[index // len(inner), :, None] * inner[index % len(inner), None, :]
        return weight.add_(product.flatten(1), alpha=scaling)

    return changed(base, change)


def ia3(base: Stored, scales: Stored) -> Stored:
    """Return W * scales. A row of scales acts on the inputs, and a column on the outputs and the bias."""

    def change(weight: Tensor, rows: slice) -> Tensor:
        if scales.shape[0] == 1:
            return weight.mul_(_values(scales))
        column = _values(scales, rows)
        return weight.mul_(column if weight.dim() == 2 else column.flatten())

    return changed(base, change)


def added(base: Stored, update: Stored, scaling: float) -> Stored:
    """Return base + scaling * update."""
    return changed(base, lambda values, rows: values.add_(_values(update, rows), alpha=scaling))


def with_rows(base: Stored, indices: Sequence[int], trained: Stored) -> Stored:
    """Return an embedding or a head in which the rows at `indices` are the trained ones."""

    def change(weight: Tensor, rows: slice) -> Tensor:
        start, stop, _ = rows.indices(base.shape[0])
        index = torch.tensor(indices)
        inside = (index >= start) & (index < stop)
        weight[index[inside] - start] = _values(trained)[inside]
        return weight

    return changed(base, change)


def resized(base: Stored, height: int) -> Stored:
    """Return an embedding or a head that is cut to `height` rows, or extended with zeros."""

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
