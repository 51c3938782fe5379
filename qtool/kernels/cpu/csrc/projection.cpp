#include "projection.h"

#include <algorithm>

#include "scratch.h"

namespace qtool {
namespace {

// The norm's weight is in the order of the input, so the norm comes before the columns are permuted.
const float* normalize_and_reorder(const Kernels& kernels, const LinearInput& input, int64_t width,
                                   const uint32_t* column_order) {
  // The buffer has room for one more token, in which each token is normalized before it is permuted.
  float* const reordered = scratch_floats(Buffer::reordered, (input.tokens + 1) * width);
  float* const normalized = reordered + input.tokens * width;
  for (int64_t token = 0; token < input.tokens; ++token) {
    const float* x = input.x + token * width;
    if (input.norm.weight) {
      kernels.rms_norm(x, input.norm.weight, input.norm.eps, /*tokens=*/1, width, normalized);
      x = normalized;
    }
    for (int64_t column = 0; column < width; ++column) {
      // The bound keeps a damaged order from reading outside the token.
      reordered[token * width + column] = x[std::min<int64_t>(column_order[column], width - 1)];
    }
  }
  return reordered;
}

}  // namespace

void Projection::multiply(const Kernels& kernels, const LinearInput& input, const LinearOutput& output) const {
  Linear op = linear;
  op.tokens = input.tokens;
  if (column_order) {
    op.x = normalize_and_reorder(kernels, input, op.weight.columns, column_order);
  } else {
    op.x = input.x;
    op.norm_weight = input.norm.weight;
    op.eps = input.norm.eps;
  }
  op.y = output.y;
  op.y_stride = output.y_stride;
  op.residual = output.residual;
  op.fuses_swiglu = output.fuses_swiglu;
  kernels.linear(op);
}

void InputGroup::multiply(const Kernels& kernels, const LinearInput& input, LinearOutput output) const {
  int64_t first_column = 0;
  float* const y = output.y;
  for (const Projection& part : parts) {
    output.y = y + first_column;
    part.multiply(kernels, input, output);
    first_column += part.linear.weight.rows;
  }
}

}  // namespace qtool
