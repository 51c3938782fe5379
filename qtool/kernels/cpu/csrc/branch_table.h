// Reads the table of int64 in which models/fused_cpu_decoder.py describes a decoder's branches:
//
//   table       the bytes of one sequence's cache, and then each branch
//   branch      the mixer's kind, the norm, the post_norm, the number of projections in in_proj, those projections,
//               an attention if the kind is that, and out_proj
//   projection  the arrays data, scales, zeros, bias, input_scale and column order, and then rounding, bits and rows
//   attention   heads, kv_heads, window, the rotary table's index, the softcap as the bits of a float, the cache's
//               offset and type, and then the arrays q_norm, k_norm and kv_scales
//   array       its offset in the buffer of weights, its bytes and its type; or only -1, if it is absent
#pragma once

#include <bit>

#include "arguments.h"
#include "branches.h"

namespace qtool {
namespace {

class BranchTableReader {
 public:
  BranchTableReader(const Tensor& table, Array weights, const RopeTables& rope)
      : table_(table), weights_(weights), rope_(rope) {
    require(table.is_int64_list(), "the table of branches must be int64");
  }

  Decoder read_decoder(int64_t width, float eps) {
    Decoder decoder{.width = width, .eps = eps, .cache_bytes = read_number()};
    do {
      decoder.branches.push_back(read_branch(decoder));
    } while (next_ < table_.numel());
    return decoder;
  }

 private:
  // Every array and cache starts on a cache line.
  static constexpr int64_t kAlignment = 64;

  static void require_inside(int64_t offset, int64_t bytes, int64_t buffer_bytes) {
    const bool is_inside = offset >= 0 && bytes >= 0 && bytes <= buffer_bytes && offset <= buffer_bytes - bytes;
    require(is_inside && offset % kAlignment == 0, "the table of branches points outside its tensors");
  }

  int64_t read_number() {
    require(next_ < table_.numel(), "the table of branches is cut short");
    return table_.int64_at(next_++);
  }

  Array read_array() {
    const int64_t offset = read_number();
    if (offset < 0) return {};
    const int64_t bytes = read_number();
    const int type = read_number();
    require_inside(offset, bytes, weights_.size_in_bytes);
    return {.data = weights_.data + offset, .size_in_bytes = bytes, .type = type};
  }

  Projection read_projection(int64_t columns) {
    WeightArguments weight{.columns = columns};
    weight.data = read_array();
    weight.scales = read_array();
    weight.zeros = read_array();
    const Array bias = read_array();
    const Array input_scale = read_array();
    const Array order = read_array();
    const int64_t rounding = read_number();
    weight.bits = read_number();
    weight.rows = read_number();
    Projection projection{.linear = checked_linear(weight, bias, input_scale, rounding)};
    if (order) projection.column_order = reinterpret_cast<const uint32_t*>(order.bytes(columns * sizeof(uint32_t)));
    return projection;
  }

  AttentionMixer read_attention(const Decoder& decoder, int64_t qkv_width) {
    AttentionArguments given{
        .qkv_width = qkv_width,
        .capacity = rope_.capacity,
        .head_dim = rope_.head_dim,
        .eps = decoder.eps,
    };
    given.heads = read_number();
    given.kv_heads = read_number();
    given.window = read_number();
    const int64_t rope_index = read_number();
    given.softcap = std::bit_cast<float>(static_cast<uint32_t>(read_number()));
    const int64_t cache_offset = read_number();
    given.cache_type = read_number();
    given.q_norm = read_array();
    given.k_norm = read_array();
    given.kv_scales = read_array();
    const Attention op = checked_attention(given);
    require(rope_index >= 0 && rope_index < rope_.tables, "there is no such rotary table");
    require_inside(cache_offset, cache_bytes(op), decoder.cache_bytes);
    return {.op = op, .cache_offset = cache_offset, .rope_offset = rope_index * rope_.floats_per_table()};
  }

  Branch read_branch(const Decoder& decoder) {
    Branch branch{.kind = static_cast<MixerKind>(read_number())};
    branch.norm_weight = read_array().floats(decoder.width);
    branch.post_norm_weight = read_array().optional_floats(decoder.width);
    int64_t projected_width = 0;
    for (int64_t parts_left = read_number(); parts_left > 0; --parts_left) {
      branch.in_proj.push_back(read_projection(decoder.width));
      projected_width += branch.in_proj.back().linear.weight.rows;
    }
    int64_t out_proj_columns = 0;
    switch (branch.kind) {
      case MixerKind::attention:
        branch.attention = read_attention(decoder, projected_width);
        out_proj_columns = branch.attention.op.heads * rope_.head_dim;
        break;
      case MixerKind::swiglu:
      case MixerKind::geglu:
        out_proj_columns = projected_width / 2;
        break;
    }
    require(out_proj_columns > 0, "a branch has no mixer that the kernels know");
    branch.out_proj = read_projection(out_proj_columns);
    const bool widths_fit = projected_width % 2 == 0 && branch.out_proj.linear.weight.rows == decoder.width;
    require(widths_fit, "a branch's widths do not fit");
    return branch;
  }

  const Tensor table_;
  const Array weights_;
  const RopeTables rope_;
  int64_t next_ = 0;
};

}  // namespace
}  // namespace qtool
