// The two roundings of a linear's input. A scheme may ask for the first, so that the model computes as it would on a
// server. The second is the integer kernels' own, and lets them use integer instructions.
#pragma once

#include "conversions.h"
#include "simd.h"

namespace qtool {
namespace {

// No scale is smaller than this, so that a token of zeros is not divided by zero.
constexpr float kSmallestScale = 1e-30f;

// Rounds one token as its scheme says, and leaves it as floats. `round_activations` in Python is the definition.
// Returns the scale of the integer grid that y lies on, or 0 for FP8.
float round_token(Rounding rounding, const float* input_scale, const float* x, int64_t width, float* y) {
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

// An int4 weight is stored as a nibble from 0 to 15, and stands for that nibble less this number.
constexpr int kInt4Middle = 8;

// A few columns of one token, rounded to integers with a scale of their own. A block is short so that an outlier
// channel coarsens only its neighbours. `Bits` is the width of the weights. The codes are int8 beside int4 weights.
// They are int16 beside int8 weights, whose own error would otherwise be the smaller of the two.
template <int Bits, int Columns>
struct InputBlock {
  static constexpr int kBytesPerCode = Bits == 4 ? 1 : 2;
  static constexpr int kLargestCode = Bits == 4 ? INT8_MAX : INT16_MAX;

  uint8_t codes[Columns * kBytesPerCode];
  float scale;
  // This is -8 sum(codes), since sum((nibble - 8) code) = sum(nibble code) - 8 sum(codes).
  int32_t offset;
};

// Rounds `count` values into a block. `grid_scale` is that of the integer grid on which they lie already, or 0. A
// block whose codes can hold that grid keeps its scale, and so adds no error.
template <int Bits, int Columns>
INLINE void round_block(const float* x, int64_t count, float grid_scale, InputBlock<Bits, Columns>& block) {
  constexpr int kVectors = ceil_div(Columns, kLanes);
  constexpr int kBytesPerCode = InputBlock<Bits, Columns>::kBytesPerCode;
  F32 values[kVectors];
  // The magnitudes are compared as integers. NaN is then the largest, so it reaches the scale and the result.
  I32 largest_bits = {};
  I32 code_sums = {};
  UNROLL for (int vector = 0; vector < kVectors; ++vector) {
    values[vector] = load_partial(x + vector * kLanes, count - vector * kLanes);
    largest_bits = maximum(largest_bits, (I32)values[vector] & kF32MagnitudeMask);
  }
  const int32_t largest = max_of_lanes(largest_bits);
  block.scale = maximum(grid_scale, maximum(kSmallestScale, load<float>(&largest)) / block.kLargestCode);
  const float inverse_scale = 1 / block.scale;
  UNROLL for (int vector = 0; vector < kVectors; ++vector) {
    const I32 codes = round_to_int(values[vector] * inverse_scale);
    // Only 16 bits of each code are added up. NaN rounds to a huge integer, which would overflow the sum.
    code_sums += (I32)((U32)codes << 16) >> 16;
    const HalfI16 as_int16 = __builtin_convertvector(codes, HalfI16);
    const QuarterI8 as_int8 = __builtin_convertvector(codes, QuarterI8);
    const void* narrowed = Bits == 4 ? static_cast<const void*>(&as_int8) : &as_int16;
    memcpy(block.codes + vector * kLanes * kBytesPerCode, narrowed, minimum(kLanes, Columns) * kBytesPerCode);
  }
  block.offset = -kInt4Middle * sum_of_lanes(code_sums);
}

}  // namespace
}  // namespace qtool
