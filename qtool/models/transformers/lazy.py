"""Stand-ins for a model's weights, which hold no values and ask the current `ForwardPass` for them.

A stand-in has the weight's shape, dtype and device. torch hands it every function that is called on it. A
product or a lookup goes to the pass as such, so that the pass can watch its input or use a packed kernel.
Any other function gets the weight's values.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from qtool.errors import InputError
from qtool.models.transformers.forward_pass import ForwardPass
from qtool.models.transformers.nested import map_tensors

_METADATA = {
    "__hash__",
    "__len__",
    "device",
    "dim",
    "dtype",
    "grad",
    "grad_fn",
    "is_cuda",
    "is_floating_point",
    "is_leaf",
    "is_meta",
    "ndim",
    "numel",
    "requires_grad",
    "shape",
    "size",
}
_CONVERSIONS = {"contiguous", "data", "detach", "float", "to", "type", "type_as"}
_ASSIGNMENTS = {"__set__", "__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__"}


@dataclass(frozen=True)
class Joined:
    """A weight that is one of the checkpoint's tensors, or several joined, as an expert's gate and up."""

    names: tuple[str, ...]
    interleaved: bool = False
    """Whether the tensors' rows take turns. Otherwise one tensor follows the other."""
    transposed: bool = False

    def join(self, parts: Sequence[Tensor], dim: int) -> Tensor:
        """Join the parts along the dimension of their rows, which is 0 in a weight and -1 in a product."""
        if len(parts) == 1:
            return parts[0]
        if not self.interleaved:
            return torch.cat(list(parts), dim)
        rows_last = torch.stack([part.movedim(dim, -1) for part in parts], -1)
        return rows_last.flatten(-2).movedim(-1, dim)

    def values(self, read: Callable[[str], Tensor]) -> Tensor:
        joined = self.join([read(name) for name in self.names], 0)
        return joined.T if self.transposed else joined


@dataclass(frozen=True)
class Stacked:
    """A weight whose first dimension counts the experts."""

    experts: tuple[Joined, ...]

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(name for expert in self.experts for name in expert.names)

    def values(self, read: Callable[[str], Tensor]) -> Tensor:
        return torch.stack([expert.values(read) for expert in self.experts])


class LazyWeight(nn.Parameter):
    source: Joined | Stacked
    current_pass: Callable[[], ForwardPass]

    @classmethod
    def of(
        cls,
        source: Joined | Stacked,
        shape: Sequence[int],
        *,
        dtype: torch.dtype,
        device: torch.device,
        current_pass: Callable[[], ForwardPass],
    ) -> "LazyWeight":
        # Should any code get at the stand-in's one stored number, NaN keeps it from passing for a result.
        filler = torch.nan if dtype.is_floating_point else 0
        weight = torch.full((), filler, dtype=dtype, device=device).expand(tuple(shape)).as_subclass(cls)
        weight.source = source
        weight.current_pass = current_pass
        return weight

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        name = function.__name__
        if name == "__get__":  # This reads a property.
            name = function.__self__.__name__
        if name in _METADATA:
            return super().__torch_function__(function, types, args, kwargs)

        result = None
        if args and isinstance(args[0], LazyWeight):
            result = args[0]._method(name, function, args[1:], kwargs)
        elif len(args) > 1 and isinstance(args[1], LazyWeight):
            result = args[1]._applied_to(args[0], name, args[2:], kwargs)
        if result is not None:
            return result
        return function(*map_tensors(_values, args), **map_tensors(_values, kwargs))

    def _method(
        self, name: str, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Tensor | None:
        """Return a stand-in for the result of one of the weight's methods, or None if it needs the values."""
        source = self.source
        if name in _ASSIGNMENTS or (name.endswith("_") and not name.endswith("__")):
            raise InputError(
                "This model's code changes its own weights as it runs, which qtool cannot follow."
            )
        if name in _CONVERSIONS:
            blank = torch.empty(0, dtype=self.dtype, device=self.device)
            converted = function(blank, *args, **kwargs)
            is_unchanged = converted.dtype == self.dtype and converted.device == self.device
            return self if is_unchanged else None
        if name in ("T", "t") and isinstance(source, Joined) and self.dim() == 2:
            return self._derived(replace(source, transposed=not source.transposed), self.shape[::-1])
        if name == "__getitem__" and isinstance(source, Stacked) and _is_one_index(args[0]):
            return self._derived(source.experts[int(args[0])], self.shape[1:])
        return None

    def _applied_to(
        self, x: Tensor, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Tensor | None:
        """Return a product with the weight or a lookup in it, or None if the function is something else."""
        source = self.source
        if not isinstance(source, Joined) or self.dim() != 2:
            return None
        if name == "embedding" and not source.transposed and kwargs.get("max_norm") is None:
            return self.current_pass().rows(source.names[0], x)
        # F.linear takes a weight as [outputs, inputs], and a plain product takes its transpose.
        if name not in (("matmul", "__matmul__") if source.transposed else (F.linear.__name__,)):
            return None
        product = source.join([self.current_pass().linear(part, x) for part in source.names], -1)
        bias = args[0] if args else kwargs.get("bias")
        return product if bias is None else product + bias

    def _derived(self, source: Joined, shape: Sequence[int]) -> "LazyWeight":
        return LazyWeight.of(
            source, shape, dtype=self.dtype, device=self.device, current_pass=self.current_pass
        )


def _values(tensor: Tensor) -> Tensor:
    if isinstance(tensor, LazyWeight):
        return tensor.source.values(tensor.current_pass().tensor)
    return tensor


def _is_one_index(index: object) -> bool:
    return isinstance(index, int) or (isinstance(index, Tensor) and index.dim() == 0)
