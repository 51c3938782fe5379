// One projection of all of a block's routed experts, such as their down projections. Its part of the table is a
// number and that many stacked linears, whose outputs lie side by side; or else 0 and a group for each expert.
#pragma once

#include <algorithm>
#include <span>

#include "scratch.h"
#include "table_reader.h"

namespace qtool {
namespace {

// The choices of a few experts, which are multiplied together.
struct Wave {
  std::span<const ExpertBatch> batches;
  int64_t choices;
};

// What the experts read. `ExpertsProduct` has the same fields.
struct ExpertInput {
  const float* x;
  const int32_t* sources;
  const void* prepared;
};

class ExpertProjections {
 public:
  ExpertProjections(TableReader& table, int64_t experts, int64_t columns) : columns_(columns) {
    for (int64_t parts_left = table.read_number(); parts_left > 0; --parts_left) {
      stacked_.push_back(table.read_stacked_linear(experts, columns));
      rows_ += stacked_.back().first.weight.rows;
    }
    if (!stacked_.empty()) return;
    for (int64_t expert = 0; expert < experts; ++expert) {
      separate_.push_back(table.read_group(columns));
      rows_ = separate_.front().rows;
      require(separate_.back().rows == rows_, "a block's experts differ in their shapes");
    }
  }

  int64_t rows() const { return rows_; }

  bool can_fuse_swiglu() const { return stacked_.size() == 1 && rows_ % (2 * kPanel) == 0; }

  // Rounds tokens that several experts will read, once for them all. Returns null if they round in several ways.
  const void* prepare(const Kernels& kernels, const float* x, int64_t tokens) const {
    return stacked_.size() == 1 ? prepare_for_all(kernels, stacked_.front(), x, tokens) : nullptr;
  }

  void multiply(const Kernels& kernels, const Wave& wave, const ExpertInput& input, const LinearOutput& output) const {
    if (!separate_.empty()) return multiply_separately(kernels, wave, input, output);
    float* y = output.y;
    for (const StackedLinear& part : stacked_) {
      ExpertsProduct op{
          .stacked = part,
          .batches = wave.batches.data(),
          .batch_count = std::ssize(wave.batches),
          .sources = input.sources,
          .prepared = input.prepared,
      };
      op.stacked.first.x = input.x;
      op.stacked.first.y = y;
      op.stacked.first.y_stride = output.y_stride;
      op.stacked.first.fuses_swiglu = output.fuses_swiglu;
      kernels.experts_product(op);
      y += part.first.weight.rows;
    }
  }

 private:
  void multiply_separately(const Kernels& kernels, const Wave& wave, const ExpertInput& input,
                           LinearOutput output) const {
    const float* x = input.sources ? gather(input, wave.choices) : input.x;
    for (const ExpertBatch& batch : wave.batches) {
      separate_[batch.expert].multiply(kernels, {.x = x, .tokens = batch.choices}, output);
      x += batch.choices * columns_;
      output.y += batch.choices * output.y_stride;
    }
  }

  const float* gather(const ExpertInput& input, int64_t choices) const {
    float* const gathered = scratch_floats(Buffer::prepared, choices * columns_);
    for (int64_t choice = 0; choice < choices; ++choice) {
      std::copy_n(input.x + input.sources[choice] * columns_, columns_, gathered + choice * columns_);
    }
    return gathered;
  }

  const int64_t columns_;
  int64_t rows_ = 0;
  // One of these two is empty.
  std::vector<StackedLinear> stacked_;
  std::vector<InputGroup> separate_;
};

}  // namespace
}  // namespace qtool
