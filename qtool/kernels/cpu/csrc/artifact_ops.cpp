// The ops behind an artifact's forward(tokens, input_pos). Its caller has no Cache, so these keep the record of the
// artifact's one sequence, and hold each call to it.
#include "artifact_ops.h"

#include <algorithm>

#include "arguments.h"
#include "branch_table.h"

namespace qtool {
namespace {

// An artifact's state starts with this record, which starts as zeros.
struct SequenceRecord {
  int64_t length;         // The KV caches hold this many positions. No block keeps a count of its own.
  bool has_long_factors;  // The cached keys were turned by LongRoPE's long factors.
};

// The record has a page to itself, and any caches follow it. export/aoti/cpu_module.py has the same number.
constexpr int64_t kRecordBytes = 4096;

// A caller who knows that its sequence will be long adds this to the positions, and gets the long factors at once.
constexpr int64_t kLongSequenceOffset = int64_t{1} << 32;

void require_no_gap(const SequenceRecord& record, int64_t start) {
  require(start <= record.length, "positions must go on from those already run, or go back to an earlier one");
}

// Returns the index of the last token in each row of `tokens`. Those are the tokens whose logits the caller gets.
std::vector<int64_t> last_of_each_row(const Tensor& tokens, int64_t expected_count) {
  require(tokens.is_int64_matrix() && tokens.numel() == expected_count, "tokens must be an int64 matrix");
  std::vector<int64_t> indices(tokens.size(0));
  for (int64_t row = 0; row < tokens.size(0); ++row) indices[row] = (row + 1) * tokens.size(1) - 1;
  return indices;
}

}  // namespace
}  // namespace qtool

using namespace qtool;

// LongRoPE turns every position of a sequence by its short factors, until the sequence passes the model's original
// length. From then on it turns every position by the long factors, the earlier ones too. So the op keeps the inputs of
// the first `original_length` positions, and fills the cache again from them whenever the factors change.
// A model that never changes its factors has an `original_length` of 0.
//
// The state is the record, the KV caches, and then those inputs.
AOTITorchError aoti_torch_cpu_artifact_branches(AtenTensorHandle x, AtenTensorHandle tokens, AtenTensorHandle input_pos,
                                                AtenTensorHandle rope, AtenTensorHandle table, AtenTensorHandle weights,
                                                AtenTensorHandle state, int64_t original_length,
                                                AtenTensorHandle* result) {
  const Activations input = activations_of(x);
  const RopeTables ropes = checked_rope_tables(rope);
  const Decoder decoder = read_decoder(Tensor(table), array_of(weights), ropes.capacity, ropes.width, input.width);
  const bool follows_long_rope = original_length != 0;
  require(!follows_long_rope || (ropes.factor_sets == 2 && original_length > 0 && original_length <= ropes.capacity),
          "LongRoPE needs the tables of its long factors, and an original length inside the cache");

  const Positions positions(input_pos, input.tokens);
  const bool asks_for_long_factors = follows_long_rope && positions.first() >= kLongSequenceOffset;
  const int64_t offset = asks_for_long_factors ? kLongSequenceOffset : 0;
  const int64_t start = positions.checked_start(/*first_token=*/0, input.tokens, ropes.capacity, offset);
  const int64_t end = start + input.tokens;
  const bool needs_long_factors = asks_for_long_factors || (follows_long_rope && end > original_length);

  const int64_t kept_input_bytes = original_length * input.width * size_of(Float::f32);
  uint8_t* const memory = state_memory(array_of(state), kRecordBytes + decoder.cache_bytes + kept_input_bytes);
  auto& record = *reinterpret_cast<SequenceRecord*>(memory);
  uint8_t* const cache = memory + kRecordBytes;
  auto* const kept_inputs = reinterpret_cast<float*>(cache + decoder.cache_bytes);
  require_no_gap(record, start);

  const float* const tables = ropes.tables_of(needs_long_factors);
  const Step step{
      .x = input.data,
      .tokens = input.tokens,
      .sequences = {{.first_token = 0, .tokens = input.tokens, .start = start, .cache = cache, .rope = tables}},
      .output_tokens = last_of_each_row(Tensor(tokens), input.tokens),
  };
  const Kernels& kernels = chosen_kernels();
  float* const y = new_result(step.output_tokens.size(), input.width, result);

  if (needs_long_factors != record.has_long_factors && start > 0) {
    // Either the old sequence or the new one is short, so all that they share lies within the original length.
    const Step earlier_tokens{
        .x = kept_inputs,
        .tokens = start,
        .sequences = {{.first_token = 0, .tokens = start, .start = 0, .cache = cache, .rope = tables}},
        .output_tokens = {},
    };
    run_branches(kernels, decoder, earlier_tokens, /*y=*/nullptr);
  }
  record.has_long_factors = needs_long_factors;
  if (start < original_length) {
    const int64_t kept_tokens = std::min(end, original_length) - start;
    std::copy_n(input.data, kept_tokens * input.width, kept_inputs + start * input.width);
  }
  run_branches(kernels, decoder, step, y);
  record.length = end;
  return AOTI_TORCH_SUCCESS;
}

// An artifact whose branches are separate ops calls this one before them. It checks the positions and records the new
// length. It returns a copy of x, so that the compiler cannot move any branch in front of it.
AOTITorchError aoti_torch_cpu_artifact_advance(AtenTensorHandle x, AtenTensorHandle input_pos, AtenTensorHandle state,
                                               int64_t capacity, AtenTensorHandle* result) {
  const Activations input = activations_of(x);
  const int64_t start = Positions(input_pos, input.tokens).checked_start(/*first_token=*/0, input.tokens, capacity);
  auto& record = *reinterpret_cast<SequenceRecord*>(state_memory(array_of(state), kRecordBytes));
  require_no_gap(record, start);
  std::copy_n(input.data, input.tokens * input.width, new_result(input.tokens, input.width, result));
  record.length = start + input.tokens;
  return AOTI_TORCH_SUCCESS;
}
