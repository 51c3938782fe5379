// Vectors as wide as this path's registers, and arithmetic on them.
//
// The kernels are written once, on the compiler's vector types. Only this file, dot_products.h and conversions.h
// differ between instruction sets. A cast from one vector type to another keeps the bits.
#pragma once

#include <cstring>
#include <utility>

#if defined(__AVX2__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#include "kernels.h"

// An array of vectors stays in registers only if every loop over it is unrolled, and every function on it is inlined.
#define INLINE inline __attribute__((always_inline))
#define INLINE_LAMBDA __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 16")

// A loop that gains little from unrolling is kept whole, so that the kernels compile sooner.
#define NO_UNROLL _Pragma("GCC unroll 1")

// A function that is not inlined has all the registers to itself. It is also compiled only once, so all its callers
// get the same fused multiply-adds, and with them the same bits.
#define NOINLINE __attribute__((noinline))

// The build defines QTOOL_PATH as the bare name of the path that it is compiling.
#define QUOTED(name) #name
#define EXPANDED_AND_QUOTED(macro) QUOTED(macro)
#define QTOOL_PATH_NAME EXPANDED_AND_QUOTED(QTOOL_PATH)

namespace qtool {
namespace {

// A tile is the part of a product's output whose sums are held in registers together.
struct TileShape {
  int tokens;
  int panels;
};

// kLanes is the number of 32-bit lanes in a vector. The tiles are the largest whose sums fit the registers.
#if defined(__AVX512BW__)
constexpr int kLanes = 16;
constexpr TileShape kIntegerTile{.tokens = 6, .panels = 2};
constexpr TileShape kFloatTile{.tokens = 6, .panels = 4};
#define X86(name) _mm512_##name
using X86Vector = __m512i;
using X86HalfVector = __m256i;
#elif defined(__AVX2__)
constexpr int kLanes = 8;
constexpr TileShape kIntegerTile{.tokens = 4, .panels = 1};
constexpr TileShape kFloatTile{.tokens = 6, .panels = 1};
#define X86(name) _mm256_##name
using X86Vector = __m256i;
using X86HalfVector = __m128i;
#elif defined(__ARM_FEATURE_DOTPROD)
constexpr int kLanes = 4;
constexpr TileShape kIntegerTile{.tokens = 3, .panels = 1};
constexpr TileShape kFloatTile{.tokens = 6, .panels = 1};
#else
constexpr int kLanes = 4;
constexpr TileShape kIntegerTile{.tokens = 2, .panels = 1};
constexpr TileShape kFloatTile{.tokens = 2, .panels = 1};
#endif

constexpr int kVectorsPerPanel = kPanel / kLanes;

// A tile's vector lies in one of the tile's panels, and holds kLanes of that panel's 16 rows. These return the panel,
// and the first of those rows, from 0 to 15.
INLINE int panel_of(int vector) { return vector / kVectorsPerPanel; }
INLINE int first_row_of(int vector) { return vector % kVectorsPerPanel * kLanes; }

// These types fill a register.
typedef float F32 __attribute__((vector_size(4 * kLanes)));
typedef int32_t I32 __attribute__((vector_size(4 * kLanes)));
typedef uint32_t U32 __attribute__((vector_size(4 * kLanes)));
typedef int16_t I16 __attribute__((vector_size(4 * kLanes)));

// These types fill a half or a quarter of one.
typedef uint16_t HalfU16 __attribute__((vector_size(2 * kLanes)));
typedef int16_t HalfI16 __attribute__((vector_size(2 * kLanes)));
typedef int8_t HalfI8 __attribute__((vector_size(2 * kLanes)));
typedef int8_t QuarterI8 __attribute__((vector_size(kLanes)));
typedef uint8_t QuarterU8 __attribute__((vector_size(kLanes)));

// These are the fields of a float32.
constexpr int kF32MantissaBits = 23;
constexpr int kF32ExponentBias = 127;
constexpr int32_t kF32ExponentMask = 0x7f800000;
constexpr int32_t kF32MagnitudeMask = 0x7fffffff;

// `load` and `store` need no alignment.
template <class T>
INLINE T load(const void* address) {
  T value;
  memcpy(&value, address, sizeof value);
  return value;
}

template <class T>
INLINE void store(void* address, T value) {
  memcpy(address, &value, sizeof value);
}

// Loads at most `count` floats. Any lanes after them are zero.
INLINE F32 load_partial(const float* address, int64_t count) {
  if (count >= kLanes) return load<F32>(address);
  F32 value = {};
  for (int lane = 0; lane < count; ++lane) value[lane] = address[lane];
  return value;
}

// Stores at most `count` floats.
INLINE void store_partial(float* address, F32 value, int64_t count) {
  if (count >= kLanes) {
    store(address, value);
    return;
  }
  for (int lane = 0; lane < count; ++lane) address[lane] = value[lane];
}

// These two take numbers or vectors. If either argument is NaN, they return the second.
template <class T>
INLINE constexpr T minimum(T a, T b) {
  return a < b ? a : b;
}

template <class T>
INLINE constexpr T maximum(T a, T b) {
  return a > b ? a : b;
}

// Puts x in every lane. Subtracting zero keeps the sign of -0, which adding it would not, so it costs no instruction.
INLINE F32 splat(float x) { return x - F32{}; }
INLINE I32 splat(int32_t x) { return x - I32{}; }

INLINE F32 to_float(I32 x) { return __builtin_convertvector(x, F32); }

// Returns a * b + c. Left to itself, a compiler may fuse the two in one tile and not in another, and a token's last
// bits would then depend on its tile.
INLINE F32 multiply_add(F32 a, F32 b, F32 c) {
#if defined(__AVX2__)
  return X86(fmadd_ps)(a, b, c);
#elif defined(__ARM_FEATURE_DOTPROD)
  return vfmaq_f32(c, a, b);
#else
  return a * b + c;
#endif
}

// This is the portable form of the next function. It is too long to be worth inlining.
[[maybe_unused]] NOINLINE I32 look_up_each_byte(I32 table, I32 indices) {
  const auto* entries = reinterpret_cast<const uint8_t*>(&table);
  U32 result = {};
  for (int lane = 0; lane < kLanes; ++lane) {
    uint32_t word = 0;
    for (int shift = 0; shift < 32; shift += 8) word |= uint32_t{entries[indices[lane] >> shift & 15]} << shift;
    result[lane] = word;
  }
  return (I32)result;
}

// Replaces each byte, which is from 0 to 15, with that byte of the table. The table repeats every 16 bytes.
INLINE I32 look_up_bytes(I32 table, I32 indices) {
#if defined(__AVX2__)
  return (I32)X86(shuffle_epi8)((X86Vector)table, (X86Vector)indices);
#elif defined(__aarch64__)
  return (I32)vqtbl1q_u8((uint8x16_t)table, (uint8x16_t)indices);
#else
  return look_up_each_byte(table, indices);
#endif
}

// Returns some consecutive lanes as a shorter vector. Loading them from the vector's address would be simpler, but GCC
// would then keep that vector in memory, even in the loop that makes it.
template <int First, class Vector, size_t... Lanes>
INLINE auto lanes_from(Vector vector, std::index_sequence<Lanes...>) {
  using Lane = decltype(+vector[0]);
  typedef Lane Part __attribute__((vector_size(sizeof...(Lanes) * sizeof(Lane))));
  return Part{vector[First + Lanes]...};
}

// Combines the two halves of a vector until one lane is left, so that only log2(kLanes) steps wait for each other.
template <class Vector, class Combine>
INLINE auto reduce(Vector vector, Combine combine) {
  if constexpr (sizeof vector == 2 * sizeof vector[0]) {
    return combine(vector[0], vector[1]);
  } else {
    constexpr int kHalf = sizeof vector / sizeof vector[0] / 2;
    constexpr auto kHalfLanes = std::make_index_sequence<kHalf>();
    return reduce(combine(lanes_from<0>(vector, kHalfLanes), lanes_from<kHalf>(vector, kHalfLanes)), combine);
  }
}

template <class Vector>
INLINE auto sum_of_lanes(Vector vector) {
  return reduce(vector, [](auto a, auto b) { return a + b; });
}

template <class Vector>
INLINE auto max_of_lanes(Vector vector) {
  return reduce(vector, [](auto a, auto b) { return maximum(a, b); });
}

// Rounds to the nearest integer, with ties to even, for |x| < 2^22. Near 1.5 * 2^23, floats are exactly 1 apart. So
// adding that number does the rounding, and leaves the integer in the low bits of the mantissa.
INLINE I32 round_to_int(F32 x) {
  constexpr float kShifter = 0x1.8p23f;
  constexpr int32_t kShifterBits = 0x4b400000;
  return (I32)(x + kShifter) - kShifterBits;
}

// Returns e^x for x from -87 to 88, where that is a normal float. NaN stays NaN.
//
// e^x = 2^n 2^r, where n = round(x log2 e) and r = x log2 e - n. For |r| <= 1/2, no polynomial of this degree that
// starts with 1 has a smaller relative error from 2^r. The result's is under 6e-7 for |x| < 10, and 4e-6 at the ends.
INLINE F32 exp_in_range(F32 x) {
  constexpr float kLog2OfE = 1.44269504f;
  constexpr float kCoefficients[] = {1.3264727e-3f, 9.671513e-3f, 5.5507336e-2f, 0.24022242f, 0.693147f, 1};
  // As in round_to_int, adding this leaves an integer in the low bits. Here that is the biased exponent of 2^n.
  constexpr float kShifter = 0x1.8p23f + kF32ExponentBias;
  const F32 shifted = multiply_add(x, splat(kLog2OfE), splat(kShifter));
  const F32 r = multiply_add(x, splat(kLog2OfE), kShifter - shifted);
  F32 two_to_the_r = splat(kCoefficients[0]);
  UNROLL for (int power = 1; power <= 5; ++power) {
    two_to_the_r = multiply_add(two_to_the_r, r, splat(kCoefficients[power]));
  }
  const F32 two_to_the_n = (F32)((U32)shifted << kF32MantissaBits);
  return two_to_the_r * two_to_the_n;
}

INLINE F32 exp(F32 x) { return exp_in_range(minimum(splat(88.f), maximum(splat(-87.f), x))); }

}  // namespace
}  // namespace qtool
