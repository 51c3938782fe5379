// Binds the kernels to torch. Each op checks its arguments, makes its result, and calls a kernel.
//
// These ops keep no state. The caller owns each cache, and knows how many of its positions are valid.
#include "ops.h"

#include <torch/csrc/stable/c/shim.h>

#include <numeric>

#include "arguments.h"
#include "branch_table.h"
#include "thread_pool.h"

namespace qtool {

// thread_pool.h borrows torch's threads through these two functions.
int host_threads() {
  uint32_t count = 1;
  torch_get_num_threads(&count);
  return count;
}

void host_fork(int count, Task task, const void* context) {
  struct Work {
    Task task;
    const void* context;
  } work{task, context};
  const auto run_range = [](int64_t first, int64_t end, void* argument) {
    const Work& work = *static_cast<const Work*>(argument);
    for (int64_t index = first; index < end; ++index) work.task(work.context, index);
  };
  if (torch_parallel_for(0, count, /*grain_size=*/1, run_range, &work) != AOTI_TORCH_SUCCESS) {
    throw std::runtime_error("qtool: torch could not start its threads");
  }
}

namespace {

// Reads an optional list of int64, and returns `otherwise` if it was left out.
std::vector<int64_t> indices_or(AtenTensorHandle* handle, std::vector<int64_t> otherwise) {
  if (!handle) return otherwise;
  const Tensor tensor(*handle);
  require(tensor.is_int64_list(), "a step's indices must be lists of int64");
  std::vector<int64_t> indices(tensor.numel());
  for (int64_t i = 0; i < tensor.numel(); ++i) indices[i] = tensor.int64_at(i);
  return indices;
}

// A negative index counts from the end, as in Python. If the list is left out, every token is wanted.
std::vector<int64_t> checked_output_tokens(AtenTensorHandle* handle, int64_t tokens) {
  std::vector<int64_t> wanted = indices_or(handle, {});
  if (!handle) {
    wanted.resize(tokens);
    std::iota(wanted.begin(), wanted.end(), 0);
  }
  int64_t previous = -1;
  for (int64_t& token : wanted) {
    if (token < 0) token += tokens;
    require(token > previous && token < tokens, "the tokens that are wanted must ascend, within the step");
    previous = token;
  }
  return wanted;
}

}  // namespace
}  // namespace qtool

using namespace qtool;

// Runs all of a decoder's branches, which `table` describes (see branch_table.h), on the tokens of some sequences.
//
// Sequence i has the tokens [sequence_starts[i], sequence_starts[i + 1]) of x, and its KV caches are cache[slots[i]].
// It is rotated by LongRoPE's long factors unless long_rope[i] is 0. By default there is one sequence, in slot 0.
AOTITorchError aoti_torch_cpu_branches(AtenTensorHandle x, AtenTensorHandle positions,
                                       AtenTensorHandle* sequence_starts, AtenTensorHandle* slots,
                                       AtenTensorHandle* long_rope, AtenTensorHandle* output_tokens,
                                       AtenTensorHandle rope, AtenTensorHandle table, AtenTensorHandle weights,
                                       AtenTensorHandle cache, AtenTensorHandle* block_inputs,
                                       AtenTensorHandle* result) {
  const Activations input = activations_of(x);
  const Positions token_positions(positions, input.tokens);
  const RopeTables ropes = checked_rope_tables(rope);
  const Decoder decoder = read_decoder(Tensor(table), array_of(weights), ropes.capacity, ropes.width, input.width);

  const Tensor caches(cache);
  require(caches.dims() == 2 && caches.size(1) == decoder.cache_bytes, "the cache must be [slots, a slot's bytes]");
  uint8_t* const cache_memory = caches.array().bytes(caches.numel());

  const std::vector<int64_t> starts = indices_or(sequence_starts, {0, input.tokens});
  const std::vector<int64_t> slot_of = indices_or(slots, {0});
  const std::vector<int64_t> is_long = indices_or(long_rope, std::vector<int64_t>(slot_of.size(), 0));
  require(starts.size() == slot_of.size() + 1 && is_long.size() == slot_of.size(), "each sequence needs one slot");
  require(starts.front() == 0 && starts.back() == input.tokens, "the sequences must cover the step's tokens");

  Step step{.x = input.data, .tokens = input.tokens};
  step.output_tokens = checked_output_tokens(output_tokens, input.tokens);
  if (block_inputs) {
    const Activations given = activations_of(*block_inputs);
    require(given.tokens == input.tokens, "each token needs its block inputs");
    step.block_inputs = given.data;
    step.block_inputs_width = given.width;
  }
  for (size_t i = 0; i < slot_of.size(); ++i) {
    require(starts[i] < starts[i + 1] && starts[i + 1] <= input.tokens, "the sequences' starts must ascend");
    require(slot_of[i] >= 0 && slot_of[i] < caches.size(0), "the cache has no such slot");
    const int64_t tokens = starts[i + 1] - starts[i];
    step.sequences.push_back({
        .first_token = starts[i],
        .tokens = tokens,
        .start = token_positions.checked_start(starts[i], tokens, ropes.capacity),
        .cache = cache_memory + slot_of[i] * decoder.cache_bytes,
        .rope = ropes.tables_of(is_long[i] != 0),
    });
  }
  const Kernels& kernels = chosen_kernels();
  run_branches(kernels, decoder, step, new_result(step.output_tokens.size(), input.width, result));
  return AOTI_TORCH_SUCCESS;
}

