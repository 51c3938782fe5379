// Multiplies tokens by the 4-bit experts that they chose. layout.h and tile.h list this file's macros.
//
// A choice is one token's choice of one expert: choice c has the expert ids[c], reads row c / choices_per_input
// of x, and writes row c of y. The grid is (tiles of rows, tiles of choices). If `order` is null, each choice is a
// tile by itself. Otherwise the choices of expert e are order[starts[e]] up to order[starts[e + 1]].
#include "pipeline.h"

// Notes this block's expert and its part of `order`, which may be empty. Expert e's tiles begin at the index
// starts[e] / TOKENS + e. That leaves room for them all, and needs no sum over the experts before it.
DEVICE void find_choices(const int* starts, int experts, Notes& notes) {
  const int tile = blockIdx.y;
  for (int expert = threadIdx.x; expert < experts; expert += kThreads) {
    const int start = starts[expert];
    const int end = starts[expert + 1];
    const int first_tile = start / TOKENS + expert;
    if (tile < first_tile || tile > end / TOKENS + expert) continue;
    notes.expert = expert;
    notes.first_choice = start + (tile - first_tile) * TOKENS;
    notes.choices = minimum(TOKENS, end - notes.first_choice);
  }
  __syncthreads();
}

KERNEL(kThreads, kBlocksPerMultiprocessor)
void matmul_experts(const Half* x, const Vector* codes, const char* scales, const char* zeros,
                    const char* super_scales, const Half* bias, const int* ids, const int* order, const int* starts,
                    Half* y, int experts, int choices_per_input, int rows, int columns) {
  SharedMemory& shared = *static_cast<SharedMemory*>(shared_memory());
  Notes& notes = shared.notes;
  if (DEPENDENT) wait_for_earlier_launch();
  if (order) find_choices(starts, experts, notes);
  const int expert = order ? notes.expert : ids[blockIdx.y];
  const int tokens = order ? notes.choices : 1;
  if (tokens <= 0) return;

  if (threadIdx.x < TOKENS) {
    const int token = minimum<int>(threadIdx.x, tokens - 1);
    const int choice = order ? order[notes.first_choice + token] : blockIdx.y;
    notes.input_rows[threadIdx.x] = choice / choices_per_input;
    notes.output_rows[threadIdx.x] = choice;
  }
  __syncthreads();

  const Matrix w = Matrix{codes, scales, zeros, super_scales, rows, columns}.expert(expert);
  const Half* its_bias = bias ? bias + Offset{expert} * rows : nullptr;
  run_stripe({w, x, nullptr, its_bias, nullptr, y, tokens, 0}, {}, shared);
}
