// The ops behind an artifact's forward(tokens, input_pos). Its caller has no Cache, so these keep the record of the
// artifact's one sequence, and hold each call to it.
//
// A call may go back to a position that the states no longer have. They then return to a snapshot or to the start, and
// the tokens in between run again. So `artifact_tokens` first says which tokens are to run, the traced module embeds
// those, and `artifact_branches` runs them. Only that last op changes anything, once the whole call has been checked.
#include "artifact_ops.h"

#include <algorithm>
#include <numeric>

#include "artifact_model.h"
#include "mtp_head.h"

namespace qtool {
namespace {

Tensor checked_tokens(AtenTensorHandle handle) {
  const Tensor tokens(handle);
  require(tokens.is_int64_matrix() && tokens.numel() > 0,
          "tokens must be an int64 matrix, such as [1, S], with S at least 1");
  return tokens;
}

// Returns the index of the last token in each row of `tokens`. Those are the tokens whose logits the caller gets.
std::vector<int64_t> last_of_each_row(const Tensor& tokens) {
  std::vector<int64_t> indices(tokens.size(0));
  for (int64_t row = 0; row < tokens.size(0); ++row) indices[row] = (row + 1) * tokens.size(1) - 1;
  return indices;
}

// Makes an int64 list, which `*result` owns, and returns its data.
int64_t* new_id_list(int64_t count, AtenTensorHandle* result) {
  const int64_t stride = 1;
  const AOTITorchError error = aoti_torch_empty_strided(/*ndim=*/1, &count, &stride, aoti_torch_dtype_int64(),
                                                        aoti_torch_device_type_cpu(), /*device_index=*/0, result);
  if (error != AOTI_TORCH_SUCCESS) throw std::bad_alloc();
  void* data;
  aoti_torch_get_data_ptr(*result, &data);
  return static_cast<int64_t*>(data);
}

}  // namespace
}  // namespace qtool

using namespace qtool;

// Returns a list of the tokens that a call must run: any earlier ones that the states will lose, and then its own.
AOTITorchError aoti_torch_cpu_artifact_tokens(AtenTensorHandle tokens, AtenTensorHandle input_pos,
                                              AtenTensorHandle record, int64_t capacity, int64_t original_length,
                                              AtenTensorHandle* result) {
  const Tensor given = checked_tokens(tokens);
  const Call call(input_pos, given.numel(), record, capacity, original_length);
  int64_t* const to_run = new_id_list(call.end - call.kept, result);
  int64_t* const own = std::copy(call.ids + call.kept, call.ids + call.start, to_run);
  for (int64_t i = 0; i < given.numel(); ++i) own[i] = given.int64_at(i);
  return AOTI_TORCH_SUCCESS;
}

// x and `block_inputs` have a row for each token that `artifact_tokens` listed. The result has the last residual
// stream at the end of each row of `tokens`.
AOTITorchError aoti_torch_cpu_artifact_branches(AtenTensorHandle x, AtenTensorHandle* block_inputs,
                                                AtenTensorHandle tokens, AtenTensorHandle input_pos,
                                                AtenTensorHandle rope, AtenTensorHandle table, AtenTensorHandle weights,
                                                AtenTensorHandle record, AtenTensorHandle state,
                                                AtenTensorHandle* overwritten, int64_t original_length,
                                                AtenTensorHandle* result) {
  const Activations input = activations_of(x);
  const Activations inputs_of_blocks = block_inputs ? activations_of(*block_inputs) : Activations{};
  const RopeTables ropes = checked_rope_tables(rope);
  const Decoder decoder = read_decoder(Tensor(table), array_of(weights), ropes.capacity, ropes.width, input.width);
  const Tensor given = checked_tokens(tokens);
  const Call call(input_pos, given.numel(), record, ropes.capacity, original_length);
  require(input.tokens == call.end - call.kept && (!block_inputs || inputs_of_blocks.tokens == input.tokens),
          "the inputs must have a row for each token that is to run");
  require(call.purpose == Purpose::plain, "this artifact has no MTP head");
  const float* const tables = ropes.tables_of(call.needs_long_factors);
  const StateMemory memory(state, overwritten, decoder.cache_bytes);
  const Model model{chosen_kernels(), decoder, tables, memory};
  model.run(call, given, input, inputs_of_blocks, last_of_each_row(given),
            new_result(given.size(0), input.width, result));
  return AOTI_TORCH_SUCCESS;
}

