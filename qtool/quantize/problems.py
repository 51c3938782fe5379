"""The matrices that the solver gives to a method, and running the method on some of their rows."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from qtool.numerics.precision import tensor_cores
from qtool.quantize.calibration.input_statistics import Inputs
from qtool.quantize.methods.gptq import swept_together
from qtool.quantize.methods.hessian import Hessian
from qtool.quantize.methods.interface import Recipe, Rows
from qtool.quantize.methods.row_reader import Chunk, RowReader
from qtool.quantize.methods.table import METHODS
from qtool.quantize.solved import Solved, measure


@dataclass(frozen=True)
class Problem:
    """Neighbouring modules of one group that have one recipe. They are solved as one matrix."""

    reader: RowReader
    modules: list[str]
    recipe: Recipe
    chunks: list[Chunk]
    """Their rows, divided to fit in memory and to give each rank some."""
    scale_dtype: torch.dtype
    inputs: Inputs | None
    hessian_for: Callable[[float, bool, int], Hessian] | None
    """Gives the group's Hessian for a recipe's `percdamp` and `actorder`, and a `Hessian.groupsize`."""
    value_range: Tensor | None
    """See `Rows.value_range`."""

    @property
    def whole(self) -> Chunk:
        return {module: slice(0, self.reader.group.rows_by_module[module]) for module in self.modules}

    @property
    def shape(self) -> tuple[int, int]:
        return sum(rows.stop for rows in self.whole.values()), self.reader.group.width

    def hessian(self) -> Hessian:
        assert self.hessian_for
        groupsize = swept_together(self.recipe.scheme) if self.recipe.method == "gptq" else 1
        return self.hessian_for(self.recipe.percdamp, self.recipe.actorder, groupsize)

    def record(self) -> dict[str, Any]:
        return {"method": self.recipe.method, "scheme": str(self.recipe.scheme)}


class Part:
    """One chunk of a problem."""

    def __init__(self, problem: Problem, chunk: Chunk) -> None:
        self.problem = problem
        self.chunk = chunk

    def read(self) -> Tensor:
        return self.problem.reader.read(self.chunk)

    def rounded(self, method: str, record: dict[str, Any]) -> Solved:
        """Quantize the rows by a method that has `round`."""
        problem = self.problem
        round_rows = METHODS[method].round
        assert round_rows
        rows = Rows(self.read(), problem.scale_dtype, problem.recipe, value_range=problem.value_range)
        result = round_rows(rows)
        return Solved(result, measure(self.chunk, rows.weight, result), record)

    def target(self) -> Rows:
        """Return what a method that has `solve` aims at.

        Unlike in the papers, that is a weight which is moved to undo earlier linears' error.
        """
        problem = self.problem
        assert problem.inputs
        hessian = problem.hessian()
        weight = self.read().float()
        operand = weight.to(hessian.operand_dtype)
        correlation = problem.inputs.error_correlation(operand, problem.reader.span(self.chunk))
        target = hessian.corrected_target(weight, correlation)
        return Rows(target, problem.scale_dtype, problem.recipe, value_range=problem.value_range)


def solve_parts(parts: Sequence[Part]) -> list[Solved]:
    """Quantize parts that have one shape and one recipe, by the recipe's method."""
    name = parts[0].problem.recipe.method
    method = METHODS[name]
    if method.round:
        return [part.rounded(name, part.problem.record()) for part in parts]
    assert method.solve
    hessians = [part.problem.hessian() for part in parts]
    with tensor_cores(hessians[0].gram.device):
        if method.solve_batch and len(parts) > 1:
            results = method.solve_batch([part.target() for part in parts], hessians)
        else:
            results = [method.solve(part.target(), part.problem.hessian()) for part in parts]
        solved = []
        for part, hessian, result in zip(parts, hessians, results, strict=True):
            norms = measure(part.chunk, part.read(), result, hessian=hessian)
            solved.append(Solved(result, norms, part.problem.record() | {"damping": hessian.damping}))
    return solved


def round_instead(parts: Sequence[Part], cause: str) -> list[Solved]:
    """Round parts that their own method cannot solve."""
    return [
        part.rounded("rtn", part.problem.record() | {"method": "rtn", "fallback": cause}) for part in parts
    ]
