// Lets a CPU with AVX2 run the paths of newer ones. Each intrinsic is written out lane by lane, as Intel defines it.
// It is included ahead of a source file, with one of these macros:
//   EVERY_FEATURE  for dispatch.cpp, which then believes that the CPU has every instruction set
//   WIDE           for the avx512 path, and with VNNI512 for avx512_vnni
//   neither        for the avx_vnni path
#include <cpuid.h>
#include <immintrin.h>

#include <cstdint>
#include <cstring>

// No register holds 512 bits here, so the statements that name one are dropped.
#define asm(...)

// Defines emulated_NAME, whose result has the expression `lane` in lane i.
#define LANES(Vector, name, Result, arguments, lane)                   \
  __attribute__((noinline)) static Vector emulated_##name arguments { \
    Result r[sizeof(Vector) / sizeof(Result)];                        \
    for (int i = 0; i < int(sizeof r / sizeof *r); ++i) r[i] = lane;  \
    Vector v;                                                         \
    memcpy(&v, r, sizeof v);                                          \
    return v;                                                         \
  }

// Returns lane i of a vector whose lanes have the type T.
template <class T, class V>
static T at(const V& v, int i) {
  T x;
  memcpy(&x, (const char*)&v + i * sizeof x, sizeof x);
  return x;
}

// Returns the sum of the products of the n lanes from i * n on.
template <class A, class B, class V>
static int64_t dot(const V& a, const V& b, int i, int n) {
  int64_t sum = 0;
  for (int j = i * n; j < (i + 1) * n; ++j) sum += at<A>(a, j) * at<B>(b, j);
  return sum;
}

#if defined(EVERY_FEATURE)

#define __builtin_cpu_supports(feature) 1
#define __get_cpuid_count(leaf, subleaf, a, b, c, d) (*a = *b = *c = *d = ~0u)

#elif defined(WIDE)

#define __AVX512BW__ 1
#ifdef VNNI512
#define __AVX512VNNI__ 1
#endif
static int16_t saturate(int64_t x) {
  if (x > INT16_MAX) return INT16_MAX;
  return x < INT16_MIN ? INT16_MIN : x;
}
using V = __m512i;
LANES(V, dpbusd_epi32, int32_t, (V s, V a, V b), (at<int32_t>(s, i) + dot<uint8_t, int8_t>(a, b, i, 4)))
LANES(V, dpwssd_epi32, int32_t, (V s, V a, V b), (at<int32_t>(s, i) + dot<int16_t, int16_t>(a, b, i, 2)))
LANES(V, maddubs_epi16, int16_t, (V a, V b), saturate(dot<uint8_t, int8_t>(a, b, i, 2)))
LANES(V, madd_epi16, int32_t, (V a, V b), (dot<int16_t, int16_t>(a, b, i, 2)))
LANES(V, set1_epi16, int16_t, (short a), a)
LANES(V, cvtepi8_epi32, int32_t, (__m128i a), at<int8_t>(a, i))
LANES(V, cvtepu8_epi32, int32_t, (__m128i a), at<uint8_t>(a, i))
LANES(V, shuffle_epi8, int8_t, (V a, V b),
      at<int8_t>(b, i) < 0 ? 0 : at<int8_t>(a, i / 16 * 16 + at<int8_t>(b, i) % 16))
LANES(V, abs_epi8, int8_t, (V a), at<int8_t>(a, i) < 0 ? -at<int8_t>(a, i) : at<int8_t>(a, i))
LANES(V, mask_sub_epi8, int8_t, (V s, uint64_t mask, V a, V b),
      mask >> i & 1 ? at<int8_t>(a, i) - at<int8_t>(b, i) : at<int8_t>(s, i))
static uint64_t emulated_movepi8_mask(const V& a) {
  uint64_t mask = 0;
  for (int i = 0; i < 64; ++i) mask |= uint64_t{at<int8_t>(a, i) < 0} << i;
  return mask;
}
LANES(V, cvtepi8_epi16, int16_t, (__m256i a), at<int8_t>(a, i))
LANES(V, cvtepu16_epi32, int32_t, (__m256i a), at<uint16_t>(a, i))
LANES(V, cvtph_ps, float, (__m256i a), _cvtsh_ss(at<uint16_t>(a, i)))
LANES(__m256i, cvtps_ph, uint16_t, (__m512 a, int), _cvtss_sh(at<float>(a, i), _MM_FROUND_TO_NEAREST_INT))
LANES(__m512, fmadd_ps, float, (__m512 a, __m512 b, __m512 c),
      __builtin_fmaf(at<float>(a, i), at<float>(b, i), at<float>(c, i)))
#define _mm512_fmadd_ps emulated_fmadd_ps
#define _mm512_dpbusd_epi32 emulated_dpbusd_epi32
#define _mm512_dpwssd_epi32 emulated_dpwssd_epi32
#define _mm512_maddubs_epi16 emulated_maddubs_epi16
#define _mm512_madd_epi16 emulated_madd_epi16
#define _mm512_set1_epi16 emulated_set1_epi16
#define _mm512_cvtepi8_epi32 emulated_cvtepi8_epi32
#define _mm512_cvtepu8_epi32 emulated_cvtepu8_epi32
#define _mm512_shuffle_epi8 emulated_shuffle_epi8
#define _mm512_abs_epi8 emulated_abs_epi8
#define _mm512_mask_sub_epi8 emulated_mask_sub_epi8
#define _mm512_movepi8_mask emulated_movepi8_mask
#define _mm512_cvtepi8_epi16 emulated_cvtepi8_epi16
#define _mm512_cvtepu16_epi32 emulated_cvtepu16_epi32
#define _mm512_cvtph_ps emulated_cvtph_ps
#define _mm512_cvtps_ph emulated_cvtps_ph

#else

#define __AVXVNNI__ 1
using V = __m256i;
LANES(V, dpbusd, int32_t, (V s, V a, V b), (at<int32_t>(s, i) + dot<uint8_t, int8_t>(a, b, i, 4)))
LANES(V, dpwssd, int32_t, (V s, V a, V b), (at<int32_t>(s, i) + dot<int16_t, int16_t>(a, b, i, 2)))
#define _mm256_dpbusd_avx_epi32 emulated_dpbusd
#define _mm256_dpwssd_avx_epi32 emulated_dpwssd

#endif
