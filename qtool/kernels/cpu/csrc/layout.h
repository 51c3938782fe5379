// Reads the table in which `Fused`, in models/chain.py, describes a decoder's branches.
#pragma once

#include <cstring>

#include "arguments.h"
#include "branches.h"

namespace qtool {
namespace {

class Layout {
 public:
  Layout(const Tensor& table, Array weights, Array cache) : table_(table), weights_(weights) {
    require(table.is_index_row(), "the layout must be int64");
    caches_.size = number();
    caches_.data = cache_memory(cache, caches_.size);
    tables = number();
    history = array(caches_);
  }

  int64_t tables;  // of rotary angles, one after another
  Array history;   // for LongRope

  bool done() const { return at_ == table_.count; }

  Branch branch(const Attention& call, int64_t width) {
    Branch branch{array(weights_).floats(width), array(weights_).optional_floats(width)};
    int64_t inner = 0;
    for (int64_t parts = number(); parts > 0; --parts) inner += branch.in_proj.emplace_back(linear(width)).w.rows;
    if (const int64_t heads = number()) {
      const int64_t kv_heads = number(), window = number(), table = number(), cap = number();
      const Array cache = array(caches_), q_norm = array(weights_), k_norm = array(weights_), scales = array(weights_);
      branch.attention = attention_layer(call, inner, cache, q_norm, k_norm, heads, kv_heads, window, scales);
      require(table >= 0 && table < tables, "there is no such rotary table");
      branch.attention.rope += table * call.capacity * call.dim;
      std::memcpy(&branch.attention.cap, &cap, sizeof(float));
    } else {
      branch.gelu = number();
    }
    branch.out_proj = linear(branch.attention.heads ? branch.attention.heads * call.dim : inner / 2);
    require(inner % 2 == 0 && branch.out_proj.w.rows == width, "a branch's widths do not fit");
    return branch;
  }

 private:
  int64_t number() {
    require(!done(), "the layout is cut short");
    return table_.index(at_++);
  }

  // An offset into the block, a size and a type; or only -1, for an array that is absent.
  Array array(const Array& block) {
    const int64_t offset = number();
    if (offset < 0) return {};
    const int64_t size = number(), type = number();
    require(offset % 64 == 0 && size >= 0 && offset <= block.size - size, "the layout points outside its tensors");
    return {block.data + offset, size, static_cast<int>(type)};
  }

  Projection linear(int64_t columns) {
    const Array data = array(weights_), scales = array(weights_), zeros = array(weights_);
    const Array bias = array(weights_), input_scale = array(weights_), order = array(weights_);
    const int64_t rounding = number(), bits = number(), rows = number();
    return {linear_layer(matrix(data, scales, zeros, bits, rows, columns), bias, input_scale, rounding),
            order ? reinterpret_cast<const uint32_t*>(order.bytes(4 * columns)) : nullptr};
  }

  const Tensor table_;
  const Array weights_;
  Array caches_;
  int64_t at_ = 0;
};

}  // namespace
}  // namespace qtool
