// Gemma 4's out_proj(activation(in_proj(x)) * e), where e is the block's own columns of the step's block inputs.
// Its part of the table is 1 for GELU or 0 for SiLU, the first of those columns, the group in_proj, and out_proj.
#pragma once

#include <algorithm>

#include "chunk.h"
#include "scratch.h"
#include "table_reader.h"

namespace qtool {
namespace {

class BlockInputMixer : public Mixer {
 public:
  BlockInputMixer(TableReader& table, const DecoderSizes& sizes)
      : gelu_(table.read_number() != 0),
        first_column_(table.read_number()),
        in_proj_(table.read_group(sizes.width)),
        out_proj_(table.read_out_proj(in_proj_.rows, sizes)) {
    require(first_column_ >= 0 && first_column_ <= INT32_MAX, "the block inputs have no such column");
  }

  int64_t block_input_columns() const override { return first_column_ + in_proj_.rows; }

  // The block's inputs take the place of `up` in a gated MLP.
  void run(Chunk& chunk) const override {
    const int64_t width = in_proj_.rows;
    float* const gate_and_input = scratch_floats(Buffer::projected, chunk.tokens() * 2 * width);
    in_proj_.multiply(chunk.kernels(), chunk.stream(), {.y = gate_and_input, .y_stride = 2 * width});
    for (int64_t token = 0; token < chunk.tokens(); ++token) {
      std::copy_n(chunk.block_inputs(token) + first_column_, width, gate_and_input + (2 * token + 1) * width);
    }
    float* const activated = scratch_floats(Buffer::out_proj_input, chunk.tokens() * width);
    chunk.kernels().gated_activation(gate_and_input, chunk.tokens(), width, gelu_, activated);
    chunk.add_product(out_proj_, activated);
  }

 private:
  const bool gelu_;
  const int64_t first_column_;
  const InputGroup in_proj_;
  const Projection out_proj_;
};

}  // namespace
}  // namespace qtool
