// Register tiles: R rows of activations times P panels of weights, over the whole depth.
// A result depends only on its own row and column, never on the tile that computed it.
#pragma once

#include "simd.h"

namespace qtool {
namespace {

// One core reads memory fastest from several distant places at once, each with its own stream in the
// hardware's prefetcher. So one token's tile is kStreams panels, far apart.
constexpr int kStreams = kLanes == 4 ? 2 : 4;

// Bytes ahead in each stream. They go only into L2, since L1 has few buffers for lines on their way.
constexpr int kPrefetch = 2048;

INLINE void prefetch(const uint8_t* p) { __builtin_prefetch(p, 0, 2); }

// Vector v of a tile lies in panel v / kSplit, from this lane on.
INLINE int lane_of(int v) { return v % kSplit * kLanes; }

// sums = rows a [depth] times panels of floats b [depth][16].
template <Float T, int R, int P>
INLINE void float_tile(const float* const (&a)[R], const uint8_t* const (&b)[P], int64_t depth,
                       F32 (&sums)[R][P * kSplit]) {
  UNROLL for (int r = 0; r < R; ++r) UNROLL for (int v = 0; v < P * kSplit; ++v) sums[r][v] = F32{};
  for (int64_t k = 0; k < depth; ++k) {
    F32 w[P * kSplit];
    UNROLL for (int v = 0; v < P * kSplit; ++v) {
      const uint8_t* p = b[v / kSplit] + k * kPanel * size_of(T);
      if (R == 1 && lane_of(v) == 0) prefetch(p + kPrefetch);
      w[v] = T == Float::e4m3 ? load_e4m3(p + lane_of(v)) : load_float(T, p, lane_of(v));
      // Whichever operands are fewer stay in registers.
      if constexpr (R < P * kSplit) UNROLL for (int r = 0; r < R; ++r) sums[r][v] += w[v] * splat(a[r][k]);
    }
    if constexpr (R >= P * kSplit) {
      UNROLL for (int r = 0; r < R; ++r) UNROLL for (int v = 0; v < P * kSplit; ++v) sums[r][v] += w[v] * splat(a[r][k]);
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

// sums = blocks x [blocks][R] times these panels of integer weights.
template <int Bits, int Columns, int R, int P>
INLINE void integer_tile(const Block<Bits, Columns>* x, const Matrix& w, const int64_t (&panels)[P],
                         F32 (&sums)[R][P * kSplit]) {
  constexpr int V = P * kSplit, kBytes = Columns * kPanel * Bits / 8;
  const int64_t groups = w.columns / w.group, blocks = ceil_div(w.group, Columns);
  const Float type = w.type;
  const uint8_t *data[P], *scales[P];
  UNROLL for (int p = 0; p < P; ++p) {
    data[p] = w.data + panels[p] * groups * blocks * kBytes;
    scales[p] = w.scales + panels[p] * groups * kPanel * size_of(type);
  }
  UNROLL for (int r = 0; r < R; ++r) UNROLL for (int v = 0; v < V; ++v) sums[r][v] = F32{};
  for (int64_t block = 0, group = 0, next_group = blocks; group < groups; ++block) {
    const Block<Bits, Columns>* const tokens = x + block * R;
    I32 dots[R][V];
    UNROLL for (int r = 0; r < R; ++r) UNROLL for (int v = 0; v < V; ++v) {
      dots[r][v] = Bits == 4 ? begin_u4(splat(tokens[r].start)) : I32{};
    }
    // A turn takes 4 bytes of every activation row. Two turns take 64 bytes of a panel.
    auto codes = [&](int v, int turn) __attribute__((always_inline)) {
      const uint8_t* line = data[v / kSplit] + block * kBytes + turn / 2 * 64;
      if (R == 1 && lane_of(v) == 0 && turn % 2 == 0) prefetch(line + kPrefetch);
      if constexpr (Bits == 8) return load_i8_pairs(line + turn % 2 * 32 + lane_of(v) * 2);
      return (I32)(load<U32>(line + lane_of(v) * 4) >> turn % 2 * 4) & 0x0f0f0f0f;
    };
    auto add = [&](int r, int v, int turn, I32 weights) __attribute__((always_inline)) {
      const I32 word = splat(load<int32_t>(tokens[r].codes + 4 * turn));
      dots[r][v] = (Bits == 4 ? dot_u4 : dot_i16)(dots[r][v], weights, word);
    };
    constexpr int kTurns = Columns * Bits / 16;
    if constexpr (R == 1) {  // each line is finished before the next is loaded, so none needs a register
      UNROLL for (int turn = 0; turn < kTurns; turn += 2) UNROLL for (int v = 0; v < V; ++v) {
        add(0, v, turn, codes(v, turn)), add(0, v, turn + 1, codes(v, turn + 1));
      }
    } else {
      UNROLL for (int turn = 0; turn < kTurns; ++turn) {
        I32 weights[V];
        UNROLL for (int v = 0; v < V; ++v) weights[v] = codes(v, turn);
        UNROLL for (int r = 0; r < R; ++r) UNROLL for (int v = 0; v < V; ++v) add(r, v, turn, weights[v]);
      }
    }
    auto settle = [&](Float known) __attribute__((always_inline)) {
      UNROLL for (int v = 0; v < V; ++v) {
        const uint8_t* ahead = scales[v / kSplit] + group * kPanel * size_of(known) + kPrefetch / 2;
        if (R == 1 && lane_of(v) == 0) prefetch(ahead);
        const F32 scale = load_float(known, scales[v / kSplit], group * kPanel + lane_of(v));
        UNROLL for (int r = 0; r < R; ++r) {
          const I32 dot = Bits == 4 ? end_u4(dots[r][v], splat(tokens[r].start)) : dots[r][v];
          sums[r][v] = multiply_add(to_float(dot), scale * tokens[r].scale, sums[r][v]);
        }
      }
    };
    type == Float::bf16 ? settle(Float::bf16) : type == Float::f16 ? settle(Float::f16) : settle(Float::f32);
    if (block + 1 == next_group) ++group, next_group += blocks;
  }
  for (int64_t group = 0; w.zeros && group < groups; ++group) {
    float totals[R] = {};  // -8 times the group's activations
    for (int64_t block = 0; block < blocks; ++block) {
      UNROLL for (int r = 0; r < R; ++r, ++x) totals[r] += x->scale * x->start;
    }
    UNROLL for (int v = 0; v < V; ++v) {
      const int64_t lane = (panels[v / kSplit] * groups + group) * kPanel + lane_of(v);
      const F32 offsets = to_float(load_i8(w.zeros + lane)) * load_float(type, w.scales, lane) * 0.125f;
      UNROLL for (int r = 0; r < R; ++r) sums[r][v] += offsets * totals[r];
    }
  }
}

}  // namespace
}  // namespace qtool
