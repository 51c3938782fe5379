// The part of kernels.h for the mixers in which a token reads the earlier tokens of its sequence.
#pragma once

#include "basics.h"

namespace qtool {

// A call of causal attention for consecutive tokens of one sequence. It normalises q and k if it has their weights,
// rotates them, writes k and v to the cache from position `start` on, and attends.
//
// The cache's layout is keys [kv_heads][positions / 16][head_dim][16], and then values
// [kv_heads][head_dim / 16][positions][16], where both divisions round up.
struct Attention {
  const float* qkv;     // [tokens][(heads + 2 kv_heads) head_dim]
  const float* rope;    // [capacity][rope_stride]. A row starts with the cosines, and then the sines.
  const float* q_norm;  // [head_dim], or null
  const float* k_norm;  // [head_dim], or null
  float* y;             // [tokens][heads head_dim]
  uint8_t* cache;
  Float cache_type;        // A cache is never bf16.
  const float* kv_scales;  // An e4m3 cache has one scale for its keys, and one for its values.
  int64_t tokens;
  int64_t start;
  int64_t capacity;
  int64_t heads;
  int64_t kv_heads;
  int64_t head_dim;
  int64_t rope_stride;
  int64_t window;  // A token sees this many positions, or all of them if this is 0.
  float eps;
  float softcap;  // Unless this is 0, a score becomes softcap * tanh(score / softcap).
};

static constexpr int64_t cache_bytes(const Attention& op) {
  const int64_t elements_per_position = op.head_dim + round_up(op.head_dim, kPanel);
  return op.kv_heads * round_up(op.capacity, kPanel) * elements_per_position * size_of(op.cache_type);
}

struct MixerKernels {
  void (*attention)(const Attention&);
};

}  // namespace qtool
