// Working memory that each thread keeps from one call to the next, so that a token allocates nothing.
#pragma once

#include <cstddef>

namespace qtool {

// Buffers that are in use at the same time have different names.
enum class Buffer {
  residual,        // This holds the residual stream of a chunk of tokens.
  normalized,      // This holds a mixer's input after a norm, if no product applies that norm itself.
  projected,       // This holds the output of a branch's in_proj.
  out_proj_input,  // This holds what a branch's last product reads.
  update,          // This holds a mixer's output, if a norm or a scale comes before it is added to the stream.
  reordered,       // This holds the input of a linear whose columns are permuted.
  mixer,           // A mixer may use this one between its products.
  prepared,        // This holds the tokens that all of a block's experts read.
  jobs,            // This holds the plan of a product over several experts.
  shared,          // A kernel allocates this one before its parallel loop, and all its tasks use it.
  task,            // One task uses this one alone.
  count,
};

// Returns memory of the calling thread that starts on a cache line. It is valid until that thread asks for the same
// buffer again.
void* scratch(Buffer buffer, size_t bytes);

static inline float* scratch_floats(Buffer buffer, size_t count) {
  return static_cast<float*>(scratch(buffer, count * sizeof(float)));
}

}  // namespace qtool
