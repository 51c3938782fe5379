// All of a decoder's branches in one call, so that a token pays for no dispatch, allocation or fork between them.
// A branch is one addition to the residual stream: a block's attention or its MLP, with its norms.
#pragma once

#include <memory>
#include <span>
#include <vector>

#include "kernels.h"

namespace qtool {

// A linear. A `Chunk` fills in the fields that belong to one call: the activations, the norm and the fusing.
struct Projection {
  Linear linear;
  const uint32_t* column_order;  // Unless this is null, column i of the weight reads input column_order[i].
};

// Linears that read one input. Their outputs lie side by side.
struct InputGroup {
  std::vector<Projection> parts;
  int64_t rows;  // This counts the rows of all the parts.
};

// An RMS norm, which is left out if it has no weight.
struct Norm {
  const float* weight;
  float eps;
};

// One sequence's part of a step or of a chunk: `tokens` consecutive tokens of it, from `first_token` on.
struct Sequence {
  int64_t first_token;
  int64_t tokens;
  int64_t start;      // This is the position of the first of those tokens.
  uint8_t* cache;     // This memory holds the states of all the branches.
  const float* rope;  // These are the rotary tables. LongRoPE has two sets, of which this is one.
};

class Chunk;

// What a branch computes. Each subclass repeats the Python forward of a mixer in models/mixers/.
class Mixer {
 public:
  virtual ~Mixer() = default;

  // Whether a token reads the earlier tokens of its sequence. Such a mixer must call `Chunk::finish_mixing`.
  virtual bool mixes_tokens() const { return false; }

  // Reads the chunk's residual stream, and adds to it.
  virtual void run(Chunk& chunk) const = 0;
};

// x + residual_scale * post_norm(mixer(norm(x))), as in models/branch.py.
struct Branch {
  Norm norm;
  Norm post_norm;
  float residual_scale;
  std::unique_ptr<const Mixer> mixer;
};

// A decoder's branches alone, without its embedding, last norm or head.
struct Decoder {
  std::vector<Branch> branches;
  int64_t width;        // This is the width of the residual stream.
  int64_t cache_bytes;  // The states of all the branches take this much for one sequence.
};

// Some tokens of one or more sequences, which lie end to end. This is models/step.py's Step, after the embedding.
// `output_tokens` is its `logit_rows`.
struct Step {
  const float* x;  // [tokens][width]
  int64_t tokens;
  std::vector<Sequence> sequences;
  std::vector<int64_t> output_tokens;  // Only these tokens of x get an output. They ascend.
};

// Appends each sequence's tokens to its cache, and writes the last residual stream to y [output tokens][width].
// A token's bits do not depend on the other sequences, nor on which other tokens are wanted.
void run_branches(const Kernels& kernels, const Decoder& decoder, const Step& step, float* y);

}  // namespace qtool
