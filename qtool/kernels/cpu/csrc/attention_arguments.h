// Checks the arguments of attention, as arguments.h does those of a linear.
#pragma once

#include "arguments.h"

namespace qtool {
namespace {

struct AttentionArguments {
  int64_t qkv_width;
  int64_t capacity;    // A sequence has at most this many positions.
  int64_t cache_rows;  // This is `capacity`, unless the cache is a ring.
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
  int cache_type;          // This is the cache's Array::type.
  AttentionExtras extras;  // Its sinks are still null, since they come as an array.
  Array sinks;
};

// A ring must hold whole segments, and all that a call reads as well as all that it writes.
inline void check_cache_rows(const AttentionArguments& given) {
  if (given.cache_rows == given.capacity) return;
  const bool is_ring = given.cache_rows > 0 && given.cache_rows < given.capacity && given.cache_rows % kSegment == 0;
  require(is_ring && given.window > 0 && given.window <= given.cache_rows - kRingSlack,
          "a ring cannot hold its window");
}

// Returns the part of an `Attention` that is the same in every call of the block, for every sequence.
inline Attention checked_attention(const AttentionArguments& given) {
  constexpr const char* kWrongShapes = "not an attention layer's shapes";
  // The bounds keep the products below from overflowing.
  for (const int64_t size : {given.heads, given.kv_heads, given.head_dim}) {
    require(size > 0 && size <= given.qkv_width, kWrongShapes);
  }
  check_cache_rows(given);
  const bool wide_norms = given.extras.wide_norms;
  Attention op{
      .q_norm = given.q_norm.optional_floats((wide_norms ? given.heads : 1) * given.head_dim),
      .k_norm = given.k_norm.optional_floats((wide_norms ? given.kv_heads : 1) * given.head_dim),
      .cache_type = given.kv_scales ? Float::e4m3 : Array{.type = given.cache_type}.float_type(),
      .kv_scales = given.kv_scales.optional_floats(2),
      .cache_rows = given.cache_rows,
      .heads = given.heads,
      .kv_heads = given.kv_heads,
      .head_dim = given.head_dim,
      .rope_stride = given.rope_stride,
      .window = given.window,
      .eps = given.eps,
      .softcap = given.softcap,
      .extras = given.extras,
  };
  op.extras.sinks = given.sinks.optional_floats(op.heads);
  require(op.heads % op.kv_heads == 0 && op.head_dim % 2 == 0 && given.qkv_width == projected_width(op), kWrongShapes);
  require(op.window >= 0 && op.extras.growth_length >= 0 && op.cache_type != Float::bf16, kWrongShapes);
  require(!op.extras.borrows || !op.k_norm, "attention that borrows its keys takes no norm for them");
  return op;
}

}  // namespace
}  // namespace qtool
