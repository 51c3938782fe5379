"""What the block loop asks of a block source: a branch's input groups, and the statistics of their inputs."""

from collections.abc import Mapping, Sequence
from typing import Protocol

from torch import Tensor

from qtool.models.branch import Branch
from qtool.models.linears import InputGroup
from qtool.quantize.calibration.input_statistics import Inputs
from qtool.quantize.solver import Weights


class BranchInputs(Protocol):
    """One branch while it is quantized. The loop solves each of its groups in turn, and then advances."""

    @property
    def groups(self) -> Sequence[InputGroup]:
        """The groups in the order in which they must be solved."""

    def gather_inputs(self, group: InputGroup) -> Inputs | None:
        """Return the statistics of the group's inputs, or None if its methods need none.

        Call this once for each group, in order. It may move the float model's stream past the branch.
        """

    def advance(self, channel_scales: Mapping[str, Tensor | None]) -> None:
        """Move the tokens past the solved branch. `channel_scales` has each solve's, by group name."""


class BlockSource(Protocol):
    def begin(self, branch: Branch, weights: Weights) -> BranchInputs:
        """Start on the next branch. `weights` holds its floats, and the solver replaces them as it goes."""

    def head_inputs(self, head: InputGroup, weights: Weights) -> Inputs | None:
        """Return the statistics of the head's inputs, after the last block. `weights` has the last norm."""


class Uncalibrated:
    """The source for a plan whose methods look only at the weights."""

    def begin(self, branch: Branch, weights: Weights) -> BranchInputs:
        return _WithoutInputs(branch.groups)

    def head_inputs(self, head: InputGroup, weights: Weights) -> None:
        return None


class _WithoutInputs:
    def __init__(self, groups: Sequence[InputGroup]) -> None:
        self.groups = groups

    def gather_inputs(self, group: InputGroup) -> None:
        return None

    def advance(self, channel_scales: Mapping[str, Tensor | None]) -> None:
        """There are no tokens to move."""
