// The norm and the activation between the matrix products.
#pragma once

#include "simd.h"

namespace qtool {
namespace {

INLINE F32 gated(F32 gate, F32 up) { return gate / (1.f + exp(-gate)) * up; }

// GELU's tanh form is x * sigmoid(2 sqrt(2 / pi) (x + 0.044715 x^3)).
INLINE F32 gated_by_gelu(F32 gate, F32 up) {
  return gate / (1.f + exp(-1.5957691f * gate * (1.f + 0.044715f * gate * gate))) * up;
}

INLINE F32 capped(F32 x, float cap) { return cap - 2 * cap / (1.f + exp(x * (2 / cap))); }

void rescale(const float* x, int64_t count, float gain, float cap, float* y) {
  for (int64_t i = 0; i < count; i += kLanes) {
    const F32 v = load_some(x + i, count - i) * gain;
    store_some(y + i, cap ? capped(v, cap) : v, count - i);
  }
}

__attribute__((noinline)) void norm_row(const float* x, const float* weight, float eps, int64_t width, float* y) {
  F32 squares = {};
  for (int64_t i = 0; i < width; i += kLanes) {
    F32 v = load_some(x + i, width - i);
    squares += v * v;
  }
  const float inverse = 1 / __builtin_sqrtf(sum_of(squares) / width + eps);
  for (int64_t i = 0; i < width; ++i) y[i] = x[i] * inverse * weight[i];
}

void rms_norm(const float* x, const float* weight, float eps, int64_t tokens, int64_t width, float* y) {
  for_rows(tokens, width, [&](int64_t t) { norm_row(x + t * width, weight, eps, width, y + t * width); });
}

void swiglu(const float* x, int64_t tokens, int64_t width, bool gelu, float* y) {
  for_rows(tokens, width, [&](int64_t t) {
    const float* row = x + 2 * t * width;
    for (int64_t i = 0; i < width; i += kLanes) {
      F32 gate = load_some(row + i, width - i), up = load_some(row + width + i, width - i);
      store_some(y + t * width + i, gelu ? gated_by_gelu(gate, up) : gated(gate, up), width - i);
    }
  });
}

}  // namespace
}  // namespace qtool
