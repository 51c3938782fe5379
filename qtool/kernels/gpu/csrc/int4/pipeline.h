// Runs a block's stripe of a product, with the operands of the next steps always on their way.
//
// The ideas are those of Marlin (Frantar et al., 2024): weights stored as the tensor core wants them, conversion
// by bit patterns, a pipeline of asynchronous copies, and equal stripes of work. The pipeline runs on from one
// tile into the next, so memory stays busy while a tile's sums are added and stored.
#pragma once

#include "fetch.h"
#include "multiply.h"
#include "norm.h"
#include "output.h"
#include "reduce.h"
#include "tile.h"
#include "warpgroups.h"

DEVICE int next_stage(int stage) { return stage + 1 == kStages ? 0 : stage + 1; }

// This is the next step to fetch, and the stage that it will fill.
struct Fetcher {
  Place place;
  int steps_left;
  int stage;
  WeightSources weights;

  template <bool Weights, bool Activations>
  DEVICE void fetch(const Problem& problem, SharedMemory& shared) {
    if (steps_left > 0) {
      Operands& operands = shared.stages[stage].operands;
      if (Weights) weights.copy(operands, place.step);
      if (Activations) copy_activations(problem, place, shared.notes, operands);
      stage = next_stage(stage);
      --steps_left;
      if (++place.step == problem.steps_per_tile()) {
        place.next_tile(problem);
        weights.start(problem.w, place);
      }
    }
    // A group of copies is committed even when it is empty, so that `wait_for_copies` can count them.
    if (Activations) commit_copies();
  }
};

// Starts the first steps. Weights never change, so they can be fetched while the earlier launch still runs. An
// expert's cannot, since that launch may be choosing it.
DEVICE void fill_pipeline(const Problem& problem, Fetcher& fetcher, SharedMemory& shared) {
  constexpr bool kWeightsFirst = DEPENDENT && !EXPERTS;
  fetcher.weights.start(problem.w, fetcher.place);
  if (kWeightsFirst) {
    Fetcher early = fetcher;
    ROLLED for (int step = 0; step < kStepsAhead; ++step) early.fetch<true, false>(problem, shared);
    wait_for_earlier_launch();
  }
  ROLLED for (int step = 0; step < kStepsAhead; ++step) fetcher.fetch<!kWeightsFirst, true>(problem, shared);
}

// Multiplies the next steps, which are of one tile. `stage` is that of the last step to have been multiplied.
DEVICE void accumulate(const Problem& problem, int step_count, Fetcher& fetcher, int& stage, SharedMemory& shared,
                       Results& results) {
  Sums sums = {};
  if constexpr (WARPGROUPS) pin(sums);
  do {
    wait_for_copies<kStepsAhead - 1>();
    if constexpr (WARPGROUPS) publish_copies();
    __syncthreads();  // After this, every thread's copies for this step have landed, and the oldest stage is free.
    fetcher.fetch<true, true>(problem, shared);
    stage = next_stage(stage);
    if constexpr (WARPGROUPS) {
      multiply_in_warpgroups(shared.stages[stage].operands, sums);
    } else if constexpr (TOKENS > kShortStep) {
      multiply_many(shared.stages[stage].operands, sums);
    } else {
      multiply_few(shared.stages[stage].operands, shared.notes, sums);
    }
  } while (--step_count > 0);
  if constexpr (WARPGROUPS) {
    wait_for_products<0>();
    pin(sums);
  }
  collect(sums, results);
}

// The product is divided among the blocks along the grid's first dimension.
DEVICE void run_stripe(const Problem& problem, Workspace workspace, SharedMemory& shared) {
  const Stripes stripes = Stripes::of(problem, gridDim.x, workspace.partials != nullptr);
  int step = stripes.first_step(blockIdx.x);
  const int end = stripes.first_step(blockIdx.x + 1);
  Place place = Place::of(problem, step);
  Fetcher fetcher{place, end - step, 0};
  fill_pipeline(problem, fetcher, shared);
  if (NORM) measure_tokens(problem, shared.notes);

  int stage = kStages - 1;
  for (; step < end; place.next_tile(problem)) {
    const int tile_start = step - place.step;
    const int tile_end = tile_start + problem.steps_per_tile();
    const bool is_shared = place.step > 0 || end < tile_end;
    Results results;
    const int step_count = minimum(end, tile_end) - step;
    accumulate(problem, step_count, fetcher, stage, shared, results);
    step += step_count;

    reduce_warps(results, shared.stages[stage]);
    if (!EXPERTS && is_shared) {
      const int first_sharer = stripes.owner(tile_start);
      const int last_sharer = stripes.owner(tile_end - 1);
      if (!reduce_blocks(results, first_sharer, last_sharer, workspace, shared.notes)) continue;
    }
    if (this_depth() == 0) store_tile(problem, place, shared.notes, results);
  }
}
