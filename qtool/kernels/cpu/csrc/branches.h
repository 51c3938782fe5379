// All of a decoder's branches in one call, so that a token pays for no dispatch, allocation or fork between them.
// A branch is one addition to the residual stream: a block's attention or its MLP, with its norms.
#pragma once

#include <memory>
#include <span>
#include <vector>

#include "projection.h"

namespace qtool {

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

  // Whether a token leaves something for the later tokens of its sequence, so that even one whose output is not wanted
  // must pass the mixer. Such a mixer must call `Chunk::finish_mixing`.
  virtual bool mixes_tokens() const { return false; }

  virtual bool wants_long_chunks() const { return false; }

  // The step's block inputs must have at least this many columns.
  virtual int64_t block_input_columns() const { return 0; }

  // Reads the chunk's residual stream, and adds to it.
  virtual void run(Chunk& chunk) const = 0;
};

// (x + residual_scale * post_norm(mixer(norm(x)))) * stream_scale, as in models/branch.py.
struct Branch {
  Norm norm;
  Norm post_norm;
  float residual_scale;
  float stream_scale;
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
  const float* block_inputs;           // [tokens][block_inputs_width]. Only Gemma 4 has these.
  int64_t block_inputs_width;
};

// Appends each sequence's tokens to its cache, and writes the last residual stream to y [output tokens][width].
// A token's bits do not depend on the other sequences, nor on which other tokens are wanted.
void run_branches(const Kernels& kernels, const Decoder& decoder, const Step& step, float* y);

}  // namespace qtool
