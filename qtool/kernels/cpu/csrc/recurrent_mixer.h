// The recurrent mixers of a branch. The part of the table for either has, in this order:
//
//   the group of in_proj
//   for a short convolution, the arrays taps and bias
//   for DeltaNet, key_heads, value_heads, key_dim, value_dim, the float eps, and the arrays taps, decay_rates, dt_bias
//     and norm
//   the state's offset
//   out_proj
#pragma once

#include "chunk.h"
#include "recurrent_arguments.h"
#include "scratch.h"
#include "table_reader.h"

namespace qtool {
namespace {

ShortConvolution read_short_convolution(TableReader& table, int64_t projected_width) {
  const Array taps = table.read_array();
  const Array bias = table.read_array();
  return checked_short_convolution(projected_width, taps, bias);
}

DeltaNet read_delta_net(TableReader& table, int64_t projected_width) {
  DeltaNetArguments given{.projected_width = projected_width};
  given.key_heads = table.read_number();
  given.value_heads = table.read_number();
  given.key_dim = table.read_number();
  given.value_dim = table.read_number();
  given.eps = table.read_float();
  given.taps = table.read_array();
  given.decay_rates = table.read_array();
  given.dt_bias = table.read_array();
  given.norm_weight = table.read_array();
  return checked_delta_net(given);
}

// `ReadOp` is one of the two functions above, and `Kernel` is the member of MixerKernels that takes its result.
template <auto ReadOp, auto Kernel>
class RecurrentMixer : public Mixer {
 public:
  RecurrentMixer(TableReader& table, const DecoderSizes& sizes)
      : in_proj_(table.read_group(sizes.width)),
        op_(ReadOp(table, in_proj_.rows)),
        state_offset_(table.read_number()),
        out_proj_(table.read_out_proj(output_width(op_), sizes)) {
    TableReader::require_inside(state_offset_, state_floats(op_) * size_of(Float::f32), sizes.cache_bytes);
  }

  bool mixes_tokens() const override { return true; }

  // Each sequence that has tokens in the chunk continues its own state.
  void run(Chunk& chunk) const override {
    const int64_t width = output_width(op_);
    const float* const projected = chunk.project_stream(in_proj_, /*fuses_swiglu=*/false);
    float* const mixed = scratch_floats(Buffer::out_proj_input, chunk.tokens() * width);
    for (const Sequence& sequence : chunk.sequences()) {
      Op op = op_;
      op.projected = projected + sequence.first_token * in_proj_.rows;
      op.y = mixed + sequence.first_token * width;
      op.state = reinterpret_cast<float*>(sequence.cache + state_offset_);
      op.tokens = sequence.tokens;
      op.start = sequence.start;
      (chunk.kernels().mixers.*Kernel)(op);
    }
    chunk.finish_mixing(mixed, width);
    chunk.add_product(out_proj_, mixed);
  }

 private:
  using Op = std::invoke_result_t<decltype(ReadOp), TableReader&, int64_t>;

  // These are read from the table in the order of their declarations.
  const InputGroup in_proj_;
  const Op op_;                 // This lacks the fields that belong to one sequence.
  const int64_t state_offset_;  // The block's state lies this many bytes into a sequence's memory.
  const Projection out_proj_;
};

using ShortConvolutionMixer = RecurrentMixer<read_short_convolution, &MixerKernels::short_convolution>;
using DeltaNetMixer = RecurrentMixer<read_delta_net, &MixerKernels::delta_net>;

}  // namespace
}  // namespace qtool
