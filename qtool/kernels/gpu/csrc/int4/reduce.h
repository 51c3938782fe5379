// Adds the sums of the warps, and of the blocks, that share a tile's depth. The order is fixed and no block waits
// for another, so every run gives the same bits.
#pragma once

#include "tile.h"

// The tiles, or else all their steps, are laid end to end and cut into one equal stripe for each block. With
// steps, every multiprocessor has the same work whatever the shape, and few tiles are shared. No stripe is empty.
struct Stripes {
  int grain;  // A stripe is a whole number of units of this many steps.
  int length;
  int longer;  // The first so many stripes have one more unit.

  DEVICE static Stripes of(const Problem& problem, int blocks, bool shares_tiles) {
    const int units = shares_tiles ? problem.tiles() * problem.steps_per_tile() : problem.tiles();
    return {shares_tiles ? 1 : problem.steps_per_tile(), units / blocks, units % blocks};
  }

  DEVICE int first_step(int block) const { return (block * length + minimum(block, longer)) * grain; }

  DEVICE int owner(int step) const {
    const int unit = step / grain;
    return unit < longer * (length + 1) ? unit / (length + 1) : (unit - longer) / length;
  }
};

// This is the memory through which blocks share tiles. Both pointers are null if they share none.
struct Workspace {
  FourFloats* partials;
  unsigned* counters;
};

DEVICE void add(FourFloats& total, const FourFloats& term) {
  UNROLL for (int row = 0; row < kLaneRows; ++row) total.rows[row] += term.rows[row];
}

// Leaves the sums of all the depth in the warps of depth 0. `stage` is that of the step that they just multiplied.
DEVICE void reduce_warps(Results& results, Stage& stage) {
  if (kDepthWarps == 1) return;
  __syncthreads();
  const int warp = computed_here(threadIdx.x) / kWarpSize;
  if (this_depth() > 0) {
    UNROLL for (int index = 0; index < kLaneResults; ++index) {
      stage.handed_over[warp - ROW_WARPS][index][this_lane()] = results[index];
    }
  }
  __syncthreads();
  if (this_depth() > 0) return;
  UNROLL for (int other = 0; other < kDepthWarps - 1; ++other) {
    UNROLL for (int index = 0; index < kLaneResults; ++index) {
      add(results[index], stage.handed_over[other * ROW_WARPS + warp][index][this_lane()]);
    }
  }
}

constexpr int kResultThreads = ROW_WARPS * kWarpSize;

// Returns where this thread's first partial sums lie for a block. `partials` is [block][2][result][thread], since
// a block shares at most two tiles: one that an earlier block began, and one of which it is the first sharer.
DEVICE FourFloats* partial_of(FourFloats* partials, int block, int first_sharer) {
  const int which = block == first_sharer ? 1 : 0;
  return partials + (2 * block + which) * (kLaneResults * kResultThreads) + computed_here(threadIdx.x);
}

// The last of a tile's sharers to arrive adds all their sums. Returns whether this block is that one.
DEVICE bool reduce_blocks(Results& results, int first_sharer, int last_sharer, Workspace workspace, Notes& notes) {
  if (this_depth() == 0) {
    FourFloats* own = partial_of(workspace.partials, blockIdx.x, first_sharer);
    UNROLL for (int index = 0; index < kLaneResults; ++index) own[index * kResultThreads] = results[index];
  }
  __syncthreads();
  const unsigned other_sharers = last_sharer - first_sharer;
  if (threadIdx.x == 0) {
    __threadfence();  // Coming after a barrier, this publishes the whole block's partial sums.
    // The last arrival wraps the counter to zero, ready for the next launch.
    notes.earlier_arrivals = atomicInc(workspace.counters + first_sharer, other_sharers);
    __threadfence();
  }
  __syncthreads();
  if (notes.earlier_arrivals != other_sharers) return false;
  if (this_depth() > 0) return true;

  UNROLL for (int index = 0; index < kLaneResults; ++index) results[index] = {};
  ROLLED for (int block = first_sharer; block <= last_sharer; ++block) {
    const FourFloats* partial = partial_of(workspace.partials, block, first_sharer);
    UNROLL for (int index = 0; index < kLaneResults; ++index) {
      // This load bypasses the L1 cache, which does not see other multiprocessors' writes.
      const float4 term = __ldcg(reinterpret_cast<const float4*>(partial + index * kResultThreads));
      add(results[index], {{term.x, term.y, term.z, term.w}});
    }
  }
  return true;
}
