// Adds a mixer's output to the residual stream, where the last product could not do that as it stored its results.
#pragma once

#include "pointwise.h"

namespace qtool {
namespace {

// This is not inlined, so that the product is rounded before any sum, as it is when each is an op of its own.
NOINLINE void scale_in_place(float* x, int64_t count, float scale) {
  for (int64_t i = 0; i < count; ++i) x[i] *= scale;
}

void update_stream(const StreamUpdate& op) {
  const int64_t width = op.width;
  parallel_for_items(op.tokens, width, [&](int64_t token) {
    float* mixed = op.mixed + token * width;
    float* stream = op.stream + token * width;
    if (op.norm_weight) rms_norm_of_one(mixed, op.norm_weight, op.eps, width, mixed);
    if (op.residual_scale != 1) scale_in_place(mixed, width, op.residual_scale);
    for (int64_t i = 0; i < width; ++i) stream[i] += mixed[i];
    if (op.stream_scale != 1) scale_in_place(stream, width, op.stream_scale);
  });
}

}  // namespace
}  // namespace qtool
