// The norm and the activation functions that lie between the matrix products.
#pragma once

#include "loops.h"
#include "simd.h"

namespace qtool {
namespace {

// silu(gate) * up, where silu(x) = x / (1 + e^-x).
INLINE F32 silu_times(F32 gate, F32 up) { return gate / (1.f + exp(-gate)) * up; }

// gelu(gate) * up. GELU's tanh form equals x / (1 + e^-z), where z = 2 sqrt(2 / pi) x (1 + 0.044715 x^2).
INLINE F32 gelu_times(F32 gate, F32 up) {
  constexpr float kTwiceRootOfTwoOverPi = 1.5957691f;
  return gate / (1.f + exp(-kTwiceRootOfTwoOverPi * gate * (1.f + 0.044715f * gate * gate))) * up;
}

// softcap * tanh(x / softcap), where tanh(z) = 1 - 2 / (1 + e^2z).
INLINE F32 softcapped(F32 x, float softcap) { return softcap - 2 * softcap / (1.f + exp(x * (2 / softcap))); }

// y = x * scale, which is then softcapped unless `softcap` is 0.
void rescale(const float* x, int64_t count, float scale, float softcap, float* y) {
  for (int64_t i = 0; i < count; i += kLanes) {
    const F32 scaled = load_partial(x + i, count - i) * scale;
    store_partial(y + i, softcap ? softcapped(scaled, softcap) : scaled, count - i);
  }
}

INLINE float sum_of_squares(const float* x, int64_t width) {
  F32 squares = {};
  for (int64_t i = 0; i < width; i += kLanes) {
    const F32 values = load_partial(x + i, width - i);
    squares += values * values;
  }
  return sum_of_lanes(squares);
}

// Returns 1 / sqrt(mean(x^2) + eps).
INLINE float inverse_rms(const float* x, float eps, int64_t width) {
  return 1 / __builtin_sqrtf(sum_of_squares(x, width) / width + eps);
}

// y = x / sqrt(mean(x^2) + eps) * weight, for one token or one head.
NOINLINE void rms_norm_of_one(const float* x, const float* weight, float eps, int64_t width, float* y) {
  const float factor = inverse_rms(x, eps, width);
  for (int64_t i = 0; i < width; ++i) y[i] = x[i] * factor * weight[i];
}

void rms_norm(const float* x, const float* weight, float eps, int64_t tokens, int64_t width, float* y) {
  parallel_for_items(tokens, width, [&](int64_t token) {
    rms_norm_of_one(x + token * width, weight, eps, width, y + token * width);
  });
}

void gated_activation(const float* x, int64_t tokens, int64_t width, bool gelu, float* y) {
  parallel_for_items(tokens, width, [&](int64_t token) {
    const float* gate_and_up = x + 2 * token * width;
    for (int64_t i = 0; i < width; i += kLanes) {
      const F32 gate = load_partial(gate_and_up + i, width - i);
      const F32 up = load_partial(gate_and_up + width + i, width - i);
      store_partial(y + token * width + i, gelu ? gelu_times(gate, up) : silu_times(gate, up), width - i);
    }
  });
}

}  // namespace
}  // namespace qtool