// This stands for `artifact_branches` in an artifact that has an MTP head. It runs the model or the head, as the call
// asks, and then the last norm of that one.
AOTITorchError aoti_torch_cpu_artifact_branches_or_mtp(
    AtenTensorHandle x, AtenTensorHandle tokens, AtenTensorHandle input_pos, AtenTensorHandle rope,
    AtenTensorHandle table, AtenTensorHandle weights, AtenTensorHandle record, AtenTensorHandle state,
    AtenTensorHandle* overwritten, AtenTensorHandle head_table, AtenTensorHandle head_weights,
    AtenTensorHandle outer_table, AtenTensorHandle outer_weights, AtenTensorHandle head_state,
    AtenTensorHandle* result) {
  const Activations input = activations_of(x);
  const int64_t width = input.width;
  const RopeTables ropes = checked_rope_tables(rope);
  const float* const tables = ropes.tables_of(/*long_factors=*/false);
  const Tensor given = checked_tokens(tokens);
  const Call call(input_pos, given.numel(), record, ropes.capacity, /*original_length=*/0);
  require(input.tokens == call.end - call.kept, "the inputs must have a row for each token that is to run");
  const Kernels& kernels = chosen_kernels();
  const MtpHead head(read_decoder(Tensor(head_table), array_of(head_weights), ropes.capacity, ropes.width, width),
                     TableReader(Tensor(outer_table), array_of(outer_weights)), array_of(head_state), ropes.capacity);
  const std::vector<int64_t> output_tokens = last_of_each_row(given);
  if (call.is_for_head()) {
    head.run(kernels, call, input, tables, output_tokens, new_result(given.size(0), width, result));
    return AOTI_TORCH_SUCCESS;
  }

  const Decoder decoder = read_decoder(Tensor(table), array_of(weights), ropes.capacity, ropes.width, width);
  const StateMemory memory(state, overwritten, decoder.cache_bytes);
  const Model model{kernels, decoder, tables, memory};
  float* const y = new_result(given.size(0), width, result);
  call.record->kept_streams = std::min(call.record->kept_streams, call.start);
  if (call.purpose == Purpose::keep_streams) {
    std::vector<int64_t> every_token(given.numel());
    std::iota(every_token.begin(), every_token.end(), 0);
    model.run(call, given, input, /*block_inputs=*/{}, every_token, head.stream(call.start));
    call.record->kept_streams = call.end;
    for (int64_t row = 0; row < given.size(0); ++row) {
      std::copy_n(head.stream(call.start + output_tokens[row]), width, y + row * width);
    }
  } else {
    model.run(call, given, input, /*block_inputs=*/{}, output_tokens, y);
  }
  kernels.rms_norm(y, head.model_norm().weight, head.model_norm().eps, given.size(0), width, y);
  return AOTI_TORCH_SUCCESS;
}

// An artifact whose branches are separate ops calls this one before them. It has only whole KV caches, so this checks
// the positions and records the new length. It returns a copy of x, so that the compiler cannot move any branch in
// front of it.
AOTITorchError aoti_torch_cpu_artifact_advance(AtenTensorHandle x, AtenTensorHandle input_pos, AtenTensorHandle record,
                                               int64_t capacity, AtenTensorHandle* result) {
  const Activations input = activations_of(x);
  const Call call(input_pos, input.tokens, record, capacity, /*original_length=*/0);
  require(call.purpose == Purpose::plain, "this artifact has no MTP head");
  std::copy_n(input.data, input.tokens * input.width, new_result(input.tokens, input.width, result));
  call.record->history.set_length(call.end);
  return AOTI_TORCH_SUCCESS;
}
