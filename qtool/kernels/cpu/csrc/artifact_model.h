// Runs a checked call of an artifact on the model's branches, and keeps their states and snapshots.
#pragma once

#include <algorithm>

#include "artifact_call.h"
#include "branch_table.h"
#include "thread_pool.h"

namespace qtool {
namespace {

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
    for_each_part(copy, [](const uint8_t* state, uint8_t* saved, int64_t size) { std::copy_n(state, size, saved); });
  }

  void restore(int copy) const {
    for_each_part(copy, [](uint8_t* state, const uint8_t* saved, int64_t size) { std::copy_n(saved, size, state); });
  }

  void clear() const {
    for (const StateBytes& part : parts_) {
      if (!part.window) std::fill_n(cache_ + part.offset, part.size, 0);
    }
  }

 private:
  // Each draft copies all the recurrent states, and one core cannot move them at the speed of the memory.
  template <class Move>
  void for_each_part(int copy, const Move& move) const {
    uint8_t* const snapshot = snapshots_ + copy * snapshot_bytes_;
    parallel_for(std::ssize(parts_), [&](int64_t index) {
      move(cache_ + parts_[index].offset, snapshot + saved_offsets_[index], parts_[index].size);
    });
  }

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
      saved_offsets_.push_back(snapshot_bytes_);
      snapshot_bytes_ += part.size;
    }
  }

  std::vector<StateBytes> parts_;
  std::vector<int64_t> saved_offsets_;  // Each part lies this many bytes into a snapshot.
  int64_t snapshot_bytes_ = 0;
  uint8_t* cache_;
  uint8_t* snapshots_;
};

// The model's branches, with the states of the artifact's sequence.
struct Model {
  const Kernels& kernels;
  const Decoder& decoder;
  const float* rope;
  const StateMemory& memory;

  // Runs a call whose own tokens are `given`, and writes the streams of those at `output_tokens` to y. The inputs have
  // a row for each position from `call.kept` on.
  void run(const Call& call, const Tensor& given, const Activations& input, const Activations& block_inputs,
           std::vector<int64_t> output_tokens, float* y) const {
    SequenceHistory& history = call.record->history;
    const auto run_positions = [&](int64_t start, int64_t end, std::vector<int64_t> wanted, bool is_trial) {
      const int64_t first_row = start - call.kept;
      const int64_t count = end - start;
      const Step step{
          .x = input.data + first_row * input.width,
          .tokens = count,
          .sequences = {{.first_token = 0, .tokens = count, .start = start, .cache = memory.cache(), .rope = rope}},
          .output_tokens = std::move(wanted),
          .block_inputs = block_inputs.data + first_row * block_inputs.width,
          .block_inputs_width = block_inputs.width,
      };
      history.append(count, memory.reach(), memory, [&] { run_branches(kernels, decoder, step, y); }, is_trial);
    };

    history.go_back(call.kept, memory);
    call.record->has_long_factors = call.needs_long_factors;
    for (int64_t i = 0; i < given.numel(); ++i) call.ids[call.start + i] = given.int64_at(i);
    // The few tokens that a rejected draft has cost run in the same pass over the weights as the call's own.
    const bool has_lost_tokens = call.kept < call.start;
    const bool is_draft = given.size(0) > 1 && given.numel() <= kLongestTrial;
    const bool follows_draft =
        has_lost_tokens && call.start - call.kept <= kLongestTrial && (is_draft || given.numel() == 1);
    if (follows_draft && call.end - call.kept <= kLongestTrial) {
      for (int64_t& token : output_tokens) token += call.start - call.kept;
      run_positions(call.kept, call.end, std::move(output_tokens), /*is_trial=*/true);
      return;
    }
    if (has_lost_tokens) run_positions(call.kept, call.start, /*wanted=*/{}, /*is_trial=*/follows_draft);
    run_positions(call.start, call.end, std::move(output_tokens), /*is_trial=*/is_draft);
  }
};

}  // namespace
}  // namespace qtool
