// The gated MLP. Its part of the table is 1 for GeGLU or 0 for SwiGLU, the group of gate and up, and then down.
#pragma once

#include "chunk.h"
#include "scratch.h"
#include "table_reader.h"

namespace qtool {
namespace {

// This is a block's MLP, or the shared expert of a mixture.
struct GatedMlp {
  GatedMlp(TableReader& table, const DecoderSizes& sizes)
      : gelu(table.read_number() != 0),
        in_proj(table.read_group(sizes.width)),
        intermediate(in_proj.rows / 2),
        out_proj(table.read_out_proj(intermediate, sizes)) {
    require(in_proj.rows % 2 == 0, "a branch's widths do not fit");
  }

  // Returns what out_proj reads.
  const float* activate(const Kernels& kernels, const LinearInput& input) const {
    float* const activated = scratch_floats(Buffer::out_proj_input, input.tokens * intermediate);
    if (!gelu && in_proj.can_fuse_swiglu()) {
      in_proj.multiply(kernels, input, {.y = activated, .y_stride = intermediate, .fuses_swiglu = true});
      return activated;
    }
    float* const projected = scratch_floats(Buffer::projected, input.tokens * in_proj.rows);
    in_proj.multiply(kernels, input, {.y = projected, .y_stride = in_proj.rows});
    kernels.gated_activation(projected, input.tokens, intermediate, gelu, activated);
    return activated;
  }

  const bool gelu;
  const InputGroup in_proj;
  const int64_t intermediate;
  const Projection out_proj;
};

class GatedMlpMixer : public Mixer {
 public:
  GatedMlpMixer(TableReader& table, const DecoderSizes& sizes) : mlp_(table, sizes) {}

  void run(Chunk& chunk) const override {
    chunk.add_product(mlp_.out_proj, mlp_.activate(chunk.kernels(), chunk.stream()));
  }

 private:
  const GatedMlp mlp_;
};

}  // namespace
}  // namespace qtool
