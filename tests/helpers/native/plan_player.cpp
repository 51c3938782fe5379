// A CUDA artifact's LoadedPlan behind a C interface. It takes its plan at run time, so one build plays any.
#include <cstdio>

#include "loaded_plan.h"

extern "C" {

void* load_plan(const int64_t* plan, DeviceAddress weights) { return new LoadedPlan(plan, weights); }

void free_plan(void* plan) { delete static_cast<LoadedPlan*>(plan); }

// Returns whether it succeeded.
bool run_plan(void* plan, const int64_t* ids, int64_t count, int64_t start, int64_t rows, DeviceAddress logits) {
  try {
    static_cast<LoadedPlan*>(plan)->run({ids, ids + count}, start, rows, logits, /*stream=*/nullptr);
    return true;
  } catch (const std::exception& error) {
    fprintf(stderr, "%s\n", error.what());
    return false;
  }
}
}
