"""The statistics on which GPTQ solves the embedding, which is written before any block is calibrated."""

import torch

from qtool.distributed.process_group import ProcessGroup
from qtool.models.pretrained import Pretrained
from qtool.quantize.auto.float_pass import first_tokens, float_pass
from qtool.quantize.calibration.input_statistics import Inputs, InputStatistics
from qtool.quantize.task import Task


def embedding_inputs(model: Pretrained, task: Task, device: torch.device) -> Inputs:
    """Return the head's inputs in the float model if it is tied, and otherwise ones that favour no column.

    Most of a tied table's loss is the head's, whose inputs have a few strong directions. The Hessian's
    shrinkage keeps the error of the rows themselves small enough for their use as an embedding.
    """
    width = model.outline.hidden
    if not task.tied:
        identity = torch.eye(width, device=device)
        peak = torch.ones(width, device=device)
        return Inputs(peak, gram=identity, correlation=torch.zeros_like(identity), is_input_error=True)
    no_rows = torch.empty(0, width, device=device)
    statistics = InputStatistics(no_rows, needs_gram=True, operand_dtype=task.operand_dtype)
    for x in float_pass(model, first_tokens(task.sequences), device=device, scratch=None).head_inputs():
        statistics.add(x, x)
    return statistics.finish(ProcessGroup())  # Each rank has run all of these tokens.
