// Loads that widen narrow numbers into a vector, and rounding to fp16, FP8 (E4M3) and FP4 (E2M1).
//
// Each path defines these functions. All but the fourth load one number for each of the kLanes lanes.
//
//   load_i8         widens int8 to int32.
//   load_u8         widens uint8 to int32.
//   load_i8_as_16   widens int8 to 16 bits, with its sign.
//   load_i8_pairs   widens int8 to int16, two in each lane.
//   load_u16        widens uint16 to uint32.
//   load_f16        widens fp16 to float32.
//
// It also defines to_f16, which returns the bits of the fp16 that is nearest to one float, and to_f16s,
// which does so for each lane.
#pragma once

#include "simd.h"

namespace qtool {
namespace {

// On x86, GCC does the generic conversions half a vector at a time, so these use intrinsics.
#if defined(__AVX2__)

#if defined(__AVX512BW__)
INLINE I32 load_i8(const void* address) { return (I32)_mm512_cvtepi8_epi32(load<__m128i>(address)); }

INLINE I32 load_u8(const void* address) { return (I32)_mm512_cvtepu8_epi32(load<__m128i>(address)); }

INLINE HalfU16 load_i8_as_16(const void* address) { return (HalfU16)_mm256_cvtepi8_epi16(load<__m128i>(address)); }
#else
INLINE I32 load_i8(const void* address) {
  return (I32)_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(load<int64_t>(address)));
}

INLINE I32 load_u8(const void* address) {
  return (I32)_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(load<int64_t>(address)));
}

INLINE HalfU16 load_i8_as_16(const void* address) {
  return (HalfU16)_mm_cvtepi8_epi16(_mm_cvtsi64_si128(load<int64_t>(address)));
}
#endif

INLINE I32 load_i8_pairs(const void* address) { return (I32)X86(cvtepi8_epi16)(load<X86HalfVector>(address)); }

INLINE U32 load_u16(const void* address) { return (U32)X86(cvtepu16_epi32)(load<X86HalfVector>(address)); }

INLINE F32 load_f16(const void* address) { return (F32)X86(cvtph_ps)(load<X86HalfVector>(address)); }

INLINE uint16_t to_f16(float x) { return _cvtss_sh(x, _MM_FROUND_TO_NEAREST_INT); }

INLINE HalfU16 to_f16s(F32 x) { return (HalfU16)X86(cvtps_ph)(x, _MM_FROUND_TO_NEAREST_INT); }

#else

INLINE I32 load_i8(const void* address) { return __builtin_convertvector(load<QuarterI8>(address), I32); }

INLINE I32 load_u8(const void* address) { return __builtin_convertvector(load<QuarterU8>(address), I32); }

INLINE HalfU16 load_i8_as_16(const void* address) { return __builtin_convertvector(load<QuarterI8>(address), HalfU16); }

INLINE I32 load_i8_pairs(const void* address) { return (I32) __builtin_convertvector(load<HalfI8>(address), I16); }

INLINE U32 load_u16(const void* address) { return __builtin_convertvector(load<HalfU16>(address), U32); }

#if defined(__ARM_FEATURE_DOTPROD)

INLINE F32 load_f16(const void* address) { return vcvt_f32_f16(load<float16x4_t>(address)); }

INLINE uint16_t to_f16(float x) { return ((uint16x4_t)vcvt_f16_f32(splat(x)))[0]; }

INLINE HalfU16 to_f16s(F32 x) { return (HalfU16)vcvt_f16_f32(x); }

#else

// The portable path has no instruction for fp16, so it works on the bits. A subnormal fp16 is a multiple of 2^-24.
constexpr uint32_t kF16Sign = 0x8000;
constexpr uint32_t kF16SmallestNormal = 0x0400;
constexpr uint32_t kF16Infinity = 0x7c00;
constexpr uint32_t kF16NaN = 0x7e00;
constexpr int kExtraMantissaBits = kF32MantissaBits - 10;
constexpr uint32_t kExtraExponentBias = (kF32ExponentBias - 15) << kF32MantissaBits;

INLINE F32 load_f16(const void* address) {
  const U32 half = load_u16(address);
  const U32 magnitude = half & (kF16Sign - 1);
  const U32 normal = (magnitude << kExtraMantissaBits) + kExtraExponentBias;
  const U32 subnormal = (U32)(to_float((I32)magnitude) * 0x1p-24f);
  const U32 normal_or_not_finite = magnitude < kF16Infinity ? normal : normal | kF32ExponentMask;
  const U32 bits = magnitude < kF16SmallestNormal ? subnormal : normal_or_not_finite;
  return (F32)(bits | (half & kF16Sign) << 16);
}

