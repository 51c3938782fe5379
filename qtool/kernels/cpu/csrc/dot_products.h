// Integer dot products, in the best instructions that each path has.
//
// Each 32-bit lane of `weights` holds the next few columns of one row. Every lane of `inputs` holds the same columns
// of one token. Each path defines these functions:
//
//   dot_i16(sum, weights, inputs)  adds the products of two int16 weights and two int16 inputs.
//   dot_u4(sum, weights, inputs)   adds the products of four int8 inputs and four weights from 0 to 15, a byte each.
//   begin_u4(offset)               makes the first `sum` for dot_u4, which may then be called at most eight times.
//   end_u4(sum, offset)            turns the last `sum` into int32.
//
// `offset` is added once, by whichever of the last two can do it for less.
#pragma once

#include "simd.h"

namespace qtool {
namespace {

#if defined(__AVX512VNNI__) || defined(__AVXVNNI__)

#if defined(__AVX512VNNI__)
#define VNNI(name) _mm512_##name##_epi32
#else
#define VNNI(name) _mm256_##name##_avx_epi32
#endif

INLINE I32 begin_u4(I32 offset) { return offset; }

INLINE I32 dot_u4(I32 sum, I32 weights, I32 inputs) {
  return (I32)VNNI(dpbusd)((X86Vector)sum, (X86Vector)weights, (X86Vector)inputs);
}

INLINE I32 end_u4(I32 sum, I32) { return sum; }

INLINE I32 dot_i16(I32 sum, I32 weights, I32 inputs) {
  return (I32)VNNI(dpwssd)((X86Vector)sum, (X86Vector)weights, (X86Vector)inputs);
}

#elif defined(__ARM_FEATURE_DOTPROD)

INLINE I32 begin_u4(I32 offset) { return offset; }

INLINE I32 dot_u4(I32 sum, I32 weights, I32 inputs) { return vdotq_s32(sum, (int8x16_t)weights, (int8x16_t)inputs); }

INLINE I32 end_u4(I32 sum, I32) { return sum; }

INLINE I32 dot_i16(I32 sum, I32 weights, I32 inputs) {
  const int16x8_t a = (int16x8_t)weights;
  const int16x8_t b = (int16x8_t)inputs;
  return sum + vpaddq_s32(vmull_s16(vget_low_s16(a), vget_low_s16(b)), vmull_high_s16(a, b));
}

#elif defined(__AVX2__)

// The empty assembly statement keeps the additions in their order. Without it, GCC computes all of a block's products
// first, and spills them to memory.
INLINE I32 keep_order(I32 sum) {
  asm("" : "+v"(sum));
  return sum;
}

// The sums of dot_u4 are pairs of int16. Eight calls add at most 8 * 2 * 15 * 127 to each, which fits, so they are
// widened only once, at the end.
INLINE I32 begin_u4(I32) { return I32{}; }

INLINE I32 dot_u4(I32 sum, I32 weights, I32 inputs) {
  const I16 products = (I16)X86(maddubs_epi16)((X86Vector)weights, (X86Vector)inputs);
  return keep_order((I32)((I16)sum + products));
}

INLINE I32 end_u4(I32 sum, I32 offset) { return offset + (I32)X86(madd_epi16)((X86Vector)sum, X86(set1_epi16)(1)); }

INLINE I32 dot_i16(I32 sum, I32 weights, I32 inputs) {
  return keep_order(sum + (I32)X86(madd_epi16)((X86Vector)weights, (X86Vector)inputs));
}

#else

INLINE I32 low_i16(I32 pairs) { return (I32)((U32)pairs << 16) >> 16; }
INLINE I32 high_i16(I32 pairs) { return pairs >> 16; }

// The sums of dot_u4 are pairs of int16, since every vector unit can multiply those.
INLINE I32 begin_u4(I32) { return I32{}; }

INLINE I32 dot_u4(I32 sum, I32 weights, I32 inputs) {
  const I16 even_inputs = (I16)(((U32)inputs << 8) & 0xff00ff00u) >> 8;
  const I16 odd_inputs = (I16)inputs >> 8;
  return (I32)((I16)sum + ((I16)weights & 15) * even_inputs + ((I16)weights >> 8) * odd_inputs);
}

INLINE I32 end_u4(I32 sum, I32 offset) { return offset + low_i16(sum) + high_i16(sum); }

INLINE I32 dot_i16(I32 sum, I32 weights, I32 inputs) {
  return sum + low_i16(weights) * low_i16(inputs) + high_i16(weights) * high_i16(inputs);
}

#endif

}  // namespace
}  // namespace qtool
