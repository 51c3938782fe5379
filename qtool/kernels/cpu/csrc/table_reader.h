// Reads the parts of which the table of branches is made. models/branch_table/writer.py writes them:
//
//   float       the bits of a float32
//   array       its offset in the buffer of weights, its bytes and its type; or only -1, if it is absent
//   norm        the array of its weight, and its eps as a float
//   projection  the arrays data, scales, zeros, bias, input_scale and column order, and then the numbers rounding,
//               bits, levels, scaling, group_size and rows
//   stacked     a projection with no column order, whose arrays hold the tensors of all the experts
//   group       the number of its projections, and then each
#pragma once

#include <bit>

#include "arguments.h"
#include "branches.h"

namespace qtool {
namespace {

// The sizes that all of a decoder's branches share.
struct DecoderSizes {
  int64_t width;        // This is the width of the residual stream.
  int64_t capacity;     // A sequence has at most this many positions.
  int64_t rope_width;   // A position takes this many floats of all the rotary tables.
  int64_t cache_bytes;  // The states of all the branches take this much for one sequence.
};

class TableReader {
 public:
  TableReader(const Tensor& table, Array weights) : table_(table), weights_(weights) {
    require(table.is_int64_list(), "the table of branches must be int64");
  }

  // Checks a part of the buffer of weights, or of a sequence's cache. Each starts on a cache line.
  static void require_inside(int64_t offset, int64_t bytes, int64_t buffer_bytes) {
    constexpr int64_t kAlignment = 64;
    const bool is_inside = offset >= 0 && bytes >= 0 && bytes <= buffer_bytes && offset <= buffer_bytes - bytes;
    require(is_inside && offset % kAlignment == 0, "the table of branches points outside its tensors");
  }

  bool is_at_end() const { return next_ == table_.numel(); }

  int64_t read_number() {
    require(!is_at_end(), "the table of branches is cut short");
    return table_.int64_at(next_++);
  }

  float read_float() { return std::bit_cast<float>(static_cast<uint32_t>(read_number())); }

  Array read_array() {
    const int64_t offset = read_number();
    if (offset < 0) return {};
    const int64_t bytes = read_number();
    const int type = read_number();
    require_inside(offset, bytes, weights_.size_in_bytes);
    return {.data = weights_.data + offset, .size_in_bytes = bytes, .type = type};
  }

  Norm read_norm(int64_t width) { return {.weight = read_array().optional_floats(width), .eps = read_float()}; }

  Projection read_projection(int64_t columns) {
    const auto [weight, bias, input_scale, order, rounding] = read_linear(columns);
    Projection projection{.linear = checked_linear(weight, bias, input_scale, rounding)};
    if (order) projection.column_order = reinterpret_cast<const uint32_t*>(order.bytes(columns * sizeof(uint32_t)));
    return projection;
  }

  StackedLinear read_stacked_linear(int64_t experts, int64_t columns) {
    const auto [weight, bias, input_scale, order, rounding] = read_linear(columns);
    require(!order, "stacked experts cannot have a column order");
    return checked_stacked_linear(experts, weight, bias, input_scale, rounding);
  }

  // Reads a projection whose output is added to the residual stream.
  Projection read_out_proj(int64_t columns, const DecoderSizes& sizes) {
    const Projection projection = read_projection(columns);
    require(projection.linear.weight.rows == sizes.width, "a branch's widths do not fit");
    return projection;
  }

  InputGroup read_group(int64_t columns) {
    InputGroup group{};
    for (int64_t parts_left = read_number(); parts_left > 0; --parts_left) {
      group.parts.push_back(read_projection(columns));
      group.rows += group.parts.back().linear.weight.rows;
    }
    require(group.rows > 0, "an input group has no linear");
    return group;
  }

 private:
  struct LinearArguments {
    WeightArguments weight;
    Array bias;
    Array input_scale;
    Array order;
    int64_t rounding;
  };

  LinearArguments read_linear(int64_t columns) {
    LinearArguments given{.weight = {.columns = columns}};
    given.weight.data = read_array();
    given.weight.scales = read_array();
    given.weight.zeros = read_array();
    given.bias = read_array();
    given.input_scale = read_array();
    given.order = read_array();
    given.rounding = read_number();
    given.weight.bits = read_number();
    given.weight.levels = read_number();
    given.weight.scaling = read_number();
    given.weight.group_size = read_number();
    given.weight.rows = read_number();
    return given;
  }

  const Tensor table_;
  const Array weights_;
  int64_t next_ = 0;
};

}  // namespace
}  // namespace qtool