INLINE uint16_t to_f16(float x) {
  constexpr uint32_t kRoundsToInfinity = 0x477ff000;  // These are the bits of 65520.
  constexpr uint32_t kSmallestNormal = 0x38800000;    // These are the bits of 2^-14.
  const uint32_t bits = load<uint32_t>(&x);
  const uint32_t sign = (bits >> 16) & kF16Sign;
  const uint32_t magnitude = bits & kF32MagnitudeMask;
  if (magnitude >= kRoundsToInfinity) {
    const bool is_nan = magnitude > kF32ExponentMask;
    return sign | (is_nan ? kF16NaN : kF16Infinity);
  }
  if (magnitude < kSmallestNormal) return sign | round_to_int(splat(load<float>(&magnitude) * 0x1p24f))[0];
  // Adding just under half of the last place, and one more if that place is odd, rounds ties to even.
  constexpr uint32_t kJustUnderHalf = (1 << (kExtraMantissaBits - 1)) - 1;
  const uint32_t is_odd = (magnitude >> kExtraMantissaBits) & 1;
  return sign | (magnitude - kExtraExponentBias + kJustUnderHalf + is_odd) >> kExtraMantissaBits;
}

INLINE HalfU16 to_f16s(F32 x) { return HalfU16{to_f16(x[0]), to_f16(x[1]), to_f16(x[2]), to_f16(x[3])}; }

#endif

#endif

// Loads a vector that starts `index` elements into an array of f32, f16 or bf16.
INLINE F32 load_float(Float type, const uint8_t* array, int64_t index) {
  if (type == Float::bf16) return (F32)(load_u16(array + 2 * index) << 16);
  if (type == Float::f16) return load_f16(array + 2 * index);
  return load<F32>(array + 4 * index);
}

constexpr float kE4M3Max = 448;

// These CPUs have no instruction for E4M3, so its bits are moved into an fp16. That has an exponent bias of 15, where
// E4M3 has 7, so the value comes out 2^8 times too small. Callers multiply their scale by this number.
constexpr float kE4M3ToF16Ratio = 256;

// Loads E4M3 values, divided by kE4M3ToF16Ratio.
INLINE F32 load_e4m3(const void* address) {
  constexpr uint16_t kLowestMantissaBit = 0x80;
  constexpr uint16_t kTopExponentBit = 0x4000;
  HalfU16 half = load_i8_as_16(address) << 7;
  // The shift has left a copy of the sign in the top bit of the exponent, and this clears it. NaN has ones in all the
  // bits below, so the addition carries into that bit, which ends up set: an fp16's NaN.
  half ^= (half + kLowestMantissaBit) & kTopExponentBit;
  return load_f16(&half);
}

// Rounds to the nearest values of a small type of float, with ties to even, and saturates. NaN stays NaN.
template <int MantissaBits, int SmallestNormalExponent>
INLINE F32 round_to_small_float(F32 x, float largest) {
  constexpr int32_t kSmallestNormal = (kF32ExponentBias + SmallestNormalExponent) << kF32MantissaBits;
  constexpr uint32_t kDroppedBits = kF32MantissaBits - MantissaBits;
  constexpr uint32_t kOneAndAHalf = 1u << (kF32MantissaBits - 1);
  x = minimum(splat(largest), maximum(splat(-largest), x));
  // Let 2^e be x's power of two. In a sum with 1.5 * 2^(e + kDroppedBits), x keeps MantissaBits of its mantissa.
  const U32 power_of_two = (U32)maximum((I32)x & kF32ExponentMask, splat(kSmallestNormal));
  const F32 shifter = (F32)(power_of_two + (kDroppedBits << kF32MantissaBits | kOneAndAHalf));
  return x + shifter - shifter;
}

INLINE F32 round_to_e4m3(F32 x) { return round_to_small_float<3, -6>(x, kE4M3Max); }

constexpr float kE2M1Max = 6;

INLINE F32 round_to_e2m1(F32 x) { return round_to_small_float<1, 0>(x, kE2M1Max); }

// Returns the bits of the E4M3 value that is nearest to x.
INLINE uint8_t to_e4m3(float x) {
  constexpr int kNaN = 0x7f;
  const uint16_t half = to_f16(round_to_e4m3(splat(x))[0] / kE4M3ToF16Ratio);
  if (x != x) return kNaN;
  const int sign = (half >> 8) & 0x80;
  const int magnitude = (half >> 7) & 0x7f;
  return sign | magnitude;
}

}  // namespace
}  // namespace qtool
