// Working memory that each thread keeps from one call to the next, so that a token allocates nothing.
#pragma once

#include <cstddef>

namespace qtool {

// Buffers that are in use at the same time have different names.
enum class Buffer {
  residual,        // This holds the residual stream of a chunk of tokens.
  projected,       // This holds the output of a branch's in_proj, or of an out_proj that a norm follows.
  out_proj_input,  // This holds what a branch's last product reads, unless a fused SwiGLU left that in `projected`.
  reordered,       // This holds the input of a linear whose columns are permuted.
  shared,          // A kernel allocates this one before its parallel loop, and all its tasks use it.
  task,            // One task uses this one alone.
  count,
};

// Returns memory of the calling thread that starts on a cache line. It is valid until that thread asks for the same
// buffer again.
void* scratch(Buffer buffer, size_t bytes);

}  // namespace qtool
