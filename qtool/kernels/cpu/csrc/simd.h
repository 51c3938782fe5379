// All that differs between instruction sets: the vector width, the inner products, and fp16 conversion.
// The rest is written once, on the compiler's vector types.
#pragma once

#include <cstring>

#if defined(__AVX2__)
#include <immintrin.h>
#elif defined(__ARM_FEATURE_DOTPROD)
#include <arm_neon.h>
#endif

#include "kernels.h"

#define INLINE inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 16")

namespace qtool {
namespace {

// The largest tiles whose sums fit the registers.
struct Shape {
  int tokens, panels;
};

#if defined(__AVX512BW__)
constexpr int kLanes = 16;
constexpr Shape kIntegerTile{6, 2}, kFloatTile{6, 4};
#define X86(name) _mm512_##name
using Native = __m512i;
#elif defined(__AVX2__)
constexpr int kLanes = 8;
constexpr Shape kIntegerTile{4, 1}, kFloatTile{6, 1};
#define X86(name) _mm256_##name
using Native = __m256i;
#elif defined(__ARM_FEATURE_DOTPROD)
constexpr int kLanes = 4;
constexpr Shape kIntegerTile{3, 1}, kFloatTile{6, 1};
#else
constexpr int kLanes = 4;
constexpr Shape kIntegerTile{2, 1}, kFloatTile{2, 1};
#endif
constexpr int kSplit = kPanel / kLanes;  // vectors across a panel

typedef float F32 __attribute__((vector_size(4 * kLanes)));
typedef int32_t I32 __attribute__((vector_size(4 * kLanes)));
typedef uint32_t U32 __attribute__((vector_size(4 * kLanes)));
typedef int16_t I16 __attribute__((vector_size(4 * kLanes)));
typedef uint16_t NarrowU16 __attribute__((vector_size(2 * kLanes)));
typedef int16_t NarrowI16 __attribute__((vector_size(2 * kLanes)));
typedef int8_t NarrowI8 __attribute__((vector_size(2 * kLanes)));
typedef int8_t QuarterI8 __attribute__((vector_size(kLanes)));

template <class T>
INLINE T load(const void* p) {
  T value;
  memcpy(&value, p, sizeof value);
  return value;
}

template <class T>
INLINE void store(void* p, T value) {
  memcpy(p, &value, sizeof value);
}

// The first `count` lanes, which may be more than there are; the others are zero or left alone.
INLINE F32 load_some(const float* p, int64_t count) {
  if (count >= kLanes) return load<F32>(p);
  F32 value = {};
  for (int i = 0; i < count; ++i) value[i] = p[i];
  return value;
}

INLINE void store_some(float* p, F32 value, int64_t count) {
  if (count >= kLanes) return store(p, value);
  for (int i = 0; i < count; ++i) p[i] = value[i];
}

template <class T>
INLINE T lesser(T a, T b) {
  return a < b ? a : b;
}

template <class T>
INLINE T greater(T a, T b) {
  return a > b ? a : b;
}

INLINE F32 splat(float x) { return x - F32{}; }
INLINE I32 splat(int32_t x) { return x - I32{}; }
INLINE F32 to_float(I32 x) { return __builtin_convertvector(x, F32); }

// Spelled out where a compiler might fuse it in one tile and not in another, which would change the last bits.
INLINE F32 multiply_add(F32 a, F32 b, F32 c) {
#if defined(__AVX2__)
  return X86(fmadd_ps)(a, b, c);
#elif defined(__ARM_FEATURE_DOTPROD)
  return vfmaq_f32(c, a, b);
#else
  return a * b + c;
#endif
}

// Folds the lanes pairwise, so that the chain is log2(kLanes) steps long.
template <class V, class Op>
INLINE auto fold(V v, Op op) {
  if constexpr (sizeof v == 8) {
    return op(v[0], v[1]);
  } else {
    using Lane = decltype(+v[0]);
    typedef Lane Half __attribute__((vector_size(sizeof v / 2)));
    return fold(op(load<Half>(&v), load<Half>(reinterpret_cast<char*>(&v) + sizeof(Half))), op);
  }
}

template <class V>
INLINE auto sum_of(V v) {
  return fold(v, [](auto a, auto b) { return a + b; });
}

template <class V>
INLINE auto max_of(V v) {
  return fold(v, [](auto a, auto b) { return greater(a, b); });
}

// Adding 1.5 * 2^23 leaves the nearest integer in the low bits of the mantissa.
INLINE I32 round_to_int(F32 x) { return (I32)(x + 12582912.f) - 0x4b400000; }

// e^x = 2^n e^r with |r| <= ln(2) / 2, where six Taylor terms reach float32's precision. NaN stays NaN.
INLINE F32 exp(F32 x) {
  x = lesser(splat(88.f), greater(splat(-87.f), x));
  I32 n = round_to_int(x * 1.44269504f);
  F32 r = x - to_float(n) * 0.693359375f + to_float(n) * 2.12194440e-4f;
  F32 p = 1.f + r * (1.f + r * (1 / 2.f + r * (1 / 6.f + r * (1 / 24.f + r * (1 / 120.f + r * (1 / 720.f))))));
  return p * (F32)((U32)(n + 127) << 23);
}

// Inner products. Each 32-bit lane of w is one row's next columns; x is the same in every lane.
//   dot_u4: four nibbles, a byte each, times four int8. At most eight may be added up between
//           begin_u4 and end_u4, which add `start` once between them.
//   dot_i16: two int16 times two int16.
#if defined(__AVX512VNNI__) || defined(__AVXVNNI__)

#if defined(__AVX512VNNI__)
#define VNNI(name, sum, w, x) (I32) _mm512_##name##_epi32((Native)sum, (Native)w, (Native)x)
#else
#define VNNI(name, sum, w, x) (I32) _mm256_##name##_avx_epi32((Native)sum, (Native)w, (Native)x)
#endif
INLINE I32 begin_u4(I32 start) { return start; }
INLINE I32 dot_u4(I32 sum, I32 w, I32 x) { return VNNI(dpbusd, sum, w, x); }
INLINE I32 end_u4(I32 sum, I32) { return sum; }
INLINE I32 dot_i16(I32 sum, I32 w, I32 x) { return VNNI(dpwssd, sum, w, x); }

#elif defined(__ARM_FEATURE_DOTPROD)

INLINE I32 begin_u4(I32 start) { return start; }
INLINE I32 dot_u4(I32 sum, I32 w, I32 x) { return vdotq_s32(sum, (int8x16_t)w, (int8x16_t)x); }
INLINE I32 end_u4(I32 sum, I32) { return sum; }
INLINE I32 dot_i16(I32 sum, I32 w, I32 x) {
  const int16x8_t a = (int16x8_t)w, b = (int16x8_t)x;
  return sum + vpaddq_s32(vmull_s16(vget_low_s16(a), vget_low_s16(b)), vmull_high_s16(a, b));
}

#elif defined(__AVX2__)

// The empty statement pins the order of the additions. Without it, GCC computes a block's products
// first and spills them.
INLINE I32 pinned(I32 v) {
  asm("" : "+v"(v));
  return v;
}

// 8 * 2 * 15 * 127 fits int16, so a whole block is added up before it is widened.
INLINE I32 begin_u4(I32) { return I32{}; }
INLINE I32 dot_u4(I32 sum, I32 w, I32 x) {
  return pinned((I32)((I16)sum + (I16)X86(maddubs_epi16)((Native)w, (Native)x)));
}
INLINE I32 end_u4(I32 sum, I32 start) { return start + (I32)X86(madd_epi16)((Native)sum, X86(set1_epi16)(1)); }
INLINE I32 dot_i16(I32 sum, I32 w, I32 x) { return pinned(sum + (I32)X86(madd_epi16)((Native)w, (Native)x)); }

#else

INLINE I32 low_half(I32 v) { return (I32)((U32)v << 16) >> 16; }
INLINE I32 begin_u4(I32) { return I32{}; }
INLINE I32 dot_u4(I32 sum, I32 w, I32 x) {
  I16 even = (I16)(((U32)x << 8) & 0xff00ff00u) >> 8, odd = (I16)x >> 8;
  return (I32)((I16)sum + ((I16)w & 15) * even + ((I16)w >> 8) * odd);
}
INLINE I32 end_u4(I32 sum, I32 start) { return start + low_half(sum) + (sum >> 16); }
INLINE I32 dot_i16(I32 sum, I32 w, I32 x) { return sum + low_half(w) * low_half(x) + (w >> 16) * (x >> 16); }

#endif

// Widening loads. GCC splits the generic conversions into halves on x86, so those are spelled out.
#if defined(__AVX2__)

#if defined(__AVX512BW__)
INLINE I32 load_i8(const void* p) { return (I32)_mm512_cvtepi8_epi32(load<__m128i>(p)); }
INLINE NarrowU16 load_i8_narrow(const void* p) { return (NarrowU16)_mm256_cvtepi8_epi16(load<__m128i>(p)); }
using Narrow = __m256i;
#else
INLINE I32 load_i8(const void* p) { return (I32)_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(load<int64_t>(p))); }
INLINE NarrowU16 load_i8_narrow(const void* p) {
  return (NarrowU16)_mm_cvtepi8_epi16(_mm_cvtsi64_si128(load<int64_t>(p)));
}
using Narrow = __m128i;
#endif
INLINE I32 load_i8_pairs(const void* p) { return (I32)X86(cvtepi8_epi16)(load<Narrow>(p)); }
INLINE U32 load_u16(const void* p) { return (U32)X86(cvtepu16_epi32)(load<Narrow>(p)); }
INLINE F32 load_f16(const void* p) { return (F32)X86(cvtph_ps)(load<Narrow>(p)); }
INLINE uint16_t to_f16(float x) { return _cvtss_sh(x, _MM_FROUND_TO_NEAREST_INT); }

#else

INLINE I32 load_i8(const void* p) { return __builtin_convertvector(load<QuarterI8>(p), I32); }
INLINE NarrowU16 load_i8_narrow(const void* p) { return __builtin_convertvector(load<QuarterI8>(p), NarrowU16); }
INLINE I32 load_i8_pairs(const void* p) { return (I32) __builtin_convertvector(load<NarrowI8>(p), I16); }
INLINE U32 load_u16(const void* p) { return __builtin_convertvector(load<NarrowU16>(p), U32); }

#if defined(__ARM_FEATURE_DOTPROD)
INLINE F32 load_f16(const void* p) { return vcvt_f32_f16(load<float16x4_t>(p)); }
INLINE uint16_t to_f16(float x) { return ((uint16x4_t)vcvt_f16_f32(splat(x)))[0]; }
#else
INLINE F32 load_f16(const void* p) {
  U32 h = load_u16(p), size = h & 0x7fff;
  U32 normal = (size << 13) + (112u << 23), subnormal = (U32)(to_float((I32)size) * 0x1p-24f);
  U32 bits = size < 0x400 ? subnormal : size < 0x7c00 ? normal : normal | 0x7f800000;
  return (F32)(bits | (h & 0x8000) << 16);
}

INLINE uint16_t to_f16(float x) {
  uint32_t bits = load<uint32_t>(&x), sign = bits >> 16 & 0x8000, size = bits & 0x7fffffff;
  if (size >= 0x477ff000) return sign | (size > 0x7f800000 ? 0x7e00 : 0x7c00);
  if (size < 0x38800000) return sign | round_to_int(splat(load<float>(&size) * 0x1p24f))[0];
  return sign | (size - (112u << 23) + 0xfff + (size >> 13 & 1)) >> 13;
}
#endif

#endif

// An E4M3 value, moved into an fp16's bits, is this many times smaller. Its scale makes up for that.
constexpr float kE4M3Gain = 256;

INLINE F32 load_e4m3(const void* p) {
  NarrowU16 half = load_i8_narrow(p) << 7;
  half ^= (half + 0x80) & 0x4000;  // clears the sign's copy from the exponent, and sets that bit for NaN
  return load_f16(&half);
}

// The nearest E4M3 values, saturating. Adding 1.5 * 2^20 times a value's power of two leaves it three
// bits of mantissa. NaN stays NaN.
INLINE F32 round_to_e4m3(F32 x) {
  x = lesser(splat(448.f), greater(splat(-448.f), x));
  const F32 large = (F32)((U32)greater((I32)x & 0x7f800000, splat(121 << 23)) + (20u << 23 | 1u << 22));
  return x + large - large;
}

INLINE uint8_t to_e4m3(float x) {
  const uint16_t half = to_f16(round_to_e4m3(splat(x))[0] / kE4M3Gain);
  return x != x ? 0x7f : (half >> 8 & 0x80) | (half >> 7 & 0x7f);
}

// Vector `index` elements into an array of f32, f16 or bf16.
INLINE F32 load_float(Float type, const uint8_t* p, int64_t index) {
  if (type == Float::bf16) return (F32)(load_u16(p + 2 * index) << 16);
  return type == Float::f16 ? load_f16(p + 2 * index) : load<F32>(p + 4 * index);
}

template <int N>
struct Count {
  static constexpr int value = N;
};

// Calls body(Count<n>) for a run-time n from 1 to Most, so that a tile's sums can live in registers.
template <int Most, class Body>
INLINE void with_count(int64_t n, const Body& body) {
  if constexpr (Most > 1) {
    if (n < Most) return with_count<Most - 1>(n, body);
  }
  body(Count<Most>{});
}

// Runs body(row) for each row, on many threads only when there is enough work to pay for calling them.
template <class Body>
void for_rows(int64_t rows, int64_t width, const Body& body) {
  int64_t step = ceil_div(8192, width);
  parallel(ceil_div(rows, step), [&](int64_t task) {
    for (int64_t row = task * step; row < lesser(rows, (task + 1) * step); ++row) body(row);
  });
}

}  // namespace
}  // namespace qtool
