"""The schemas of the ops in csrc/mixer_ops.cpp."""

from qtool.kernels.cpu.schemas import define

cached_attention = define(
    "cached_attention",
    "Tensor qkv, Tensor input_pos, Tensor rope, Tensor cache, Tensor? q_norm, Tensor? k_norm, "
    "int heads, int kv_heads, int window, float eps, Tensor? kv_scales=None, float softcap=0.0",
    lambda call: (call.qkv.shape[0], call.heads * call.rope.shape[1]),
)
