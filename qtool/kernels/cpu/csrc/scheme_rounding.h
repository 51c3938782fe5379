// The rounding of a linear's input that a scheme may ask for, so that the model computes as it would on a server.
#pragma once

#include "conversions.h"
#include "pointwise.h"
#include "rounding.h"

namespace qtool {
namespace {

INLINE bool is_fp4(Rounding rounding) { return rounding == Rounding::nvfp4 || rounding == Rounding::mxfp4; }

// Returns the scale of a group whose largest magnitude is `peak`.
INLINE float group_scale(Rounding rounding, const float* input_scale, float peak) {
  if (rounding == Rounding::nvfp4) return round_to_e4m3(splat(peak / kE2M1Max / *input_scale))[0] * *input_scale;
  if (rounding == Rounding::fp8_group) return maximum(1e-10f, peak) / kE4M3Max;
  const int32_t exponent_bits = load<int32_t>(&peak) & kF32ExponentMask;
  const float below = load<float>(&exponent_bits);
  return maximum(0x1p-126f, (peak < 1.75f * below ? below : 2 * below) / 4);
}

// These are the roundings in which each group of a token's inputs has its own scale. The last group may be short.
NOINLINE void round_in_groups(Rounding rounding, const float* input_scale, const float* x, int64_t width, float* y) {
  int64_t group_size = 128;
  if (is_fp4(rounding)) group_size = rounding == Rounding::nvfp4 ? 16 : 32;
  for (int64_t start = 0; start < width; start += group_size) {
    const int64_t end = minimum(start + group_size, width);
    I32 peak_bits = {};
    for (int64_t i = start; i < end; i += kLanes) {
      peak_bits = larger_magnitudes(peak_bits, load_partial(x + i, end - i));
    }
    const int32_t peak = max_of_lanes(peak_bits);
    const float scale = group_scale(rounding, input_scale, load<float>(&peak));
    // Only NVFP4's scale can be zero, which makes the whole group zeros.
    const float divisor = rounding == Rounding::nvfp4 ? maximum(kSmallestScale, scale) : scale;
    for (int64_t i = start; i < end; i += kLanes) {
      const F32 values = load_partial(x + i, end - i) / divisor;
      store_partial(y + i, (is_fp4(rounding) ? round_to_e2m1(values) : round_to_e4m3(values)) * scale, end - i);
    }
  }
}

// Rounds one token as its scheme says, and leaves it as floats. `round_activations` in Python is the definition.
// Returns the scale of the integer grid that y lies on, or 0 if it lies on none.
float round_token(Rounding rounding, const float* input_scale, const float* x, int64_t width, float* y) {
  if (is_fp4(rounding) || rounding == Rounding::fp8_group) {
    round_in_groups(rounding, input_scale, x, width, y);
    return 0;
  }
  // y = round(x / scale) * scale
  const auto round_on_scale = [&](float scale, auto round) {
    for (int64_t i = 0; i < width; i += kLanes) {
      store_partial(y + i, round(load_partial(x + i, width - i) / scale) * scale, width - i);
    }
  };
  const auto round_to_fp8 = [](F32 values) { return round_to_e4m3(values); };
  if (rounding == Rounding::fp8_static) {
    round_on_scale(*input_scale, round_to_fp8);
    return 0;
  }

  F32 positive_extents = {};
  F32 negative_extents = {};
  F32 nan_unless_finite = {};  // A finite number times 0 is 0, and any other number times 0 is NaN.
  for (int64_t i = 0; i < width; i += kLanes) {
    const F32 values = load_partial(x + i, width - i);
    positive_extents = maximum(positive_extents, values);
    negative_extents = maximum(negative_extents, -values);
    nan_unless_finite += values * 0.f;
  }
  const float positive_extent = max_of_lanes(positive_extents);
  const float negative_extent = max_of_lanes(negative_extents);
  const auto scale_for = [&](float extent, float largest_code) {
    return maximum(extent / largest_code, kSmallestScale) + sum_of_lanes(nan_unless_finite);
  };
  if (rounding == Rounding::fp8) {
    round_on_scale(scale_for(maximum(positive_extent, negative_extent), kE4M3Max), round_to_fp8);
    return 0;
  }

  const bool symmetric = rounding == Rounding::int8;
  const float scale = symmetric ? scale_for(maximum(positive_extent, negative_extent), INT8_MAX)
                                : scale_for(positive_extent + negative_extent, UINT8_MAX);
  const I32 zero_point = symmetric ? splat(-INT8_MIN) : round_to_int(splat(negative_extent / scale));
  round_on_scale(scale, [&](F32 values) {
    return to_float(minimum(maximum(round_to_int(values), -zero_point), UINT8_MAX - zero_point));
  });
  return scale;
}

// A token after the norm, and after the rounding that its scheme asks for.
struct SchemeToken {
  const float* x;
  float grid_scale;  // This is the scale of the integer grid on which the token lies, or 0.
};

// The result lies in `buffer`, unless there was nothing to do.
SchemeToken normalize_and_round(const Linear& op, int64_t token, float* buffer) {
  const float* x = op.x + token * op.weight.columns;
  if (op.norm_weight) {
    rms_norm_of_one(x, op.norm_weight, op.eps, op.weight.columns, buffer);
    x = buffer;
  }
  if (op.rounding == Rounding::none) return {x, 0};
  return {buffer, round_token(op.rounding, op.input_scale, x, op.weight.columns, buffer)};
}

}  // namespace
}  // namespace qtool
