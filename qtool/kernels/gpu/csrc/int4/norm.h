// The RMS norm of a product's input: x * gains * inverse, where inverse = 1 / sqrt(mean(x^2) + eps).
//
// The gains multiply x on its way to the tensor core, in one instruction for two values and with one rounding.
// The inverse multiplies the float32 sums. In fp16, x * gains could overflow in a stream with outliers, or
// underflow in a faint one. So there the inverse's power of two multiplies x first, which is exact and leaves
// each value between a half and the whole of the norm's own result.
#pragma once

#include "dequantize.h"
#include "tile.h"

static_assert(!NORM || TOKENS <= kShortStep, "Every block reads all of x to measure it, which many tokens forbid.");

// Returns the greatest power of two that is not above `inverse`, within the range of fp16.
DEVICE float power_of_two_below(float inverse) {
  constexpr unsigned kExponentBits = 0x7f800000;
  const float power = __uint_as_float(__float_as_uint(inverse) & kExponentBits);
  return fminf(fmaxf(power, 0x1p-24f), 0x1p15f);
}

// Measures each token, in an order that does not depend on the others. A barrier must come before the notes are read.
DEVICE void measure_tokens(const Problem& problem, Notes& notes) {
  constexpr int kTokens = NORM ? TOKENS : 1;
  const int vectors = problem.w.columns / kHalvesPerVector;
  const Vector* x = reinterpret_cast<const Vector*>(problem.x);
  // Each thread has two loads in flight for each of up to eight tokens, which covers 4096 columns at once.
  constexpr int kTogether = kTokens < 8 ? kTokens : 8;
  constexpr int kPasses = 2;
  for (int first = 0; first < problem.tokens; first += kTogether) {
    float squares[kTogether] = {};
    for (int start = threadIdx.x; start < vectors; start += kPasses * kThreads) {
      Vector values[kPasses][kTogether] = {};
      UNROLL for (int pass = 0; pass < kPasses; ++pass) {
        UNROLL for (int token = 0; token < kTogether; ++token) {
          const int vector = start + pass * kThreads;
          const bool in_bounds = vector < vectors && first + token < problem.tokens;
          if (in_bounds) values[pass][token] = x[(first + token) * vectors + vector];
        }
      }
      UNROLL for (int pass = 0; pass < kPasses; ++pass) {
        UNROLL for (int token = 0; token < kTogether; ++token) {
          UNROLL for (int index = 0; index < kHalvesPerVector; ++index) {
            const float value = to_float(values[pass][token].words[index / 2] >> (index % 2 * 16));
            squares[token] = fmaf(value, value, squares[token]);
          }
        }
      }
    }
    UNROLL for (int token = 0; token < kTogether; ++token) {
      UNROLL for (int distance = kWarpSize / 2; distance > 0; distance /= 2) {
        squares[token] += __shfl_xor_sync(~0u, squares[token], distance);
      }
      if (this_lane() == 0) notes.squares[this_warp()][first + token] = squares[token];
    }
  }
  __syncthreads();

  const int token = threadIdx.x;
  if (token >= kTokens) return;
  float sum = 0;
  if (token < problem.tokens) {
    UNROLL for (int warp = 0; warp < kWarps; ++warp) sum += notes.squares[warp][token];
  }
  // `__fadd_rn` is never fused with a product, so every tile's code gives the same bits.
  const float inverse = rsqrtf(__fadd_rn(__fdividef(sum, problem.w.columns), problem.eps));
  const float power = BF16 ? 1 : power_of_two_below(inverse);
  notes.norm_powers[token] = twice(to_half(power));
  notes.norm_factors[token] = __fdividef(inverse, power);
}

// Scales a lane's share of B, which is of one token. `gains` are those of the same columns.
DEVICE void apply_gains(unsigned (&b)[4], const unsigned (&gains)[4], unsigned power) {
  UNROLL for (int index = 0; index < 4; ++index) {
    if (!BF16) b[index] = multiply_pairs(b[index], power);
    b[index] = multiply_pairs(b[index], gains[index]);
  }
}
