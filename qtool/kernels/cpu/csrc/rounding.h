// Rounds a token's activations as its scheme says. `round_activations` in weight.py is the definition.
#pragma once

#include "simd.h"

namespace qtool {
namespace {

// Returns the step of the integer grid that y lies on, or 0 for FP8.
float round_token(Rounding rounding, const float* input_scale, const float* x, int64_t width, float* y) {
  auto map = [&](float scale, auto rounded) {
    for (int64_t i = 0; i < width; i += kLanes) {
      store_some(y + i, rounded(load_some(x + i, width - i) / scale) * scale, width - i);
    }
  };
  auto fp8 = [](F32 v) { return round_to_e4m3(v); };
  if (rounding == Rounding::fp8_static) return map(*input_scale, fp8), 0;

  F32 above = {}, below = {}, spoilt = {};
  for (int64_t i = 0; i < width; i += kLanes) {
    const F32 v = load_some(x + i, width - i);
    above = greater(above, v), below = greater(below, -v), spoilt += v * 0.f;  // NaN, unless v is finite
  }
  const float high = max_of(above), low = max_of(below);
  auto scale_of = [&](float span, float top) { return greater(span / top, 1e-30f) + sum_of(spoilt); };
  if (rounding == Rounding::fp8) return map(scale_of(greater(high, low), 448), fp8), 0;

  const bool symmetric = rounding == Rounding::int8;
  const float scale = symmetric ? scale_of(greater(high, low), 127) : scale_of(high + low, 255);
  const I32 zero = symmetric ? splat(128) : round_to_int(splat(low / scale));
  map(scale, [&](F32 v) { return to_float(lesser(greater(round_to_int(v), -zero), 255 - zero)); });
  return scale;
}

}  // namespace
}  // namespace qtool
