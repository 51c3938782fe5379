"""What is known of a model's linears before any weight is read. This module does not import torch."""

from dataclasses import dataclass
from enum import StrEnum, auto
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from torch import Tensor

TensorShapes = dict[str, tuple[int, ...]]


class Role(StrEnum):
    """What a linear computes. Code asks for the role, and never infers it from a name."""

    EMBEDDING = auto()
    HEAD = auto()
    QUERY = auto()
    KEY = auto()
    VALUE = auto()
    ATTENTION_OUTPUT = auto()
    GATE = auto()
    UP = auto()
    DOWN = auto()
    ROUTER = auto()
    OTHER = auto()


@dataclass(frozen=True)
class LinearInfo:
    """A matrix that can be quantized. The embedding counts as one."""

    name: str
    """The module's name in the checkpoint, without `.weight`."""
    shape: tuple[int, int]
    """The numbers of its outputs and of its inputs."""
    role: Role
    block: int | None = None
    """The index of its block. The embedding and the head have none."""
    expert: int | None = None
    """The index of its expert, if a router chooses the tokens that reach it."""


class Rows(NamedTuple):
    """Some rows of a linear, in the order in which a product gives their outputs."""

    module: str
    indices: list[int] | None = None
    """None stands for all the rows, as they are stored."""


@dataclass(frozen=True)
class InputGroup:
    """Linears that read the same input. They share its statistics.

    They run as one product where their schemes agree.
    """

    name: str
    """A name that no other group of the same mixer has, such as `in_proj`."""
    linears: tuple[LinearInfo, ...]
    """The linears, in the order in which their outputs lie side by side."""
    bias: bool = False
    producer: str = ""
    """The norm or earlier linear that can absorb a scale for each input channel, if there is one.

    Scaling one of its outputs must scale the matching inputs of this group, and change nothing else.
    """
    producer_is_norm: bool = False
    """Whether the producer is the norm of the residual stream, whose output this group reads directly."""
    sharing: tuple[int, int] = (1, 1)
    """(copies, run): each `run` outputs of the producer feed `copies` runs of inputs, as under GQA."""
    offset: float = 0.0
    """What a producing norm adds to its stored weight."""
    stacked_as: str = ""
    """The one module in which the checkpoint stores all of these linears, if it stacks them."""
    float_readers: tuple[str, ...] = ()
    """The names of other weights that multiply the same input and always stay float, such as a router's."""

    @cached_property
    def rows_by_module(self) -> dict[str, int]:
        """The number of outputs of each linear, by its name."""
        return {linear.name: linear.shape[0] for linear in self.linears}

    @property
    def whole_rows(self) -> list[Rows]:
        return [Rows(module) for module in self.rows_by_module]

    @property
    def width(self) -> int:
        """The number of input channels."""
        return self.linears[0].shape[1]

    def siblings(self) -> list[tuple[str, ...]]:
        """Return the linears' names, gathered by the module that holds them. A server fuses only siblings."""
        by_parent: dict[str, list[str]] = {}
        for name in self.rows_by_module:
            by_parent.setdefault(name.rpartition(".")[0], []).append(name)
        return [tuple(names) for names in by_parent.values()]

    @property
    def size(self) -> int:
        """The number of weights in all the linears."""
        return self.width * sum(self.rows_by_module.values())

    def split(self, outputs: "Tensor") -> dict[str, "Tensor"]:
        """Return each linear's columns of the group's outputs, by its name."""
        return dict(
            zip(self.rows_by_module, outputs.split(list(self.rows_by_module.values()), -1), strict=True)
        )

    def tensors(self) -> TensorShapes:
        shapes: TensorShapes = {}
        for linear in self.linears:
            shapes[f"{linear.name}.weight"] = linear.shape
            if self.bias:
                shapes[f"{linear.name}.bias"] = linear.shape[:1]
        return shapes
