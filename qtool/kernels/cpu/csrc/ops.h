// The ops, in the form in which AOTInductor's generated code calls them. The export gives it these declarations, and
// native.py has their schemas. An optional tensor is a pointer to its handle, or null. Each op makes `*result`.
#pragma once

#include <torch/csrc/inductor/aoti_torch/c/shim.h>

extern "C" {

AOTITorchError aoti_torch_cpu_branches(AtenTensorHandle x, AtenTensorHandle positions,
                                       AtenTensorHandle* sequence_starts, AtenTensorHandle* slots,
                                       AtenTensorHandle* long_rope, AtenTensorHandle* output_tokens,
                                       AtenTensorHandle rope, AtenTensorHandle table, AtenTensorHandle weights,
                                       AtenTensorHandle cache, AtenTensorHandle* result);
AOTITorchError aoti_torch_cpu_packed_linear(AtenTensorHandle x, AtenTensorHandle data, AtenTensorHandle* scales,
                                            AtenTensorHandle* zeros, AtenTensorHandle* bias,
                                            AtenTensorHandle* residual, AtenTensorHandle* input_scale,
                                            int64_t rounding, int64_t bits, int64_t rows, AtenTensorHandle* result);
AOTITorchError aoti_torch_cpu_packed_rows(AtenTensorHandle ids, AtenTensorHandle data, AtenTensorHandle* scales,
                                          AtenTensorHandle* zeros, int64_t bits, int64_t rows, int64_t columns,
                                          AtenTensorHandle* result);
AOTITorchError aoti_torch_cpu_rms_norm(AtenTensorHandle x, AtenTensorHandle weight, double eps,
                                       AtenTensorHandle* result);
AOTITorchError aoti_torch_cpu_gated_activation(AtenTensorHandle x, int64_t gelu, AtenTensorHandle* result);
AOTITorchError aoti_torch_cpu_rescale(AtenTensorHandle x, double scale, double softcap, AtenTensorHandle* result);

}  // extern "C"

// eager.cpp registers each op of this list with torch's dispatcher.
#define QTOOL_OPS(OP) \
  OP(branches) \
  OP(packed_linear) \
  OP(packed_rows) \
  OP(rms_norm) \
  OP(gated_activation) \
  OP(rescale)
