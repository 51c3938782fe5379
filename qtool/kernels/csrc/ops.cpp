// Binds the kernels to torch. Every shape and index is checked here, before anything is written.
#include "ops.h"

#include <torch/csrc/stable/c/shim.h>

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <map>
#include <memory>
#include <mutex>

#include "tensor.h"

namespace qtool {

int thread_count() {
  uint32_t count = 1;
  torch_get_num_threads(&count);
  return count;
}

void run_tasks(int64_t count, void (*task)(const void*, int64_t), const void* context) {
  if (count == 1) return task(context, 0);
  std::atomic<int64_t> next{0};
  auto work = [&] {
    for (int64_t i; (i = next.fetch_add(1, std::memory_order_relaxed)) < count;) task(context, i);
  };
  auto run = [](int64_t, int64_t, void* f) { (*static_cast<decltype(work)*>(f))(); };
  if (torch_parallel_for(0, thread_count(), 1, run, &work)) throw std::bad_alloc();  // all that a task can throw
}

namespace {

const float* optional(AtenTensorHandle* handle, int64_t count) {
  return handle ? Tensor(*handle).floats(count) : nullptr;
}

Matrix matrix(AtenTensorHandle data, AtenTensorHandle* scales, AtenTensorHandle* zeros, int64_t bits, int64_t rows,
              int64_t columns) {
  require(rows > 0 && columns > 0 && (bits == 0 || (scales && (bits == 4 || bits == 8))), "not a packed weight");
  const int64_t lanes = round_up(rows, kPanel);
  const Tensor floats(scales ? *scales : data);
  Matrix w{nullptr, nullptr, nullptr, floats.float_type(), static_cast<int>(bits), rows, columns, columns};
  if (bits == 0) {
    w.data = Tensor(data).bytes(lanes * columns * size_of(scales ? Float::e4m3 : w.type));
    if (scales) w.scales = floats.bytes(lanes * size_of(w.type));
    return w;
  }
  const int64_t groups = floats.count / lanes;
  require(groups > 0 && columns % groups == 0, "the groups do not divide the width");
  w.group = columns / groups;
  w.data = Tensor(data).bytes(lanes * groups * ceil_div(w.group, 8) * bits);
  w.scales = floats.bytes(lanes * groups * size_of(w.type));
  if (zeros) w.zeros = reinterpret_cast<const int8_t*>(Tensor(*zeros).bytes(lanes * groups));
  return w;
}

// A cache starts with a header that counts its valid positions.
constexpr int64_t kHeader = 64;

// An artifact would store a cache that is one of its tensors, as hundreds of megabytes of zeros. So it
// holds only the header, and the memory for that header's address is kept here. Each loaded copy of an
// artifact maps its tensors afresh, and so has a cache of its own.
uint8_t* cache_memory(const Tensor& cache, int64_t size) {
  if (cache.byte_count() != kHeader) return cache.bytes(size);
  using Memory = std::unique_ptr<void, void (*)(void*)>;
  static std::map<std::pair<void*, int64_t>, Memory> kept;
  static std::mutex mutex;
  std::lock_guard<std::mutex> lock(mutex);
  Memory& memory = kept.try_emplace({cache.bytes(kHeader), size}, nullptr, free).first->second;
  if (!memory) memory.reset(calloc(size + 64, 1));  // pages become resident as positions reach them
  if (!memory) throw std::bad_alloc();
  return reinterpret_cast<uint8_t*>(round_up(reinterpret_cast<intptr_t>(memory.get()), 64));
}

}  // namespace
}  // namespace qtool

using namespace qtool;

