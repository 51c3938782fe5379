// The integer kernels' own rounding of a linear's input, which lets them use integer instructions. It comes after any
// that the scheme asks for (see scheme_rounding.h).
#pragma once

#include <type_traits>

#include "conversions.h"
#include "simd.h"

namespace qtool {
namespace {

// No scale is smaller than this, so that a token of zeros is not divided by zero.
constexpr float kSmallestScale = 1e-30f;

// Magnitudes are compared by their bits. NaN is then the largest, so it reaches a scale and the result.
INLINE I32 larger_magnitudes(I32 bits, F32 values) { return maximum(bits, (I32)values & kF32MagnitudeMask); }

struct RoundedCodes {
  float scale;
  int32_t sum;  // This is the sum of the codes.
};

// Rounds `count` values to `Columns` codes on one scale. `grid_scale` is that of the integer grid on which they lie
// already, or 0. If the codes can hold that grid, they keep its scale, and so add no error.
template <class Code, int Columns>
INLINE RoundedCodes round_codes(const float* x, int64_t count, float grid_scale, int largest_code, uint8_t* result) {
  constexpr int kVectors = ceil_div(Columns, kLanes);
  F32 values[kVectors];
  I32 largest_bits = {};
  I32 code_sums = {};
  UNROLL for (int vector = 0; vector < kVectors; ++vector) {
    values[vector] = load_partial(x + vector * kLanes, count - vector * kLanes);
    largest_bits = larger_magnitudes(largest_bits, values[vector]);
  }
  const int32_t largest = max_of_lanes(largest_bits);
  const float scale = maximum(grid_scale, maximum(kSmallestScale, load<float>(&largest)) / largest_code);
  const float inverse_scale = 1 / scale;
  UNROLL for (int vector = 0; vector < kVectors; ++vector) {
    const I32 codes = round_to_int(values[vector] * inverse_scale);
    // Only 16 bits of each code are added up. NaN rounds to a huge integer, which would overflow the sum.
    code_sums += (I32)((U32)codes << 16) >> 16;
    const HalfI16 as_int16 = __builtin_convertvector(codes, HalfI16);
    const QuarterI8 as_int8 = __builtin_convertvector(codes, QuarterI8);
    const void* narrowed = sizeof(Code) == 1 ? static_cast<const void*>(&as_int8) : &as_int16;
    memcpy(result + vector * kLanes * sizeof(Code), narrowed, minimum(kLanes, Columns) * sizeof(Code));
  }
  return {.scale = scale, .sum = sum_of_lanes(code_sums)};
}

// An int4 weight is stored as a nibble from 0 to 15, and stands for that nibble less this number.
constexpr int kInt4Middle = 8;

// A few columns of one token, rounded to integers with a scale of their own. A block is short so that an outlier
// channel coarsens only its neighbours. `Bits` is the width of the weights. The codes are int8 beside int4 weights.
// They are int16 beside int8 weights, whose own error would otherwise be the smaller of the two.
template <int Bits, int Columns>
struct InputBlock {
  using Code = std::conditional_t<Bits == 4, int8_t, int16_t>;
  static constexpr int kLargestCode = Bits == 4 ? INT8_MAX : INT16_MAX;

  uint8_t codes[Columns * sizeof(Code)];
  float scale;
  // This is -8 sum(codes), since sum((nibble - 8) code) = sum(nibble code) - 8 sum(codes). Beside IQ4_NL, its table's
  // bias takes the place of the 8.
  int32_t offset;
};

template <int Bits, int Columns>
INLINE void round_block(const float* x, int64_t count, float grid_scale, int bias, InputBlock<Bits, Columns>& block) {
  using Block = InputBlock<Bits, Columns>;
  const auto [scale, sum] =
      round_codes<typename Block::Code, Columns>(x, count, grid_scale, Block::kLargestCode, block.codes);
  block.scale = scale;
  block.offset = -bias * sum;
}

}  // namespace
}  // namespace qtool
