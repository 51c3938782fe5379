"""The weights of the teacher and of the student, as a forward asks for them.

No float matrix is held. Each is read from its checkpoint for every product, and the student's quantized ones
are widened a chunk at a time, on the way forward and again on the way back.
"""

from collections.abc import Collection, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from qtool.models.pretrained import Pretrained
from qtool.models.transformers.stored_weights import StoredWeights
from qtool.numerics.activations import round_activations
from qtool.numerics.weight import QuantizedWeight, Weight, row_chunks
from qtool.quantize.tune.parameters import TunedMatrix, TunedNorm

WIDENED_AT_ONCE_ON_CPU = 1 << 20
WIDENED_AT_ONCE_ON_GPU = 1 << 26


class StreamedWeights(StoredWeights):
    """A model as it is stored. Products take operands of `operand_dtype`, and all else is float32."""

    def __init__(self, model: Pretrained, *, device: torch.device, operand_dtype: torch.dtype) -> None:
        super().__init__(model, device)
        self.operand_dtype = operand_dtype

    def linear(self, name: str, x: Tensor) -> Tensor:
        return self.multiply(name, x.to(self.operand_dtype))

    def multiply(self, name: str, x: Tensor) -> Tensor:
        products = [F.linear(x, values) for values in self.operands(name)]
        return torch.cat(products, -1).float()

    def operands(self, name: str) -> Iterator[Tensor]:
        """Yield a matrix's rows, some at a time."""
        for chunk in self.chunks(name):
            on_device = chunk.to(self.device)
            values = on_device if isinstance(on_device, Tensor) else on_device.dequantize()
            yield values.to(self.operand_dtype)


class Student(StreamedWeights):
    """A quantized model, whose scales, offsets and norms are learnt."""

    def __init__(
        self,
        model: Pretrained,
        *,
        norm_offsets: Mapping[str, float],
        frozen: Collection[str] = (),
        device: torch.device,
        operand_dtype: torch.dtype,
    ) -> None:
        """`norm_offsets` names the norms' weights, each with the number that its norm adds to it.

        The `frozen` weights keep their scales.
        """
        super().__init__(model, device=device, operand_dtype=operand_dtype)
        self.matrices: dict[str, TunedMatrix] = {}
        """These are by their stored names, so a tied embedding and head are one."""
        for name in dict.fromkeys(model.stored_name(f"{module}.weight") for module in model.schemes):
            weight = model.checkpoint[name]
            assert isinstance(weight, QuantizedWeight)
            self.matrices[name] = TunedMatrix(weight.to(device), is_frozen=name in frozen)
        self.norms = {
            name: TunedNorm(model.checkpoint.tensor(name).to(device), offset)
            for name, offset in norm_offsets.items()
        }
        # With this among its inputs, a product's backward is called even where its x needs no gradient.
        self._anchor = torch.zeros((), requires_grad=True)

    def matrix(self, name: str) -> TunedMatrix | None:
        """Return None for a float weight."""
        return self.matrices.get(self.model.stored_name(name))

    def current(self, name: str) -> Weight:
        """Return a tensor as it would be stored now."""
        tuned = self.matrix(name) or self.norms.get(name)
        return tuned.current if tuned else self.model.checkpoint[self.model.stored_name(name)]

    def tensor(self, name: str) -> Tensor:
        if name in self.norms:
            return self.norms[name].values()
        matrix = self.matrix(name)
        return matrix.current.dequantize() if matrix else super().tensor(name)

    def linear(self, name: str, x: Tensor) -> Tensor:
        return _Product.apply(x, self._anchor, self, name)

    def rows(self, name: str, ids: Tensor) -> Tensor:
        matrix = self.matrix(name)
        if matrix is None:
            return super().rows(name, ids)
        used, places = ids.unique(return_inverse=True)
        return F.embedding(places, _Lookup.apply(self._anchor, matrix, used))

    def chunks(self, name: str) -> Iterator[Weight]:
        matrix = self.matrix(name)
        if matrix is None:
            yield from super().chunks(name)
            return
        weight = matrix.current
        at_once = WIDENED_AT_ONCE_ON_CPU if weight.codes.is_cpu else WIDENED_AT_ONCE_ON_GPU
        for rows in row_chunks(weight.shape, at_once):
            yield weight[rows]


class _Product(torch.autograd.Function):
    """x W'. Where a scheme rounds x as a server will, the gradient passes straight through that rounding."""

    @staticmethod
    def forward(context: Any, x: Tensor, anchor: Tensor, student: Student, name: str) -> Tensor:
        context.student = student
        context.name = name
        matrix = student.matrix(name)
        if matrix:
            x = round_activations(x, matrix.untuned.scheme.activations, matrix.untuned.input_scale)
        x = x.to(student.operand_dtype)
        context.save_for_backward(x if matrix else None)
        return student.multiply(name, x)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        student: Student = context.student
        matrix = student.matrix(context.name)
        [x] = context.saved_tensors
        by_token = gradient.reshape(-1, gradient.shape[-1]).to(student.operand_dtype)
        at_x = None
        rows = slice(0, 0)
        for values in student.operands(context.name):
            rows = slice(rows.stop, rows.stop + len(values))
            at_rows = by_token[:, rows]
            part = (at_rows @ values).float()
            at_x = part if at_x is None else at_x.add_(part)
            if matrix and not matrix.is_frozen:
                matrix.add_gradient(rows, values, at_rows.T @ x.reshape(-1, x.shape[-1]))
        assert at_x is not None
        return at_x.view(*gradient.shape[:-1], at_x.shape[-1]), None, None, None


class _Lookup(torch.autograd.Function):
    """Some rows of a quantized table, none of which is named twice."""

    @staticmethod
    def forward(context: Any, anchor: Tensor, matrix: TunedMatrix, rows: Tensor) -> Tensor:
        context.matrix = matrix
        values = matrix.current[rows].dequantize()
        context.save_for_backward(rows, values)
        return values

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[None, None, None]:
        if not context.matrix.is_frozen:
            context.matrix.add_gradient(*context.saved_tensors, gradient)
        return None, None, None
