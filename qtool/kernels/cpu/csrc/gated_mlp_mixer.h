// The gated MLP. Its part of the table is 1 for GeGLU or 0 for SwiGLU, the group of gate and up, and then down.
#pragma once

#include "chunk.h"
#include "scratch.h"
#include "table_reader.h"

namespace qtool {
namespace {

class GatedMlpMixer : public Mixer {
 public:
  GatedMlpMixer(TableReader& table, const DecoderSizes& sizes)
      : gelu_(table.read_number() != 0),
        in_proj_(table.read_group(sizes.width)),
        intermediate_(in_proj_.rows / 2),
        out_proj_(table.read_out_proj(intermediate_, sizes)) {
    require(in_proj_.rows % 2 == 0, "a branch's widths do not fit");
  }

  void run(Chunk& chunk) const override { chunk.add_product(out_proj_, activate(chunk)); }

 private:
  const float* activate(const Chunk& chunk) const {
    // A product can apply SwiGLU as it stores its results, if it has both the gate and `up`, each in whole panels.
    const bool fuses_swiglu = !gelu_ && in_proj_.parts.size() == 1 && intermediate_ % kPanel == 0;
    const float* const projected = chunk.project_stream(in_proj_, fuses_swiglu);
    if (fuses_swiglu) return projected;
    float* const activated = scratch_floats(Buffer::out_proj_input, chunk.tokens() * intermediate_);
    chunk.kernels().gated_activation(projected, chunk.tokens(), intermediate_, gelu_, activated);
    return activated;
  }

  const bool gelu_;
  const InputGroup in_proj_;
  const int64_t intermediate_;
  const Projection out_proj_;
};

}  // namespace
}  // namespace qtool
