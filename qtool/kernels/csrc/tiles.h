// Register tiles: R rows of activations times V vectors of weight rows, over the whole depth.
// A result depends only on its own row and column, never on the tile that computed it.
#pragma once

#include "simd.h"

namespace qtool {
namespace {

// Far enough ahead to cover DRAM's latency at one core's bandwidth, and across the page boundaries
// at which the hardware prefetcher stops.
constexpr int kPrefetch = 3072;

// Where vector v of a tile starts, in lanes, when panels lie `stride` lanes apart.
INLINE int64_t lane_of(int v, int64_t stride) { return v / kSplit * stride + v % kSplit * kLanes; }

// sums = a [R][depth] times panels of floats b [depth][16].
template <Float T, int R, int V>
INLINE void float_tile(const float* a, int64_t a_stride, const uint8_t* b, int64_t panel_stride, int64_t depth,
                       F32 (&sums)[R][V]) {
  UNROLL for (int r = 0; r < R; ++r) UNROLL for (int v = 0; v < V; ++v) sums[r][v] = F32{};
  for (int64_t k = 0; k < depth; ++k, b += kPanel * size_of(T)) {
    F32 w[V];
    UNROLL for (int v = 0; v < V; ++v) {
      if (R == 1 && v % kSplit == 0) __builtin_prefetch(b + lane_of(v, panel_stride) * size_of(T) + kPrefetch / 4);
      w[v] = T == Float::e4m3 ? load_e4m3(b + lane_of(v, panel_stride)) : load_float(T, b, lane_of(v, panel_stride));
    }
    UNROLL for (int r = 0; r < R; ++r) {
      F32 x = splat(a[r * a_stride + k]);
      UNROLL for (int v = 0; v < V; ++v) sums[r][v] += w[v] * x;
    }
  }
}

// One block of one token's activations, rounded to integers: 8 bits beside int4 weights, and 16 beside
// int8 weights, whose own error would otherwise be the smaller one. Blocks are short so that an
// outlier channel coarsens only its neighbours.
template <int Bits, int Columns>
struct Block {
  static constexpr int kBytes = Bits / 4, kTop = Bits == 4 ? 127 : 32767;
  uint8_t codes[Columns * kBytes];
  float scale;
  int32_t start;  // -8 times the codes' sum: takes an int4 grid's middle out of the product
};

// `step` is that of the grid that x lies on already, or 0. A block that fits that grid keeps it, and is exact.
template <int Bits, int Columns>
INLINE void round_block(const float* x, int64_t count, float step, Block<Bits, Columns>& block) {
  constexpr int kVectors = ceil_div(Columns, kLanes), kBytes = Bits / 4;
  F32 values[kVectors];
  I32 largest = {}, total = {};  // magnitudes compare as integers, where NaN is the largest and so spreads
  UNROLL for (int v = 0; v < kVectors; ++v) {
    values[v] = load_some(x + v * kLanes, count - v * kLanes);
    largest = greater(largest, (I32)values[v] & 0x7fffffff);
  }
  int32_t bits = max_of(largest);
  block.scale = greater(step, greater(1e-30f, load<float>(&bits)) / block.kTop);
  float inverse = 1 / block.scale;
  UNROLL for (int v = 0; v < kVectors; ++v) {
    I32 codes = round_to_int(values[v] * inverse);
    total += (I32)((U32)codes << 16) >> 16;
    NarrowI16 halves = __builtin_convertvector(codes, NarrowI16);
    QuarterI8 bytes = __builtin_convertvector(codes, QuarterI8);
    memcpy(block.codes + v * kLanes * kBytes, Bits == 4 ? (void*)&bytes : (void*)&halves,
           lesser(kLanes, Columns) * kBytes);
  }
  block.start = -8 * sum_of(total);
}

// sums = blocks x [blocks][R] times the integer weights from `panel` on.
template <int Bits, int Columns, int R, int V>
INLINE void integer_tile(const Block<Bits, Columns>* x, const Matrix& w, int64_t panel, F32 (&sums)[R][V]) {
  const int64_t groups = w.columns / w.group, blocks = ceil_div(w.group, Columns);
  const int64_t stride = groups * blocks * Columns * kPanel * Bits / 8;
  const uint8_t* data = w.data + panel * stride;
  UNROLL for (int r = 0; r < R; ++r) UNROLL for (int v = 0; v < V; ++v) sums[r][v] = F32{};
  for (int64_t at = panel * groups * kPanel, end = at + groups * kPanel; at < end; at += kPanel) {
    if (R == 1) __builtin_prefetch(w.scales + at * size_of(w.type) + kPrefetch / 4);
    for (int64_t b = 0; b < blocks; ++b, x += R) {
      I32 dots[R][V];
      UNROLL for (int r = 0; r < R; ++r) UNROLL for (int v = 0; v < V; ++v) {
        dots[r][v] = Bits == 4 ? begin_u4(splat(x[r].start)) : I32{};
      }
      // Each turn takes 4 bytes of every activation row, and 64 (int4, two turns) or 32 bytes of a panel.
      UNROLL for (int turn = 0; turn < Columns * Bits / 16; ++turn) {
        I32 codes[V];
        UNROLL for (int v = 0; v < V; ++v) {
          const uint8_t* p = data + v / kSplit * stride;
          if (R == 1 && v % kSplit == 0 && turn % 2 == 0) __builtin_prefetch(p + turn * 32 + kPrefetch);
          if constexpr (Bits == 4) {
            codes[v] = (I32)(load<U32>(p + turn / 2 * 64 + v % kSplit * kLanes * 4) >> turn % 2 * 4) & 0x0f0f0f0f;
          } else {
            codes[v] = load_i8_pairs(p + turn * 32 + v % kSplit * kLanes * 2);
          }
        }
        UNROLL for (int r = 0; r < R; ++r) {
          I32 word = splat(load<int32_t>(x[r].codes + 4 * turn));
          UNROLL for (int v = 0; v < V; ++v) dots[r][v] = (Bits == 4 ? dot_u4 : dot_i16)(dots[r][v], codes[v], word);
        }
      }
      data += Columns * kPanel * Bits / 8;
      UNROLL for (int v = 0; v < V; ++v) {
        const int64_t lane = at + lane_of(v, groups * kPanel);
        F32 scales = load_float(w.type, w.scales, lane);
        UNROLL for (int r = 0; r < R; ++r) {
          I32 dot = Bits == 4 ? end_u4(dots[r][v], splat(x[r].start)) : dots[r][v];
          sums[r][v] += to_float(dot) * (scales * x[r].scale);
        }
        if (__builtin_expect(w.zeros != nullptr, 0)) {
          F32 offsets = to_float(load_i8(w.zeros + lane)) * scales * 0.125f;
          UNROLL for (int r = 0; r < R; ++r) sums[r][v] += offsets * (x[r].scale * x[r].start);
        }
      }
    }
  }
}

}  // namespace
}  // namespace qtool
