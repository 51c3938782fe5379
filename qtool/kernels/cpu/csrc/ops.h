// The ops, as AOTInductor's generated code calls them. The export passes these declarations to it.
#pragma once

#include <torch/csrc/inductor/aoti_torch/c/shim.h>

extern "C" {
AOTITorchError aoti_torch_cpu_branches(AtenTensorHandle x, AtenTensorHandle input_pos, AtenTensorHandle rope,
                                       AtenTensorHandle layout, AtenTensorHandle weights, AtenTensorHandle cache,
                                       double eps, int64_t last_only, AtenTensorHandle* result);
AOTITorchError aoti_torch_cpu_packed_linear(AtenTensorHandle x, AtenTensorHandle data, AtenTensorHandle* scales,
                                            AtenTensorHandle* zeros, AtenTensorHandle* bias,
                                            AtenTensorHandle* residual, AtenTensorHandle* input_scale,
                                            int64_t rounding, int64_t bits, int64_t rows, AtenTensorHandle* result);
AOTITorchError aoti_torch_cpu_packed_rows(AtenTensorHandle ids, AtenTensorHandle data, AtenTensorHandle* scales,
                                          AtenTensorHandle* zeros, int64_t bits, int64_t rows, int64_t columns,
                                          AtenTensorHandle* result);
AOTITorchError aoti_torch_cpu_cached_attention(AtenTensorHandle qkv, AtenTensorHandle input_pos,
                                               AtenTensorHandle rope, AtenTensorHandle cache,
                                               AtenTensorHandle* q_norm, AtenTensorHandle* k_norm, int64_t heads,
                                               int64_t kv_heads, int64_t window, double eps,
                                               AtenTensorHandle* kv_scales, double cap, AtenTensorHandle* result);
AOTITorchError aoti_torch_cpu_normalize(AtenTensorHandle x, AtenTensorHandle weight, double eps,
                                        AtenTensorHandle* result);
AOTITorchError aoti_torch_cpu_swiglu(AtenTensorHandle x, int64_t gelu, AtenTensorHandle* result);
AOTITorchError aoti_torch_cpu_rescale(AtenTensorHandle x, double gain, double cap, AtenTensorHandle* result);
}
