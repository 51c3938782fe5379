"""What the block loop asks of a block source, and the source for a plan that needs no calibration."""

from typing import IO, Protocol

from qtool.formats.stored import ALL
from qtool.models.linears import InputGroup
from qtool.models.outline import Outline
from qtool.numerics.weight import Weight
from qtool.quantize.calibration.input_statistics import Inputs
from qtool.quantize.solver import Solver, Weights


class BlockSource(Protocol):
    """Runs the calibration tokens through a model, and gives the solver each input group with its inputs.

    The loop calls `start` or `load`, then `solve_block` for each block in turn, and last `head_inputs`.
    """

    def start(self, stored_embedding: Weight) -> None:
        """Embed the tokens. The quantized stream starts from the embedding as the output stores it."""

    def solve_block(self, index: int) -> Weights:
        """Solve a block's groups, and move the tokens past it. Return all of the block's tensors."""

    def head_inputs(self, head: InputGroup, weights: Weights) -> Inputs | None:
        """Return the statistics of the head's inputs, if it needs any. `weights` has the last norm."""

    def save(self, file: IO[bytes]) -> None:
        """Write where the tokens stand, between two blocks."""

    def load(self, file: IO[bytes]) -> None:
        """Go on from what `save` wrote."""


class Uncalibrated:
    """The source for a plan whose methods look only at the weights. It has no tokens to run or to save."""

    def __init__(self, outline: Outline, solver: Solver) -> None:
        self.outline = outline
        self.solver = solver

    def start(self, stored_embedding: Weight) -> None:
        pass

    def solve_block(self, index: int) -> Weights:
        block = self.outline.blocks[index]
        weights: Weights = {}
        for group in block.groups:
            self.solver.solve(group, weights)
        return {
            name: weights[name] if name in weights else self.solver.read(name, ALL) for name in block.tensors
        }

    def head_inputs(self, head: InputGroup, weights: Weights) -> None:
        return None

    def save(self, file: IO[bytes]) -> None:
        pass

    def load(self, file: IO[bytes]) -> None:
        pass
