// The ops, in the form in which AOTInductor's generated code calls them. The export gives it these declarations, and
// native.py has their schemas. An optional tensor is a pointer to its handle, or null. Each op makes `*result`.
#pragma once

#include <torch/csrc/inductor/aoti_torch/c/shim.h>

extern "C" {

// ops.cpp defines these.
AOTITorchError aoti_torch_cpu_branches(AtenTensorHandle x, AtenTensorHandle positions,
                                       AtenTensorHandle* sequence_starts, AtenTensorHandle* slots,
                                       AtenTensorHandle* long_rope, AtenTensorHandle* output_tokens,
                                       AtenTensorHandle rope, AtenTensorHandle table, AtenTensorHandle weights,
                                       AtenTensorHandle cache, AtenTensorHandle* block_inputs,
                                       AtenTensorHandle* result);
AOTITorchError aoti_torch_cpu_packed_linear(AtenTensorHandle x, AtenTensorHandle data, AtenTensorHandle* scales,
                                            AtenTensorHandle* zeros, AtenTensorHandle* bias,
                                            AtenTensorHandle* residual, AtenTensorHandle* input_scale,
                                            int64_t rounding, int64_t bits, int64_t levels, int64_t scaling,
                                            int64_t group_size, int64_t rows, AtenTensorHandle* result);
AOTITorchError aoti_torch_cpu_packed_rows(AtenTensorHandle ids, AtenTensorHandle data, AtenTensorHandle* scales,
                                          AtenTensorHandle* zeros, int64_t bits, int64_t levels, int64_t scaling,
                                          int64_t group_size, int64_t rows, int64_t columns, AtenTensorHandle* result);
AOTITorchError aoti_torch_cpu_rms_norm(AtenTensorHandle x, AtenTensorHandle weight, double eps,
                                       AtenTensorHandle* result);
AOTITorchError aoti_torch_cpu_gated_activation(AtenTensorHandle x, int64_t gelu, AtenTensorHandle* result);
AOTITorchError aoti_torch_cpu_rescale(AtenTensorHandle x, double scale, double softcap, AtenTensorHandle* result);

// experts_ops.cpp defines these.
AOTITorchError aoti_torch_cpu_route(AtenTensorHandle logits, AtenTensorHandle* choice_bias, int64_t top_k,
                                    int64_t sigmoid, int64_t normalize, int64_t groups, int64_t top_groups,
                                    double scale, AtenTensorHandle* result);
AOTITorchError aoti_torch_cpu_packed_experts(AtenTensorHandle x, AtenTensorHandle ids, AtenTensorHandle data,
                                             AtenTensorHandle* scales, AtenTensorHandle* zeros, AtenTensorHandle* bias,
                                             AtenTensorHandle* input_scale, int64_t experts, int64_t rounding,
                                             int64_t bits, int64_t levels, int64_t scaling, int64_t group_size,
                                             int64_t rows, AtenTensorHandle* result);
AOTITorchError aoti_torch_cpu_combine(AtenTensorHandle y, AtenTensorHandle ids, AtenTensorHandle gates,
                                      AtenTensorHandle* shared, AtenTensorHandle* shared_gate,
                                      AtenTensorHandle* result);
AOTITorchError aoti_torch_cpu_clamped_swiglu(AtenTensorHandle x, double alpha, double limit, AtenTensorHandle* result);

}  // extern "C"

// eager.cpp registers each op of this list with torch's dispatcher.
#define QTOOL_OPS(OP) \
  OP(branches) \
  OP(packed_linear) \
  OP(packed_rows) \
  OP(rms_norm) \
  OP(gated_activation) \
  OP(rescale) \
  OP(route) \
  OP(packed_experts) \
  OP(combine) \
  OP(clamped_swiglu)
