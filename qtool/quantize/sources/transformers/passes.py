"""The passes that calibration makes over a block: on some weights, and up to one stage's input."""

from collections.abc import Container, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from qtool.models.transformers.forward_pass import ForwardPass, ModuleCall, Stop
from qtool.models.transformers.nested import tensors_in
from qtool.models.transformers.replay import Replay
from qtool.models.transformers.stored_weights import in_float32
from qtool.numerics.precision import tensor_cores
from qtool.numerics.weight import Weight
from qtool.quantize.sources.partial_forward import input_as_rounded


class BlockWeights(ForwardPass):
    """Takes the weights in `held` from there, and any other from `stored`.

    It keeps a float copy of each that it uses, so one serves a single pass over the sequences.
    """

    def __init__(
        self,
        held: Mapping[str, Weight],
        stored: ForwardPass,
        *,
        operand_dtype: torch.dtype,
        fleeting: Container[str] = (),
    ) -> None:
        """No copy is kept of the matrices in `fleeting`, such as a block's many experts."""
        self.fleeting = fleeting
        self.held = held
        self.stored = stored
        self.operand_dtype = operand_dtype
        self._tensors: dict[str, Tensor] = {}
        self._matrices: dict[str, Tensor] = {}

    def for_one_expert(self) -> "BlockWeights":
        """Return the same weights, but with no fleeting ones, for several runs of a single expert."""
        return BlockWeights(self.held, self.stored, operand_dtype=self.operand_dtype)

    def tensor(self, name: str) -> Tensor:
        if name not in self._tensors:
            self._tensors[name] = self._read(name)
        return self._tensors[name]

    def linear(self, name: str, x: Tensor) -> Tensor:
        matrix = self._matrices.get(name)
        if matrix is None:
            matrix = self._read(name).to(self.operand_dtype)
            if name not in self.fleeting:
                self._matrices[name] = matrix
        x = input_as_rounded(x, self.held.get(name))
        with tensor_cores(x.device):
            return F.linear(x.to(self.operand_dtype), matrix).float()

    def rows(self, name: str, ids: Tensor) -> Tensor:
        return self.stored.rows(name, ids)

    def _read(self, name: str) -> Tensor:
        return in_float32(self.held[name]) if name in self.held else self.stored.tensor(name)


@dataclass(frozen=True)
class StreamReader:
    """The place where the output of a linear or of the experts first arrives, times `scale`, in a sum.

    That is normally the residual stream, as the next norm reads it or as the block returns it.
    """

    path: str
    is_output: bool
    """Whether the sum is that module's output. Otherwise it is its input."""
    scale: float
    width: int


class Watch(Replay):
    """Runs up to a stage's entry, and if there is a `reader`, on to that.

    If `silenced`, the entry's output is taken to be zero, and is not computed.
    """

    arguments: list[Tensor]
    """The linear's input, or the experts' input, indices and gates, each with a row for each token."""
    output: Tensor
    """The linear's product, if the run went on to a reader."""
    stream: Tensor
    """What arrived at the reader."""

    def aim(self, entry: str, reader: StreamReader | None, *, silenced: bool, producer: str = "") -> "Watch":
        """If `producer` names a linear's weight, `producer_peak` gets the largest of each of its outputs."""
        self.entry = entry
        self.reader = reader
        self.silenced = silenced
        self.producer = producer
        self.producer_peak: Tensor | None = None
        self._has_entered = False
        return self

    def linear(self, name: str, x: Tensor) -> Tensor:
        if name != self.entry or self._has_entered:
            product = super().linear(name, x)
            if name == self.producer:
                self.producer_peak = _by_token(product).abs().amax(0)
            return product
        self._enter([x])
        assert self.reader
        if self.silenced:
            return x.new_zeros(*x.shape[:-1], self.reader.width)
        product = super().linear(name, x)
        self.output = _by_token(product)
        return product

    def call(self, call: ModuleCall) -> Any:
        if call.path == self.entry and not self._has_entered:
            self._enter(call.tensors())
            if self.silenced:
                return torch.zeros_like(call.tensors()[0])
        reader = self.reader
        if reader is None or call.path != reader.path:
            return super().call(call)
        if reader.is_output:
            self.stream = _by_token(tensors_in(super().call(call))[0])
        elif self._has_entered:
            self.stream = _by_token(call.tensors()[0])
        else:
            return super().call(call)
        raise Stop

    def _enter(self, arguments: list[Tensor]) -> None:
        self._has_entered = True
        self.arguments = [_by_token(argument) for argument in arguments]
        if self.reader is None:
            raise Stop


def _by_token(tensor: Tensor) -> Tensor:
    """Return a copy with a row for each token, which the model's code cannot go on to change."""
    return tensor.reshape(-1, tensor.shape[-1]).clone()
