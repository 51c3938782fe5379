// Attention as a branch's mixer. Its part of the table has, in this order:
//
//   the group of q, k, v and any gate
//   heads, kv_heads, head_dim, window, and the first column of its rotary table
//   the floats softcap and eps
//   the cache's offset, type and rows
//   the arrays q_norm, k_norm and kv_scales
//   the flags gated, wide_norms, value_norm and borrows, the float growth, growth_length, and the array sinks
//   out_proj
#pragma once

#include "attention_arguments.h"
#include "chunk.h"
#include "scratch.h"
#include "table_reader.h"

namespace qtool {
namespace {

class AttentionMixer : public Mixer {
 public:
  AttentionMixer(TableReader& table, const DecoderSizes& sizes) : in_proj_(table.read_group(sizes.width)) {
    AttentionArguments given{.qkv_width = in_proj_.rows, .capacity = sizes.capacity, .rope_stride = sizes.rope_width};
    given.heads = table.read_number();
    given.kv_heads = table.read_number();
    given.head_dim = table.read_number();
    given.window = table.read_number();
    rope_offset_ = table.read_number();
    given.softcap = table.read_float();
    given.eps = table.read_float();
    cache_offset_ = table.read_number();
    given.cache_type = table.read_number();
    given.cache_rows = table.read_number();
    given.q_norm = table.read_array();
    given.k_norm = table.read_array();
    given.kv_scales = table.read_array();
    given.extras.gated = table.read_number();
    given.extras.wide_norms = table.read_number();
    given.extras.value_norm = table.read_number();
    given.extras.borrows = table.read_number();
    given.extras.growth = table.read_float();
    given.extras.growth_length = table.read_number();
    given.sinks = table.read_array();
    op_ = checked_attention(given);
    require(rope_offset_ >= 0 && rope_offset_ <= sizes.rope_width - op_.head_dim, "there is no such rotary table");
    TableReader::require_inside(cache_offset_, cache_bytes(op_), sizes.cache_bytes);
    out_proj_ = table.read_out_proj(op_.heads * op_.head_dim, sizes);
  }

  // A block that borrows its keys and values stores nothing, so only the tokens whose output is wanted need to pass it.
  bool mixes_tokens() const override { return !op_.extras.borrows; }

  // Each sequence that has tokens in the chunk attends to its own cache.
  void run(Chunk& chunk) const override {
    const int64_t width = op_.heads * op_.head_dim;
    const float* const qkv = chunk.project_stream(in_proj_, /*fuses_swiglu=*/false);
    float* const attended = scratch_floats(Buffer::out_proj_input, chunk.tokens() * width);
    for (const Sequence& sequence : chunk.sequences()) {
      Attention op = op_;
      op.qkv = qkv + sequence.first_token * in_proj_.rows;
      op.y = attended + sequence.first_token * width;
      op.tokens = sequence.tokens;
      op.start = sequence.start;
      op.cache = sequence.cache + cache_offset_;
      op.rope = sequence.rope + rope_offset_;
      chunk.kernels().mixers.attention(op);
    }
    chunk.finish_mixing(attended, width);
    chunk.add_product(out_proj_, attended);
  }

 private:
  const InputGroup in_proj_;
  Attention op_;          // This lacks the fields that belong to one sequence.
  int64_t cache_offset_;  // The block's KV cache lies this many bytes into a sequence's memory.
  int64_t rope_offset_;   // The block's rotary table starts at this column of a sequence's tables.
  Projection out_proj_;
};

}  // namespace
}  // namespace qtool
