// Multiplies one step's operands on the tensor cores. Each weight is dequantized once for all of a tile's tokens.
#pragma once

#include "dequantize.h"
#include "norm.h"
#include "tile.h"

// mma leaves four sums in each lane: those of its lower row for two neighbouring tokens, then of its upper row.
using StripSums = float[kFragments][kTokenGroups][4];
using Sums = StripSums[WARP_STRIPS];

// This is a lane's share of one chunk of one strip, as [half][fragment][register].
using Weights = unsigned[2][kFragments][4];

// Dequantizes one chunk of one of this warp's pieces. `scales` are carried from one chunk to the next.
DEVICE void load_weights(const Operands& operands, int piece, int chunk, Scales& scales, Weights& weights) {
  const int warp = this_warp();
  const Vector codes = operands.codes[warp][piece][chunk][this_lane()];
  UNROLL for (int half = 0; half < 2; ++half) {
    const int column = chunk * kChunkColumns + half * kChunkColumns / 2;
    if (column % kSpanColumns == 0) {
      const int span = column / kSpanColumns;
      const Vector* zeros = &operands.zeros[HAS_ZEROS ? warp : 0][piece][span];
      const Vector* super_scales = operands.super_scales[SCALE_TYPE == kSixBitScales ? warp : 0][piece];
      scales = load_scales(operands.scales[warp][piece][span % kRecords], zeros, super_scales, chunk, this_quad());
    }
    UNROLL for (int fragment = 0; fragment < kFragments; ++fragment) {
      dequantize(codes.words[kFragments * half + fragment], scales, fragment, weights[half][fragment]);
    }
  }
}

DEVICE void multiply_half(const Weights& weights, int half, int group, unsigned b0, unsigned b1, StripSums& sums) {
  UNROLL for (int fragment = 0; fragment < kFragments; ++fragment) {
    mma(sums[fragment][group], weights[half][fragment], b0, b1);
  }
}

// Loads a lane's share of B for both halves of a chunk. A tile of fewer than eight tokens repeats them.
DEVICE void load_inputs(const Operands& operands, const Notes& notes, int slab, int chunk,
                        unsigned (&b)[kTokenGroups][4]) {
  const int vector = chunk * kChunkVectors + this_lane() / 8;
  const int token = this_lane() % (TOKENS < kMmaTokens ? TOKENS : kMmaTokens);
  unsigned gains[4];
  if (NORM) load_matrices(gains, &operands.gains[slab][vector]);
  UNROLL for (int group = 0; group < kTokenGroups; ++group) {
    load_matrices(b[group], &operands.x[slab][kMmaTokens * group + token][swizzled(vector, token)]);
    if (NORM) apply_gains(b[group], gains, notes.norm_powers[(kMmaTokens * group + this_quad()) % TOKENS]);
  }
}

// With few tokens, a warp holds all of a chunk's B while it goes through its strips.
DEVICE void multiply_few(const Operands& operands, const Notes& notes, Sums& sums) {
  UNROLL for (int first_piece = 0; first_piece < kWarpPieces; first_piece += WARP_STRIPS) {
    Scales scales[WARP_STRIPS];
    UNROLL for (int chunk = 0; chunk < kChunks; ++chunk) {
      unsigned b[kTokenGroups][4];
      load_inputs(operands, notes, slab_of_piece(first_piece), chunk, b);
      UNROLL for (int strip = 0; strip < WARP_STRIPS; ++strip) {
        Weights weights;
        load_weights(operands, first_piece + strip, chunk, scales[strip], weights);
        UNROLL for (int half = 0; half < 2; ++half) {
          UNROLL for (int group = 0; group < kTokenGroups; ++group) {
            multiply_half(weights, half, group, b[group][2 * half], b[group][2 * half + 1], sums[strip]);
          }
        }
      }
    }
  }
}

static_assert(TOKENS <= kShortStep || kWarpPieces == 1);

// With many tokens, a warp holds a chunk's A, and one load gives B for one half of two groups. Neighbouring
// instructions then never add to the same sums, so the compiler has no cause to spread them out and hold all of B.
DEVICE void multiply_many(const Operands& operands, Sums& sums) {
  const int token = this_lane() / 16 * kMmaTokens + this_lane() % 8;
  Scales scales;
  UNROLL for (int chunk = 0; chunk < kChunks; ++chunk) {
    Weights weights;
    load_weights(operands, 0, chunk, scales, weights);
    UNROLL for (int half = 0; half < 2; ++half) {
      const int vector = chunk * kChunkVectors + 2 * half + this_lane() / 8 % 2;
      UNROLL for (int group = 0; group < kTokenGroups; group += 2) {
        unsigned b[4];
        load_matrices(b, &operands.x[slab_of_piece(0)][kMmaTokens * group + token][swizzled(vector, token)]);
        multiply_half(weights, half, group, b[0], b[1], sums[0]);
        multiply_half(weights, half, group + 1, b[2], b[3], sums[0]);
      }
    }
  }
}

// Regroups a lane's sums by token.
DEVICE void collect(const Sums& sums, Results& results) {
  UNROLL for (int index = 0; index < kLaneResults; ++index) {
    const int token = index % kLaneTokens;
    UNROLL for (int row = 0; row < kLaneRows; ++row) {
      results[index].rows[row] = sums[index / kLaneTokens][row / 2][token / 2][row % 2 * 2 + token % 2];
    }
  }
}
