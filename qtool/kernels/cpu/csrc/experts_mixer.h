// A mixture of experts. Its part of the table has, in this order:
//
//   the router's group
//   top_k, sigmoid, normalize, groups and top_groups, then the scale as a float, and the array choice_bias
//   the experts' activation, and the floats alpha and limit of the clamped one
//   the experts' projections: first gate and up, and then down
//   1 and the shared expert, which is a gated MLP; or else 0
//   1 and the group of the shared expert's gate; or else 0
#pragma once

#include <optional>

#include "expert_projections.h"
#include "gated_mlp_mixer.h"
#include "routing.h"
#include "thread_pool.h"

namespace qtool {
namespace {

// models/branch_table/experts.py numbers these in the same order.
enum class ExpertActivation : int64_t { swiglu, geglu, clamped };

class ExpertsMixer : public Mixer {
 public:
  ExpertsMixer(TableReader& table, const DecoderSizes& sizes)
      : width_(sizes.width),
        router_(table.read_group(width_)),
        routing_(read_routing(table, router_.rows)),
        activation_(static_cast<ExpertActivation>(table.read_number())),
        alpha_(table.read_float()),
        limit_(table.read_float()),
        in_proj_(table, routing_.experts, width_),
        intermediate_(in_proj_.rows() / 2),
        out_proj_(table, routing_.experts, intermediate_) {
    if (table.read_number() != 0) shared_.emplace(table, sizes);
    if (table.read_number() != 0) shared_gate_ = table.read_group(width_);
    require(activation_ >= ExpertActivation::swiglu && activation_ <= ExpertActivation::clamped,
            "the experts have no activation that the kernels know");
    require(in_proj_.rows() % 2 == 0 && out_proj_.rows() == width_ && (!shared_gate_ || shared_gate_->rows == 1),
            "a branch's widths do not fit");
  }

  // An expert gets only a share of a chunk's tokens, with which to hide the reading of its weights.
  bool wants_long_chunks() const override { return true; }

  void run(Chunk& chunk) const override {
    const Kernels& kernels = chunk.kernels();
    const LinearInput input{.x = chunk.normalized_stream(), .tokens = chunk.tokens()};
    float* const total = scratch_floats(Buffer::update, input.tokens * width_);
    clear(total, input.tokens * width_);
    add_routed_experts(kernels, input, total);
    if (shared_) add_shared_expert(kernels, input, total);
    chunk.add_to_stream(total);
  }

 private:
  // Experts go through both their projections in waves, so that what lies between stays in the CPU's cache. A wave ends
  // once it has this many choices for each thread. So one token's experts are a single wave.
  static constexpr int64_t kWaveChoicesPerThread = 128;

  static Routing read_routing(TableReader& table, int64_t experts) {
    const Routing routing{
        .experts = experts,
        .top_k = table.read_number(),
        .sigmoid = table.read_number() != 0,
        .normalize = table.read_number() != 0,
        .groups = table.read_number(),
        .top_groups = table.read_number(),
        .scale = table.read_float(),
        .choice_bias = table.read_array().optional_floats(experts),
    };
    check_routing(routing);
    return routing;
  }

  static void clear(float* values, int64_t count) {
    constexpr int64_t kValuesPerTask = 32768;
    parallel_for(ceil_div(count, kValuesPerTask), [&](int64_t task) {
      const int64_t first = task * kValuesPerTask;
      std::fill_n(values + first, std::min(kValuesPerTask, count - first), 0.f);
    });
  }

  static Wave first_wave(std::span<const ExpertBatch> batches) {
    const int64_t enough = kWaveChoicesPerThread * thread_count();
    size_t count = 0;
    int64_t choices = 0;
    while (count < batches.size() && choices < enough) choices += batches[count++].choices;
    return {.batches = batches.first(count), .choices = choices};
  }

  GroupedChoices choose(const Kernels& kernels, const LinearInput& input) const {
    float* const logits = scratch_floats(Buffer::projected, input.tokens * routing_.experts);
    router_.multiply(kernels, input, {.y = logits, .y_stride = routing_.experts});
    return GroupedChoices(route(routing_, logits, input.tokens), routing_.top_k);
  }

  void add_routed_experts(const Kernels& kernels, const LinearInput& input, float* total) const {
    const GroupedChoices choices = choose(kernels, input);
    const void* const prepared = in_proj_.prepare(kernels, input.x, input.tokens);
    std::span<const ExpertBatch> batches_left = choices.batches;
    int64_t first_choice = 0;
    while (!batches_left.empty()) {
      const Wave wave = first_wave(batches_left);
      const int32_t* const tokens = &choices.tokens[first_choice];
      const float* const activated = activate(kernels, wave, {.x = input.x, .sources = tokens, .prepared = prepared});
      float* const y = scratch_floats(Buffer::projected, wave.choices * width_);
      out_proj_.multiply(kernels, wave, {.x = activated}, {.y = y, .y_stride = width_});
      kernels.add_choices({
          .y = y,
          .gates = &choices.gates[first_choice],
          .targets = tokens,
          .total = total,
          .choices = wave.choices,
          .tokens = input.tokens,
          .width = width_,
      });
      batches_left = batches_left.subspan(wave.batches.size());
      first_choice += wave.choices;
    }
  }

  // Returns what the wave's down projections read.
  const float* activate(const Kernels& kernels, const Wave& wave, const ExpertInput& input) const {
    float* const activated = scratch_floats(Buffer::out_proj_input, wave.choices * intermediate_);
    if (activation_ == ExpertActivation::swiglu && in_proj_.can_fuse_swiglu()) {
      in_proj_.multiply(kernels, wave, input, {.y = activated, .y_stride = intermediate_, .fuses_swiglu = true});
      return activated;
    }
    float* const projected = scratch_floats(Buffer::projected, wave.choices * in_proj_.rows());
    in_proj_.multiply(kernels, wave, input, {.y = projected, .y_stride = in_proj_.rows()});
    if (activation_ == ExpertActivation::clamped) {
      kernels.clamped_swiglu(projected, wave.choices, intermediate_, alpha_, limit_, activated);
    } else {
      const bool gelu = activation_ == ExpertActivation::geglu;
      kernels.gated_activation(projected, wave.choices, intermediate_, gelu, activated);
    }
    return activated;
  }

  void add_shared_expert(const Kernels& kernels, const LinearInput& input, float* total) const {
    const float* const activated = shared_->activate(kernels, input);
    float* const y = scratch_floats(Buffer::projected, input.tokens * width_);
    shared_->out_proj.multiply(kernels, {.x = activated, .tokens = input.tokens}, {.y = y, .y_stride = width_});
    float* const gates = scratch_floats(Buffer::mixer, input.tokens);
    if (shared_gate_) shared_gate_->multiply(kernels, input, {.y = gates, .y_stride = 1});
    for (int64_t token = 0; token < input.tokens; ++token) gates[token] = shared_gate_ ? sigmoid(gates[token]) : 1;
    kernels.add_choices(
        {.y = y, .gates = gates, .total = total, .choices = input.tokens, .tokens = input.tokens, .width = width_});
  }

  const int64_t width_;
  const InputGroup router_;
  const Routing routing_;
  const ExpertActivation activation_;
  const float alpha_;
  const float limit_;
  const ExpertProjections in_proj_;
  const int64_t intermediate_;
  const ExpertProjections out_proj_;
  std::optional<GatedMlp> shared_;
  std::optional<InputGroup> shared_gate_;
};

}  // namespace
}  // namespace qtool
