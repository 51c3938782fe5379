"""The schemas of the ops in csrc/artifact_ops.cpp, which says what they do."""

from qtool.kernels.cpu.schemas import define

artifact_branches = define(
    "artifact_branches",
    "Tensor x, Tensor tokens, Tensor input_pos, Tensor rope, Tensor table, Tensor weights, Tensor state, "
    "int original_length",
    lambda call: (call.tokens.shape[0], call.x.shape[1]),
)
artifact_advance = define(
    "artifact_advance", "Tensor x, Tensor input_pos, Tensor state, int capacity", lambda call: call.x.shape
)
