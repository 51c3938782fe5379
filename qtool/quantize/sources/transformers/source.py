"""The block source for a `TransformersModel`. It gathers the same statistics as `NativeSource`."""

from qtool.models.transformers.building import quiet
from qtool.quantize.solver import Weights
from qtool.quantize.sources.transformers.block import Block
from qtool.quantize.sources.transformers.experts import ExpertsStage
from qtool.quantize.sources.transformers.tokens import CalibrationTokens
from qtool.system import memory


class TransformersSource(CalibrationTokens):
    @quiet()
    def solve_block(self, index: int) -> Weights:
        block = Block(self, index)
        for position, stage in enumerate(block.stages):
            if stage.experts:
                ExpertsStage(block, position).solve()
            else:
                block.solve(position)
            memory.release()
        return block.finish()