AOTITorchError aoti_torch_cpu_packed_linear(AtenTensorHandle x, AtenTensorHandle data, AtenTensorHandle* scales,
                                            AtenTensorHandle* zeros, AtenTensorHandle* bias,
                                            AtenTensorHandle* residual, AtenTensorHandle* input_scale,
                                            int64_t rounding, int64_t bits, int64_t levels, int64_t scaling,
                                            int64_t group_size, int64_t rows, AtenTensorHandle* result) {
  const Activations input = activations_of(x);
  const WeightArguments weight{
      .data = array_of(data),
      .scales = array_of(scales),
      .zeros = array_of(zeros),
      .bits = bits,
      .levels = levels,
      .scaling = scaling,
      .group_size = group_size,
      .rows = rows,
      .columns = input.width,
  };
  Linear op = checked_linear(weight, array_of(bias), array_of(input_scale), rounding);
  op.x = input.data;
  op.tokens = input.tokens;
  op.residual = array_of(residual).optional_floats(input.tokens * rows);
  const Kernels& kernels = chosen_kernels();
  op.y = new_result(input.tokens, rows, result);
  op.y_stride = rows;
  with_thread_pool([&] { kernels.linear(op); });
  return AOTI_TORCH_SUCCESS;
}

// The result has one row of the weight for each id, however the ids are shaped.
AOTITorchError aoti_torch_cpu_packed_rows(AtenTensorHandle ids, AtenTensorHandle data, AtenTensorHandle* scales,
                                          AtenTensorHandle* zeros, int64_t bits, int64_t levels, int64_t scaling,
                                          int64_t group_size, int64_t rows, int64_t columns, AtenTensorHandle* result) {
  const Tensor tokens(ids);
  require((tokens.is_int64_list() || tokens.is_int64_matrix()) && tokens.numel() > 0,
          "tokens must be an int64 matrix, such as [1, S], with S at least 1");
  for (int64_t i = 0; i < tokens.numel(); ++i) {
    require(tokens.int64_at(i) >= 0 && tokens.int64_at(i) < rows, "a token id has no row in the embedding");
  }
  const Matrix weight = checked_matrix({
      .data = array_of(data),
      .scales = array_of(scales),
      .zeros = array_of(zeros),
      .bits = bits,
      .levels = levels,
      .scaling = scaling,
      .group_size = group_size,
      .rows = rows,
      .columns = columns,
  });
  const Kernels& kernels = chosen_kernels();
  float* const y = new_result(tokens.numel(), columns, result);
  for (int64_t i = 0; i < tokens.numel(); ++i) kernels.read_row(weight, tokens.int64_at(i), y + i * columns);
  return AOTI_TORCH_SUCCESS;
}

AOTITorchError aoti_torch_cpu_rms_norm(AtenTensorHandle x, AtenTensorHandle weight, double eps,
                                       AtenTensorHandle* result) {
  const Activations input = activations_of(x);
  const float* norm_weight = array_of(weight).floats(input.width);
  const Kernels& kernels = chosen_kernels();
  float* const y = new_result(input.tokens, input.width, result);
  kernels.rms_norm(input.data, norm_weight, eps, input.tokens, input.width, y);
  return AOTI_TORCH_SUCCESS;
}

AOTITorchError aoti_torch_cpu_gated_activation(AtenTensorHandle x, int64_t gelu, AtenTensorHandle* result) {
  const Activations input = activations_of(x);
  require(input.width % 2 == 0, "expected a gate and a value of one width");
  const int64_t width = input.width / 2;
  const Kernels& kernels = chosen_kernels();
  kernels.gated_activation(input.data, input.tokens, width, gelu != 0, new_result(input.tokens, width, result));
  return AOTI_TORCH_SUCCESS;
}

AOTITorchError aoti_torch_cpu_rescale(AtenTensorHandle x, double scale, double softcap, AtenTensorHandle* result) {
  const Activations input = activations_of(x);
  const Kernels& kernels = chosen_kernels();
  float* const y = new_result(input.tokens, input.width, result);
  kernels.rescale(input.data, input.tokens * input.width, scale, softcap, y);
  return AOTI_TORCH_SUCCESS;
}
