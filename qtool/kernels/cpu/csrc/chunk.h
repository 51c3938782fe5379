// A chunk is the tokens of a step that go through all the branches together, whichever sequences they belong to.
// It holds their residual stream, and does the parts of a branch that every mixer shares.
#pragma once

#include "branches.h"

namespace qtool {

class Chunk {
 public:
  // The chunk is the tokens [first_token, first_token + tokens) of the step.
  Chunk(const Kernels& kernels, const Decoder& decoder, const Step& step, int64_t first_token, int64_t tokens);

  // Runs all the branches. `y` is the whole step's output, of which this writes the chunk's part.
  void run(float* y);

  // The rest is for the mixer of the branch that is running.
  const Kernels& kernels() const { return kernels_; }
  int64_t tokens() const { return tokens_; }

  // These are the sequences' parts that lie in this chunk. Their `first_token` counts from its start.
  std::span<const Sequence> sequences() const { return sequences_; }

  const float* block_inputs(int64_t token) const;

  // This is norm(x), for a product that applies the norm itself.
  LinearInput stream() const { return {.x = residual_, .tokens = tokens_, .norm = branch_->norm}; }

  // Returns norm(x), which lies in Buffer::normalized if the branch has a norm.
  const float* normalized_stream() const;

  // Returns group(norm(x)) in Buffer::projected, or SwiGLU of that if `fuses_swiglu` is set.
  float* project_stream(const InputGroup& group, bool fuses_swiglu) const;

  // A mixer that mixes tokens calls this with its result [tokens][width]. If no later one does so, the states are now
  // complete, so the tokens whose output is not wanted are dropped from the result and from the stream. From then on,
  // each run of consecutive tokens that are left is a sequence.
  void finish_mixing(float* mixed, int64_t width);

  // Each of these ends the branch. The mixer's output is out_proj(input) in the first. The second overwrites `mixed`.
  void add_product(const Projection& out_proj, const float* input) const;
  void add_to_stream(float* mixed) const;

 private:
  void drop_unwanted_tokens();
  void move_wanted_to_front(float* activations, int64_t width) const;

  const Kernels& kernels_;
  const Decoder& decoder_;
  const Step& step_;
  const int64_t first_token_;
  int64_t tokens_;  // This falls when the tokens that are not wanted are dropped.
  bool has_dropped_tokens_ = false;
  std::vector<Sequence> sequences_;
  std::span<const int64_t> wanted_;  // These are the step's `output_tokens` that lie in this chunk.
  float* const residual_;            // [tokens][width]
  const Branch* branch_ = nullptr;   // This is the branch that is running.
  const Branch* last_to_mix_tokens_ = nullptr;
};

}  // namespace qtool
