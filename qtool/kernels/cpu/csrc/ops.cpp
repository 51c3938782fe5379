// Binds the kernels to torch.
#include "ops.h"

#include <torch/csrc/stable/c/shim.h>

#include "arguments.h"
#include "layout.h"
#include "long_rope.h"

namespace qtool {

int host_threads() {
  uint32_t count = 1;
  torch_get_num_threads(&count);
  return count;
}

void host_fork(int count, Task task, const void* context) {
  auto range = [&](int64_t first, int64_t last) {
    for (int64_t i = first; i < last; ++i) task(context, i);
  };
  auto call = [](int64_t first, int64_t last, void* f) { (*static_cast<decltype(range)*>(f))(first, last); };
  if (torch_parallel_for(0, count, 1, call, &range)) throw std::runtime_error("qtool: torch could not start its threads");
}

}  // namespace qtool

using namespace qtool;

AOTITorchError aoti_torch_cpu_branches(AtenTensorHandle input, AtenTensorHandle input_pos, AtenTensorHandle rope,
                                       AtenTensorHandle table, AtenTensorHandle weights, AtenTensorHandle cache,
                                       double eps, int64_t last_only, AtenTensorHandle* result) {
  const Tensor x(input);
  const float* values = x.matrix();
  const int64_t tokens = x.sizes[0], width = x.sizes[1];
  Layout layout(Tensor(table), array_of(weights), array_of(cache));
  const Tensor positions(input_pos);
  const LongRope long_rope(layout.history, width);
  const int64_t offset = long_rope.offset(positions);
  const int64_t tables = long_rope.switches() ? 2 * layout.tables : layout.tables;
  Attention call = attention_call(positions, tokens, Tensor(rope), eps, tables, offset);
  const bool is_long = long_rope.is_long(call.start + tokens, offset);
  if (is_long) call.rope += layout.tables * call.capacity * call.dim;
  std::vector<Branch> branches;
  while (!layout.done()) branches.push_back(layout.branch(call, width));
  const Kernels& path = kernels();
  float* y = Tensor::create(last_only ? 1 : tokens, width, result);
  const Stream stream{values, y, tokens, width, call.start, call.eps, last_only != 0};
  long_rope.follow(path, branches, stream, is_long);
  run_branches(path, branches, stream);
  for (const Branch& branch : branches) {
    if (branch.attention.heads) filled(branch.attention) = call.start + tokens;
  }
  return AOTI_TORCH_SUCCESS;
}

AOTITorchError aoti_torch_cpu_packed_linear(AtenTensorHandle input, AtenTensorHandle data, AtenTensorHandle* scales,
                                            AtenTensorHandle* zeros, AtenTensorHandle* bias,
                                            AtenTensorHandle* residual, AtenTensorHandle* input_scale,
                                            int64_t rounding, int64_t bits, int64_t rows, AtenTensorHandle* result) {
  const Tensor x(input);
  const float* values = x.matrix();
  const Matrix w = matrix(array_of(data), array_of(scales), array_of(zeros), bits, rows, x.sizes[1]);
  Linear op = linear_layer(w, array_of(bias), array_of(input_scale), rounding);
  op.x = values, op.tokens = x.sizes[0], op.y_stride = rows;
  op.residual = array_of(residual).optional_floats(op.tokens * rows);
  const Kernels& path = kernels();
  op.y = Tensor::create(op.tokens, rows, result);
  with_team([&] { path.linear(op); });
  return AOTI_TORCH_SUCCESS;
}

AOTITorchError aoti_torch_cpu_packed_rows(AtenTensorHandle tokens, AtenTensorHandle data, AtenTensorHandle* scales,
                                          AtenTensorHandle* zeros, int64_t bits, int64_t rows, int64_t columns,
                                          AtenTensorHandle* result) {
  const Tensor ids(tokens);
  require(ids.is_index_row() && ids.count > 0, "tokens must be int64 [1, S], with S at least 1");
  for (int64_t i = 0; i < ids.count; ++i) {
    require(ids.index(i) >= 0 && ids.index(i) < rows, "a token id has no row in the embedding");
  }
  const Matrix w = matrix(array_of(data), array_of(scales), array_of(zeros), bits, rows, columns);
  const Kernels& path = kernels();
  float* y = Tensor::create(ids.count, columns, result);
  for (int64_t i = 0; i < ids.count; ++i) path.read_row(w, ids.index(i), y + i * columns);
  return AOTI_TORCH_SUCCESS;
}

AOTITorchError aoti_torch_cpu_cached_attention(AtenTensorHandle input, AtenTensorHandle input_pos,
                                               AtenTensorHandle rope, AtenTensorHandle cache,
                                               AtenTensorHandle* q_norm, AtenTensorHandle* k_norm, int64_t heads,
                                               int64_t kv_heads, int64_t window, double eps,
                                               AtenTensorHandle* kv_scales, double cap, AtenTensorHandle* result) {
  const Tensor qkv(input);
  const float* values = qkv.matrix();
  const Attention call = attention_call(Tensor(input_pos), qkv.sizes[0], Tensor(rope), eps);
  Attention op = attention_layer(call, qkv.sizes[1], array_of(cache), array_of(q_norm), array_of(k_norm), heads,
                                 kv_heads, window, array_of(kv_scales));
  const Kernels& path = kernels();
  op.cap = cap, op.qkv = values, op.y = Tensor::create(op.tokens, heads * op.dim, result);
  with_team([&] { path.attention(op); });
  filled(op) = op.start + op.tokens;
  return AOTI_TORCH_SUCCESS;
}

AOTITorchError aoti_torch_cpu_normalize(AtenTensorHandle input, AtenTensorHandle weight, double eps,
                                        AtenTensorHandle* result) {
  const Tensor x(input);
  const float* values = x.matrix();
  const int64_t tokens = x.sizes[0], width = x.sizes[1];
  const float* gains = array_of(weight).floats(width);
  kernels().rms_norm(values, gains, eps, tokens, width, Tensor::create(tokens, width, result));
  return AOTI_TORCH_SUCCESS;
}

AOTITorchError aoti_torch_cpu_swiglu(AtenTensorHandle input, int64_t gelu, AtenTensorHandle* result) {
  const Tensor x(input);
  const float* values = x.matrix();
  require(x.sizes[1] % 2 == 0, "expected a gate and a value of one width");
  kernels().swiglu(values, x.sizes[0], x.sizes[1] / 2, gelu, Tensor::create(x.sizes[0], x.sizes[1] / 2, result));
  return AOTI_TORCH_SUCCESS;
}

AOTITorchError aoti_torch_cpu_rescale(AtenTensorHandle input, double gain, double cap, AtenTensorHandle* result) {
  const Tensor x(input);
  const float* values = x.matrix();
  kernels().rescale(values, x.count, gain, cap, Tensor::create(x.sizes[0], x.sizes[1], result));
  return AOTI_TORCH_SUCCESS;
}
