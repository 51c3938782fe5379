// The ops of mixer_ops.cpp, in the form that ops.h describes. mixer_ops.py has their schemas.
#pragma once

#include <torch/csrc/inductor/aoti_torch/c/shim.h>

extern "C" {

AOTITorchError aoti_torch_cpu_cached_attention(AtenTensorHandle qkv, AtenTensorHandle input_pos,
                                               AtenTensorHandle rope, AtenTensorHandle cache,
                                               AtenTensorHandle* q_norm, AtenTensorHandle* k_norm, int64_t heads,
                                               int64_t kv_heads, int64_t window, double eps,
                                               AtenTensorHandle* kv_scales, double softcap, AtenTensorHandle* result);

}  // extern "C"

// eager.cpp registers each op of this list with torch's dispatcher.
#define QTOOL_MIXER_OPS(OP) \
  OP(cached_attention)
