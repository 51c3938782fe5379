"""What planning, estimating and writing know of a model, whichever code computes its forward.

This module does not import torch.
"""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from functools import cached_property

from qtool.models.config import EMBEDDING, HEAD
from qtool.models.linears import InputGroup, LinearInfo, TensorShapes
from qtool.spec import Scheme


@dataclass(frozen=True)
class BlockOutline:
    tensors: TensorShapes
    """All of the block's tensors, with its linears' weights among them."""
    parts: tuple[tuple[InputGroup, ...], ...]
    """The input groups, in runs whose floats are in memory together, such as a branch or one expert."""

    @property
    def groups(self) -> list[InputGroup]:
        return [group for part in self.parts for group in part]


@dataclass(frozen=True)
class ExpertsOutline:
    """One module of routed experts. Loaders stack its linears, so those need one scheme."""

    linears: tuple[str, ...]
    shape: tuple[int, int]
    """The width inside one expert, and the width of its input."""
    loads_apart: bool
    """Whether transformers can load them from separate linears, as it must if they are quantized."""
    float_apart: bool
    """Whether a folder holds them as separate linears even while they are float."""


@dataclass(frozen=True)
class Outline:
    """The embedding is called `EMBEDDING` here and the head `HEAD`, whatever the checkpoint calls them."""

    family: str
    max_positions: int
    tied: bool
    """Whether the config says that the head shares the embedding's weight."""
    embedding: InputGroup
    blocks: tuple[BlockOutline, ...]
    head: InputGroup
    beside_head: TensorShapes
    """The small tensors outside the blocks, such as the last norm's weight."""
    copied: TensorShapes = field(default_factory=dict)
    """The tensors that a folder only passes on, such as a vision tower's."""
    left_float: Mapping[str, str] = field(default_factory=dict)
    """The matrices that are never quantized, each with its role in a few words, such as "router"."""
    experts: tuple[ExpertsOutline, ...] = ()
    leaves_misfits: bool = False
    """Whether a plan leaves a linear float if its shape does not suit its scheme. Otherwise it is refused."""

    @property
    def vocab_size(self) -> int:
        return self.embedding.linears[0].shape[0]

    @property
    def hidden(self) -> int:
        return self.embedding.width

    @cached_property
    def groups(self) -> list[InputGroup]:
        """The input groups of all the blocks."""
        return [group for block in self.blocks for group in block.groups]

    @cached_property
    def linears(self) -> dict[str, LinearInfo]:
        """The modules that can be quantized, by their names, from the embedding to the head."""
        groups = [self.embedding, *self.groups, self.head]
        return {linear.name: linear for group in groups for linear in group.linears}

    @cached_property
    def matrix_shapes(self) -> dict[str, tuple[int, int]]:
        return {name: linear.shape for name, linear in self.linears.items()}

    @cached_property
    def tensor_shapes(self) -> TensorShapes:
        """Every tensor's shape, by its name. The head is among them even where it is tied."""
        shapes: TensorShapes = {f"{EMBEDDING}.weight": self.matrix_shapes[EMBEDDING]}
        for block in self.blocks:
            shapes |= block.tensors
        return shapes | self.beside_head | {f"{HEAD}.weight": self.matrix_shapes[HEAD]} | self.copied

    def stored_bytes(
        self, schemes: Mapping[str, Scheme], itemsize: int, without: Collection[str] = ()
    ) -> int:
        """Return the size of a checkpoint's tensors, leaving out the weights of the modules in `without`.

        Each float and each scale takes `itemsize` bytes.
        """
        total = 0
        for name, shape in self.tensor_shapes.items():
            module = name.removesuffix(".weight")
            if module in without:
                continue
            if module in schemes:
                total += schemes[module].bytes(shape, itemsize)
            else:
                total += math.prod(shape) * itemsize
        return total
