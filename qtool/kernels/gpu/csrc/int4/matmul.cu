// Computes y = x W' + bias + residual for a 4-bit weight W, on sm_80 and later.
//
// With NORM, x first passes an RMS norm. With a GATE, the rows of W are those of a gate and an up by turns, and y
// is their gated product. layout.h and tile.h list the macros for which this file is compiled.
#include "pipeline.h"

KERNEL(kThreads, kBlocksPerMultiprocessor)
void matmul(const Half* x, const Vector* codes, const char* scales, const char* zeros, const char* super_scales,
            const Half* gains, const Half* bias, const Half* residual, void* y, FourFloats* partials,
            unsigned* counters, int tokens, int rows, int columns, float eps) {
  const Matrix w{codes, scales, zeros, super_scales, rows, columns};
  const Problem problem{w, x, gains, bias, residual, y, tokens, eps};
  run_stripe(problem, {partials, counters}, *static_cast<SharedMemory*>(shared_memory()));
}
