// The linears of a fused decoder.
#pragma once

#include <vector>

#include "kernels.h"

namespace qtool {

// An RMS norm, which is left out if it has no weight.
struct Norm {
  const float* weight;
  float eps;
};

// What a linear reads: norm(x), for x [tokens][the linear's columns].
struct LinearInput {
  const float* x;
  int64_t tokens;
  Norm norm;
};

// Where a linear writes, and what it does on the way. `Linear` has the same fields.
struct LinearOutput {
  float* y;
  int64_t y_stride;
  const float* residual;
  bool fuses_swiglu;
};

struct Projection {
  Linear linear;                 // This lacks the fields that belong to one call.
  const uint32_t* column_order;  // Unless this is null, column i of the weight reads input column_order[i].

  void multiply(const Kernels& kernels, const LinearInput& input, const LinearOutput& output) const;
};

// Linears that read one input. Their outputs lie side by side.
struct InputGroup {
  std::vector<Projection> parts;
  int64_t rows;  // This counts the rows of all the parts.

  // A product can apply SwiGLU as it stores its results, if it has both the gate and `up`, each in whole panels.
  bool can_fuse_swiglu() const { return parts.size() == 1 && rows % (2 * kPanel) == 0; }

  // The output may not have a residual.
  void multiply(const Kernels& kernels, const LinearInput& input, LinearOutput output) const;
};

}  // namespace qtool
