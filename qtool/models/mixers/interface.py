"""What every mixer provides."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, ClassVar

from qtool.models.linears import InputGroup, Rows, TensorShapes

if TYPE_CHECKING:
    from torch import Tensor

    from qtool.kernels import Backend, Ops
    from qtool.kernels.interface import GatedActivation
    from qtool.models.rope import RopeTables
    from qtool.models.step import Step
    from qtool.numerics.weight import Weight

Multiply = Callable[[InputGroup, "Tensor"], "Tensor"]
"""A function that multiplies an input by a group's linears, and returns their outputs side by side."""


class FusingMultiply(ABC):
    """A `Multiply` whose kernels may also apply the activation of a mixer's `gated_groups`."""

    @abstractmethod
    def __call__(self, group: InputGroup, inputs: Tensor) -> Tensor: ...

    @abstractmethod
    def applies_gate(self, group: InputGroup) -> bool: ...


def gated_product(
    linear: Multiply, group: InputGroup, x: Tensor, *, activation: GatedActivation, ops: Ops
) -> Tensor:
    """Return activation(gate(x)) * up(x), for a group whose linears are gate and up."""
    outputs = linear(group, x)
    if isinstance(linear, FusingMultiply) and linear.applies_gate(group):
        return outputs
    return ops.gated_activation(outputs, activation)


class Mixer(ABC):
    """The shapes and the arithmetic of one mixer. It holds neither weights nor state.

    `forward` is the only Python implementation, and its caller decides how a product is made. Running passes
    packed kernels as `linear`, calibration passes a function that records inputs, `linear:auto` one that
    records gradients, and the KL check one that reads a few rows of a weight at a time.
    """

    recurrent: ClassVar[bool] = False
    """Whether the state is a `RecurrentState`, which sums up the past and cannot simply be cut short."""

    @property
    @abstractmethod
    def input_groups(self) -> tuple[InputGroup, ...]:
        """The groups of linears. `forward` multiplies by each once, in this order, with a row for a token."""

    @property
    def expert_groups(self) -> tuple[tuple[InputGroup, ...], ...]:
        """Each routed expert's groups. `load` packs these, since only some tokens reach them."""
        return ()

    def product_rows(self, group: InputGroup) -> list[Rows]:
        """Return the rows whose outputs `forward` expects from a group's product, side by side.

        Only packed kernels follow this, so a mixer that moves rows cannot be calibrated by its own forward.
        """
        return group.whole_rows

    @property
    def output_group(self) -> InputGroup | None:
        """The last group, if `forward` returns its product unchanged.

        A kernel can then add the residual stream to that product, and GPTQ can correct the stream's error.
        """
        return None

    @property
    def sole_reader(self) -> InputGroup | None:
        """The group that `forward` multiplies x by, if it does nothing else with x.

        A kernel can then apply the branch's norm within that product.
        """
        return None

    @property
    def gated_groups(self) -> Mapping[str, GatedActivation]:
        """The activation of each group that `forward` passes to `gated_product`, by the group's name."""
        return {}

    def tensors(self) -> TensorShapes:
        """Return the shapes of the mixer's tensors that belong to no linear."""
        return {}

    def float32_names(self) -> tuple[str, ...]:
        """Return those of `tensors` that must not be rounded to the model's dtype."""
        return ()

    def cache_scale_names(self) -> tuple[str, ...]:
        """Return the names of the scales that a checkpoint with an FP8 KV cache adds to this mixer."""
        return ()

    def adds_bias_of(self, group: InputGroup, backend: Backend) -> bool:
        """Return whether `forward` adds this group's bias itself, so that `linear` must leave it out."""
        return False

    def load(self, weights: Mapping[str, Weight], backend: Backend, ropes: RopeTables) -> Any:
        """Return what `forward` and `state` get as `parameters`: by default, `tensors` by their names."""
        from qtool.models.layers import load_floats  # This imports torch, which planning does without.

        return {name: load_floats(weights[name], backend) for name in self.tensors()}

    def state(self, parameters: Any, backend: Backend, capacity: int, slots: int) -> Any:
        """Return the empty state of `slots` sequences of up to `capacity` tokens, or None if it has none."""
        return None

    @abstractmethod
    def forward(
        self, x: Tensor, step: Step, *, state: Any, parameters: Any, linear: Multiply, ops: Any
    ) -> Tensor:
        """Mix the normalized stream x [tokens, hidden], and update the state of the step's slots in place.

        Unless the mixer is recurrent, `state` is None in a pass over whole sequences that keeps nothing.
        `ops` are the backend's `Ops`, with those of `ExtendedOps` that the model needs.
        """
