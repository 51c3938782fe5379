// Checks the arguments of attention, as arguments.h does those of a linear.
#pragma once

#include "arguments.h"

namespace qtool {
namespace {

struct AttentionArguments {
  int64_t qkv_width;
  int64_t capacity;
  int64_t heads;
  int64_t kv_heads;
  int64_t head_dim;
  int64_t rope_stride;
  int64_t window;
  float eps;
  float softcap;
  Array q_norm;
  Array k_norm;
  Array kv_scales;
  int cache_type;  // This is the cache's Array::type.
};

// Returns the part of an `Attention` that is the same in every call of the block, for every sequence.
inline Attention checked_attention(const AttentionArguments& given) {
  const Attention op{
      .q_norm = given.q_norm.optional_floats(given.head_dim),
      .k_norm = given.k_norm.optional_floats(given.head_dim),
      .cache_type = given.kv_scales ? Float::e4m3 : Array{.type = given.cache_type}.float_type(),
      .kv_scales = given.kv_scales.optional_floats(2),
      .capacity = given.capacity,
      .heads = given.heads,
      .kv_heads = given.kv_heads,
      .head_dim = given.head_dim,
      .rope_stride = given.rope_stride,
      .window = given.window,
      .eps = given.eps,
      .softcap = given.softcap,
  };
  const bool heads_fit = op.kv_heads > 0 && op.heads > 0 && op.heads % op.kv_heads == 0;
  const bool widths_fit = op.head_dim % 2 == 0 && given.qkv_width == (op.heads + 2 * op.kv_heads) * op.head_dim;
  require(heads_fit && widths_fit && op.window >= 0 && op.cache_type != Float::bf16, "not an attention layer's shapes");
  return op;
}

}  // namespace
}  // namespace qtool
