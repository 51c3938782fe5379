// All of a decoder's branches in one call, so that a token pays for no dispatch, allocation or fork between them.
// A branch is one addition to the residual stream: a block's attention or its MLP, with its norms.
#pragma once

#include <vector>

#include "kernels.h"

namespace qtool {

// A linear. `run_branches` fills in the fields that belong to one call: the activations, the norm and the fusing.
struct Projection {
  Linear linear;
  const uint32_t* column_order;  // Unless this is null, column i of the weight reads input column_order[i].
};

// models/fused_cpu_decoder.py numbers these in the same order.
enum class MixerKind { attention, swiglu, geglu };

struct AttentionMixer {
  Attention op;          // `run_branches` fills in the fields that belong to one sequence.
  int64_t cache_offset;  // The block's KV cache lies this many bytes into a sequence's memory.
  int64_t rope_offset;   // The block's rotary table lies this many floats into a sequence's tables.
};

// x + post_norm(out_proj(core(in_proj(norm(x))))), where `kind` says what the core is. This repeats the Python forward
// of models/mixers/, whose Mixer includes the two projections. Unlike models/branch.py, it has no residual scale.
struct Branch {
  MixerKind kind;
  const float* norm_weight;
  const float* post_norm_weight;    // This is null if the branch has no second norm.
  std::vector<Projection> in_proj;  // Their outputs lie side by side.
  AttentionMixer attention;         // Only MixerKind::attention uses this.
  Projection out_proj;
};

// A decoder's branches alone, without its embedding, last norm or head.
struct Decoder {
  std::vector<Branch> branches;
  int64_t width;  // This is the width of the residual stream.
  float eps;
  int64_t cache_bytes;  // The KV caches of all the branches take this much for one sequence.
};

// One sequence's part of a step: `tokens` consecutive tokens of x, from `first_token` on.
struct Sequence {
  int64_t first_token;
  int64_t tokens;
  int64_t start;  // This is the position of the first of those tokens.
  uint8_t* cache;
  const float* rope;  // These are the rotary tables. LongRoPE has two sets, of which this is one.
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
