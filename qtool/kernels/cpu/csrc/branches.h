// A run of residual branches in one call, so that a token pays for no dispatch, allocation or fork between them.
#pragma once

#include <vector>

#include "kernels.h"

namespace qtool {

struct Projection : Linear {
  const uint32_t* order;  // for each column, the input that it reads; or null
};

// x + post_norm(out_proj(mixer(in_proj(norm(x))))), as `Branch` in models/layers.py defines it.
// The ops' activations, tokens and positions are left for `run_branches` to fill in.
struct Branch {
  const float *norm, *post_norm;   // the second may be null
  std::vector<Projection> in_proj;  // side by side
  Attention attention;             // with no heads, the mixer is SwiGLU or GeGLU
  bool gelu;
  Projection out_proj;
};

struct Stream {
  const float* x;  // [tokens][width]
  float* y;        // the same, or with `last_only` one row
  int64_t tokens, width, start;
  float eps;
  bool last_only;
};

void run_branches(const Kernels& path, const std::vector<Branch>& branches, const Stream& stream);

}  // namespace qtool
