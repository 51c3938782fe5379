// The ops behind an artifact's forward(tokens, input_pos). Its caller has no Cache, so these keep the record of the
// artifact's one sequence, and hold each call to it.
//
// A call may go back to a position that the states no longer have. They then return to a snapshot or to the start, and
// the tokens in between run again. So `artifact_tokens` first says which tokens are to run, the traced module embeds
// those, and `artifact_branches` runs them. Only that last op changes anything, once the whole call has been checked.
#include "artifact_ops.h"

#include <algorithm>

#include "arguments.h"
#include "branch_table.h"
#include "sequence_history.h"

namespace qtool {
namespace {

// The record starts as zeros. The ids of the sequence's tokens follow it.
struct SequenceRecord {
  SequenceHistory history;  // It has the sequence's length. No block keeps a count of its own.
  bool has_long_factors;    // The cached keys were turned by LongRoPE's long factors.
};

// The record has a page to itself. export/aoti/cpu_module.py has the same number.
constexpr int64_t kRecordBytes = 4096;
static_assert(sizeof(SequenceRecord) <= kRecordBytes);

// A caller who knows that its sequence will be long adds this to the positions, and gets the long factors at once.
constexpr int64_t kLongSequenceOffset = int64_t{1} << 32;

// A call of the artifact that has been checked against the record of its sequence.
//
// LongRoPE turns every position of a sequence by its short factors, until the sequence passes the model's original
// length. From then on it turns every position by the long factors, the earlier ones too. So the whole sequence runs
// again whenever the factors change. A model that never changes them has an `original_length` of 0.
struct Call {
  Call(AtenTensorHandle input_pos, int64_t tokens, AtenTensorHandle record_handle, int64_t capacity,
       int64_t original_length) {
    const bool follows_long_rope = original_length != 0;
    const Positions positions(input_pos, tokens);
    const bool asks_for_long_factors = follows_long_rope && positions.first() >= kLongSequenceOffset;
    const int64_t offset = asks_for_long_factors ? kLongSequenceOffset : 0;
    start = positions.checked_start(/*first_token=*/0, tokens, capacity, offset);
    end = start + tokens;
    needs_long_factors = asks_for_long_factors || (follows_long_rope && end > original_length);

    uint8_t* const memory = state_memory(array_of(record_handle), kRecordBytes + capacity * sizeof(int64_t));
    record = reinterpret_cast<SequenceRecord*>(memory);
    ids = reinterpret_cast<int64_t*>(memory + kRecordBytes);
    const SequenceHistory& history = record->history;
    require(start <= history.length(), "positions must go on from those already run, or go back to an earlier one");
    kept = needs_long_factors == record->has_long_factors ? history.length_kept(start) : 0;
  }

  SequenceRecord* record;
  int64_t* ids;
  // The states keep the positions [0, kept). Those in [kept, start) run again, and [start, end) are the call's own.
  int64_t kept;
  int64_t start;
  int64_t end;
  bool needs_long_factors;
};

// One sequence's states, and after them the buffers of its snapshots. This is the `memory` of sequence_history.h.
class StateMemory {
 public:
  // `overwritten` has a row of StateBytes for each recurrent state and each ring, if there are any.
  StateMemory(AtenTensorHandle state, AtenTensorHandle* overwritten, int64_t cache_bytes) {
    if (overwritten) read_parts(Tensor(*overwritten), cache_bytes);
    cache_ = state_memory(array_of(state), cache_bytes + reach().most_snapshots() * snapshot_bytes_);
    snapshots_ = cache_ + cache_bytes;
  }

  uint8_t* cache() const { return cache_; }

  Reach reach() const { return Reach(parts_); }

  void save(int copy) const {
    uint8_t* saved = snapshots_ + copy * snapshot_bytes_;
    for (const StateBytes& part : parts_) saved = std::copy_n(cache_ + part.offset, part.size, saved);
  }

  void restore(int copy) const {
    const uint8_t* saved = snapshots_ + copy * snapshot_bytes_;
    for (const StateBytes& part : parts_) {
      std::copy_n(saved, part.size, cache_ + part.offset);
      saved += part.size;
    }
  }

  void clear() const {
    for (const StateBytes& part : parts_) {
      if (!part.window) std::fill_n(cache_ + part.offset, part.size, 0);
    }
  }

 private:
  void read_parts(const Tensor& table, int64_t cache_bytes) {
    constexpr int64_t kFields = 4;
    require(table.is_int64_matrix() && table.size(1) == kFields, "each overwritten state needs four int64s");
    for (int64_t first = 0; first < table.numel(); first += kFields) {
      const StateBytes part{
          .offset = table.int64_at(first),
          .size = table.int64_at(first + 1),
          .window = table.int64_at(first + 2),
          .positions = table.int64_at(first + 3),
      };
      require(part.offset >= 0 && part.size >= 0 && part.offset <= cache_bytes - part.size,
              "an overwritten state lies outside the cache");
      parts_.push_back(part);
      snapshot_bytes_ += part.size;
    }
  }

  std::vector<StateBytes> parts_;
  int64_t snapshot_bytes_ = 0;
  uint8_t* cache_;
  uint8_t* snapshots_;
};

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
  const float* const tables = ropes.tables_of(call.needs_long_factors);
  const StateMemory memory(state, overwritten, decoder.cache_bytes);
  const Kernels& kernels = chosen_kernels();
  float* const y = new_result(given.size(0), input.width, result);

  SequenceHistory& history = call.record->history;
  const auto run_positions = [&](int64_t start, int64_t end, std::vector<int64_t> output_tokens) {
    const int64_t first_row = start - call.kept;
    const int64_t count = end - start;
    const Step step{
        .x = input.data + first_row * input.width,
        .tokens = count,
        .sequences = {{.first_token = 0, .tokens = count, .start = start, .cache = memory.cache(), .rope = tables}},
        .output_tokens = std::move(output_tokens),
        .block_inputs = inputs_of_blocks.data + first_row * inputs_of_blocks.width,
        .block_inputs_width = inputs_of_blocks.width,
    };
    history.append(count, memory.reach(), memory, [&] { run_branches(kernels, decoder, step, y); });
  };

  history.go_back(call.kept, memory);
  call.record->has_long_factors = call.needs_long_factors;
  for (int64_t i = 0; i < given.numel(); ++i) call.ids[call.start + i] = given.int64_at(i);
  if (call.kept < call.start) run_positions(call.kept, call.start, /*output_tokens=*/{});
  run_positions(call.start, call.end, last_of_each_row(given));
  return AOTI_TORCH_SUCCESS;
}

// An artifact whose branches are separate ops calls this one before them. It has only whole KV caches, so this checks
// the positions and records the new length. It returns a copy of x, so that the compiler cannot move any branch in
// front of it.
AOTITorchError aoti_torch_cpu_artifact_advance(AtenTensorHandle x, AtenTensorHandle input_pos, AtenTensorHandle record,
                                               int64_t capacity, AtenTensorHandle* result) {
  const Activations input = activations_of(x);
  const Call call(input_pos, input.tokens, record, capacity, /*original_length=*/0);
  std::copy_n(input.data, input.tokens * input.width, new_result(input.tokens, input.width, result));
  call.record->history.set_length(call.end);
  return AOTI_TORCH_SUCCESS;
}
