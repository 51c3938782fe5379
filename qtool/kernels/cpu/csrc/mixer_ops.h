// The ops of mixer_ops.cpp, in the form that ops.h describes. mixer_ops.py has their schemas.
#pragma once

#include <torch/csrc/inductor/aoti_torch/c/shim.h>

extern "C" {

AOTITorchError aoti_torch_cpu_cached_attention(AtenTensorHandle qkv, AtenTensorHandle input_pos, AtenTensorHandle rope,
                                               AtenTensorHandle cache, AtenTensorHandle* q_norm,
                                               AtenTensorHandle* k_norm, int64_t heads, int64_t kv_heads,
                                               int64_t window, double eps, AtenTensorHandle* kv_scales, double softcap,
                                               int64_t gated, AtenTensorHandle* sinks, int64_t wide_norms,
                                               int64_t value_norm, int64_t borrows, double growth,
                                               int64_t growth_length, AtenTensorHandle* result);

AOTITorchError aoti_torch_cpu_short_convolution(AtenTensorHandle x, AtenTensorHandle positions, AtenTensorHandle state,
                                                AtenTensorHandle taps, AtenTensorHandle* bias,
                                                AtenTensorHandle* result);

AOTITorchError aoti_torch_cpu_delta_net(AtenTensorHandle x, AtenTensorHandle positions, AtenTensorHandle state,
                                        int64_t key_heads, int64_t value_heads, int64_t key_dim, int64_t value_dim,
                                        AtenTensorHandle taps, AtenTensorHandle decay_rates, AtenTensorHandle dt_bias,
                                        AtenTensorHandle norm, double eps, AtenTensorHandle* result);

}  // extern "C"

// eager.cpp registers each op of this list with torch's dispatcher.
#define QTOOL_MIXER_OPS(OP) \
  OP(cached_attention)      \
  OP(short_convolution)     \
  OP(delta_net)