AOTITorchError aoti_torch_cpu_packed_linear(AtenTensorHandle input, AtenTensorHandle data, AtenTensorHandle* scales,
                                            AtenTensorHandle* zeros, AtenTensorHandle* bias,
                                            AtenTensorHandle* residual, AtenTensorHandle* input_scale,
                                            int64_t rounding, int64_t bits, int64_t rows, AtenTensorHandle* result) {
  const Tensor x(input);
  const float* values = x.matrix();
  const int64_t tokens = x.sizes[0];
  constexpr auto kStatic = static_cast<int64_t>(Rounding::fp8_static);
  require(rounding >= 0 && rounding <= kStatic && (rounding == kStatic) == (input_scale != nullptr),
          "static rounding, and no other, takes an input scale");
  kernels().linear({matrix(data, scales, zeros, bits, rows, x.sizes[1]), values, optional(bias, rows),
                    optional(residual, tokens * rows), Tensor::create(tokens, rows, result), tokens,
                    static_cast<Rounding>(rounding), optional(input_scale, 1)});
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
  const Matrix w = matrix(data, scales, zeros, bits, rows, columns);
  const Kernels& path = kernels();
  float* y = Tensor::create(ids.count, columns, result);
  for (int64_t i = 0; i < ids.count; ++i) path.read_row(w, ids.index(i), y + i * columns);
  return AOTI_TORCH_SUCCESS;
}

AOTITorchError aoti_torch_cpu_cached_attention(AtenTensorHandle input, AtenTensorHandle input_pos,
                                               AtenTensorHandle rope_table, AtenTensorHandle cache_tensor,
                                               AtenTensorHandle* q_norm, AtenTensorHandle* k_norm, int64_t heads,
                                               int64_t kv_heads, int64_t window, double eps,
                                               AtenTensorHandle* kv_scales, AtenTensorHandle* result) {
  const Tensor qkv(input), positions(input_pos), rope(rope_table), cache(cache_tensor);
  Attention op{qkv.matrix(), rope.matrix()};
  op.tokens = qkv.sizes[0], op.capacity = rope.sizes[0], op.dim = rope.sizes[1];
  op.heads = heads, op.kv_heads = kv_heads, op.window = window, op.eps = eps;
  op.scales = optional(kv_scales, 2), op.type = kv_scales ? Float::e4m3 : cache.float_type();
  op.q_norm = optional(q_norm, op.dim), op.k_norm = optional(k_norm, op.dim);
  require(kv_heads > 0 && heads > 0 && heads % kv_heads == 0 && op.dim % 2 == 0 && window >= 0 &&
              qkv.sizes[1] == (heads + 2 * kv_heads) * op.dim && op.type != Float::bf16,
          "not an attention layer's shapes");

  require(positions.is_index_row() && positions.count == op.tokens, "input_pos must be int64, one for each token");
  op.start = positions.index(0);
  require(op.start >= 0 && op.start <= op.capacity - op.tokens, "a position lies outside the maximum sequence length");
  for (int64_t i = 0; i < op.tokens; ++i) require(positions.index(i) == op.start + i, "positions must be consecutive");

  const int64_t elements = kv_heads * round_up(op.capacity, kPanel) * (op.dim + round_up(op.dim, kPanel));
  uint8_t* memory = cache_memory(cache, kHeader + elements * size_of(op.type));
  int64_t& filled = *reinterpret_cast<int64_t*>(memory);
  require(op.start <= filled, "positions must go on from those already run, or go back to an earlier one");
  const Kernels& path = kernels();
  op.cache = memory + kHeader;
  op.y = Tensor::create(op.tokens, heads * op.dim, result);
  path.attention(op);
  filled = op.start + op.tokens;
  return AOTI_TORCH_SUCCESS;
}

AOTITorchError aoti_torch_cpu_normalize(AtenTensorHandle input, AtenTensorHandle weight, double eps,
                                        AtenTensorHandle* result) {
  const Tensor x(input);
  const float* values = x.matrix();
  const int64_t tokens = x.sizes[0], width = x.sizes[1];
  const float* gains = Tensor(weight).floats(width);
  kernels().rms_norm(values, gains, eps, tokens, width, Tensor::create(tokens, width, result));
  return AOTI_TORCH_SUCCESS;
}

AOTITorchError aoti_torch_cpu_swiglu(AtenTensorHandle input, AtenTensorHandle* result) {
  const Tensor x(input);
  const float* values = x.matrix();
  require(x.sizes[1] % 2 == 0, "expected a gate and a value of one width");
  kernels().swiglu(values, x.sizes[0], x.sizes[1] / 2, Tensor::create(x.sizes[0], x.sizes[1] / 2, result));
  return AOTI_TORCH_SUCCESS;
}
