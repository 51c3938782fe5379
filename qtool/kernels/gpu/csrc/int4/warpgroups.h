// Multiplies one step's operands with Hopper's wgmma, without which its tensor cores stay partly idle.
//
// The weights are A and come from registers, as in Machete (Neural Magic, 2024), so they need no other layout. Each
// chunk is dequantized while the chunk before it is multiplied.
//
// Before CUDA 13.3, ptxas may give a running product's A registers to other values (Triton's issue 9433). So
// tests/kernels/gpu/test_cuda_machine_code.py reads the machine code for that, and must pass after any change here.
#pragma once

#include "multiply.h"
#include "tile.h"

constexpr int kWarpgroupTokens = 64;
static_assert(!WARPGROUPS || TOKENS % kWarpgroupTokens == 0);
static_assert(!WARPGROUPS || ROW_WARPS % 4 == 0, "The warps of a warpgroup share B, so they must lie at one depth.");

// Describes 16 columns of a slab's tokens. `swizzled` is the layout that the PTX manual calls the 128-byte swizzle.
// It goes by the bits of an address, so a slab must start at a multiple of 1024 bytes.
DEVICE unsigned long long describe(const Vector* first) {
  constexpr unsigned long long kUnusedStride = 1;
  constexpr unsigned long long kGroupStride = kMmaTokens * kInputVectors;  // This and the address count vectors.
  constexpr unsigned long long kSwizzle = 1;
  const unsigned address = shared_address(first) / sizeof(Vector) & 0x3fff;
  return address | kUnusedStride << 16 | kGroupStride << 32 | kSwizzle << 62;
}

// Starts a step's products. Those of its last chunk are still running when this returns.
DEVICE void multiply_in_warpgroups(const Operands& operands, Sums& sums) {
  const unsigned long long slab = describe(operands.x[slab_of_piece(0)][0]);
  Scales scales;
  UNROLL for (int chunk = 0; chunk < kChunks; ++chunk) {
    // The codes are loaded after the last wait, so nothing can write these registers while a product reads them.
    Weights weights;
    load_weights(operands, 0, chunk, scales, weights);
    UNROLL for (int index = 0; index < 2 * kFragments * 4; ++index) pin(weights[index / 8][index / 4 % 2][index % 4]);

    start_products();
    UNROLL for (int half = 0; half < 2; ++half) {
      UNROLL for (int fragment = 0; fragment < kFragments; ++fragment) {
        UNROLL for (int token = 0; token < TOKENS; token += kWarpgroupTokens) {
          const int vectors = token * kInputVectors + chunk * kChunkVectors + 2 * half;
          warpgroup_mma(&sums[0][fragment][token / kMmaTokens], weights[half][fragment], slab + vectors);
        }
      }
    }
    commit_products();
    wait_for_products<1>();
  }
}

DEVICE void pin(Sums& sums) {
  UNROLL for (int fragment = 0; fragment < kFragments; ++fragment) {
    UNROLL for (int index = 0; index < 4 * kTokenGroups; ++index) pin(sums[0][fragment][index / 4][index % 4]);
  }
}
