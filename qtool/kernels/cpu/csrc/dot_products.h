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
//
// It also defines two types, whose add(sum, weights, inputs) adds to an int32 `sum` the products of kWords vectors of
// weights with as many of int8 inputs. Each weight is a byte.
//
//   SmallDot  takes weights from 0 to 63.
//   LargeDot  takes weights from -127 to 127, to each of which kLargeDotBias has been added.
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

struct SmallDot {
  static constexpr int kWords = 1;

  INLINE static I32 add(I32 sum, const I32* weights, const I32* inputs) {
    return dot_u4(sum, weights[0], inputs[0]);
  }
};

using LargeDot = SmallDot;
constexpr int kLargeDotBias = 128;

#elif defined(__ARM_FEATURE_DOTPROD)

INLINE I32 begin_u4(I32 offset) { return offset; }

INLINE I32 dot_u4(I32 sum, I32 weights, I32 inputs) { return vdotq_s32(sum, (int8x16_t)weights, (int8x16_t)inputs); }

INLINE I32 end_u4(I32 sum, I32) { return sum; }

INLINE I32 dot_i16(I32 sum, I32 weights, I32 inputs) {
  const int16x8_t a = (int16x8_t)weights;
  const int16x8_t b = (int16x8_t)inputs;
  return sum + vpaddq_s32(vmull_s16(vget_low_s16(a), vget_low_s16(b)), vmull_high_s16(a, b));
}

struct SmallDot {
  static constexpr int kWords = 1;

  INLINE static I32 add(I32 sum, const I32* weights, const I32* inputs) {
    return dot_u4(sum, weights[0], inputs[0]);
  }
};

using LargeDot = SmallDot;
constexpr int kLargeDotBias = 0;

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

INLINE I16 byte_products(I32 unsigned_bytes, I32 signed_bytes) {
  return (I16)X86(maddubs_epi16)((X86Vector)unsigned_bytes, (X86Vector)signed_bytes);
}

// Two words add at most 2 * 2 * 63 * 127 to each int16, which fits.
struct SmallDot {
  static constexpr int kWords = 2;

  INLINE static I32 add(I32 sum, const I32* weights, const I32* inputs) {
    const I16 products = byte_products(weights[0], inputs[0]) + byte_products(weights[1], inputs[1]);
    return keep_order(end_u4((I32)products, sum));
  }
};

// Unsigned weights of a whole byte would saturate an int16. So the weights' magnitudes are multiplied instead, and
// their signs move to the inputs.
struct LargeDot {
  static constexpr int kWords = 1;

  INLINE static I32 add(I32 sum, const I32* weights, const I32* inputs) {
    const X86Vector signed_weights = (X86Vector)weights[0];
#if defined(__AVX512BW__)
    const X86Vector signed_inputs = (X86Vector)inputs[0];
    const X86Vector flipped =
        _mm512_mask_sub_epi8(signed_inputs, _mm512_movepi8_mask(signed_weights), X86Vector{}, signed_inputs);
#else
    const X86Vector flipped = _mm256_sign_epi8((X86Vector)inputs[0], signed_weights);
#endif
    return keep_order(end_u4((I32)byte_products((I32)X86(abs_epi8)(signed_weights), (I32)flipped), sum));
  }
};

constexpr int kLargeDotBias = 0;

#else

INLINE I32 low_i16(I32 pairs) { return (I32)((U32)pairs << 16) >> 16; }
INLINE I32 high_i16(I32 pairs) { return pairs >> 16; }

INLINE I16 even_bytes(I32 bytes) { return (I16)(((U32)bytes << 8) & 0xff00ff00u) >> 8; }
INLINE I16 odd_bytes(I32 bytes) { return (I16)bytes >> 8; }

// The sums of dot_u4 are pairs of int16, since every vector unit can multiply those.
INLINE I32 begin_u4(I32) { return I32{}; }

INLINE I32 dot_u4(I32 sum, I32 weights, I32 inputs) {
  return (I32)((I16)sum + ((I16)weights & 15) * even_bytes(inputs) + odd_bytes(weights) * odd_bytes(inputs));
}

INLINE I32 end_u4(I32 sum, I32 offset) { return offset + low_i16(sum) + high_i16(sum); }

INLINE I32 dot_i16(I32 sum, I32 weights, I32 inputs) {
  return sum + low_i16(weights) * low_i16(inputs) + high_i16(weights) * high_i16(inputs);
}

struct SmallDot {
  static constexpr int kWords = 1;

  INLINE static I32 add(I32 sum, const I32* weights, const I32* inputs) {
    const I16 products = even_bytes(weights[0]) * even_bytes(inputs[0]) + odd_bytes(weights[0]) * odd_bytes(inputs[0]);
    return end_u4((I32)products, sum);
  }
};

using LargeDot = SmallDot;
constexpr int kLargeDotBias = 0;

#endif

}  // namespace
}  // namespace qtool
