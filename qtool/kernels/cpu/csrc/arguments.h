// Turns an op's arguments into the structures of kernels.h. The kernels trust their pointers, so shapes and indices are
// checked here and in the ops, before anything is written. Only a column order is not: projection.cpp bounds it.
#pragma once

#include "attached_memory.h"
#include "tensor.h"

namespace qtool {
namespace {

// The tensors and the format of a packed weight, as packing.py makes them.
struct WeightArguments {
  Array data;
  Array scales;
  Array zeros;
  int64_t bits;
  int64_t levels;
  int64_t scaling;
  int64_t group_size;
  int64_t rows;
  int64_t columns;
};

// Tells whether the kernels have a layout for this combination of codes, scales and groups.
inline bool has_layout(const Matrix& weight) {
  if (weight.bits == 0) return weight.levels == Levels::integer && weight.scaling == Scaling::floats;
  if (!is_in_planes(weight)) return true;
  const bool fits_codes = weight.levels == Levels::integer ? weight.bits <= 6 : weight.bits == 4;
  const bool fits_super_blocks = weight.columns % kSuperColumns == 0 && weight.group_size <= kUnitColumns;
  const bool fits_scales = fits_super_blocks || !has_two_levels(weight.scaling);
  return weight.bits >= 2 && fits_codes && fits_scales && weight.group_size % (kUnitColumns / 2) == 0;
}

inline Matrix checked_matrix(const WeightArguments& given) {
  const auto is_up_to = [](int64_t number, auto last) { return number >= 0 && number <= static_cast<int64_t>(last); };
  require(given.rows > 0 && given.columns > 0 && is_up_to(given.bits, 8) && (given.bits == 0 || given.scales) &&
              is_up_to(given.levels, Levels::e2m1) && is_up_to(given.scaling, Scaling::nibbles_and_mins),
          "not a packed weight");
  const int64_t group_size = given.scales ? given.group_size : given.columns;
  require(group_size > 0 && given.columns % group_size == 0, "the groups do not divide the width");
  Matrix weight{
      .bits = static_cast<int>(given.bits),
      .levels = static_cast<Levels>(given.levels),
      .scaling = static_cast<Scaling>(given.scaling),
      .rows = given.rows,
      .columns = given.columns,
      .group_size = group_size,
  };
  require(has_layout(weight), "the kernels have no layout for this weight");
  if (has_float_scales(weight.scaling)) weight.type = (given.scales ? given.scales : given.data).float_type();
  const int64_t panels = ceil_div(given.rows, kPanel);
  const int64_t groups = given.columns / group_size;
  if (given.scales) weight.scales = given.scales.bytes(panels * panel_scale_bytes(weight, groups));
  weight.data = given.data.bytes(panels * panel_data_bytes(weight));
  if (given.zeros) {
    const bool takes_zeros = weight.bits != 0 && weight.levels == Levels::integer && weight.scaling == Scaling::floats;
    require(takes_zeros, "only integers with float scales have zero points");
    weight.zeros = reinterpret_cast<const int8_t*>(given.zeros.bytes(panels * groups * kPanel));
  }
  return weight;
}

// Returns the part of a `Linear` that is the same in every call of the linear.
inline Linear checked_linear(const WeightArguments& weight, Array bias, Array input_scale, int64_t rounding) {
  const Matrix matrix = checked_matrix(weight);
  require(rounding >= 0 && rounding <= static_cast<int64_t>(Rounding::fp8_group), "there is no such rounding");
  require(is_static(static_cast<Rounding>(rounding)) == bool(input_scale),
          "static rounding, and no other, takes an input scale");
  return {
      .weight = matrix,
      .bias = bias.optional_floats(matrix.rows),
      .rounding = static_cast<Rounding>(rounding),
      .input_scale = input_scale.optional_floats(1),
  };
}

// Each array holds the tensors of all the experts, end to end.
inline StackedLinear checked_stacked_linear(int64_t experts, WeightArguments weight, Array bias, Array input_scale,
                                            int64_t rounding) {
  for (Array* array : {&weight.data, &weight.scales, &weight.zeros, &bias, &input_scale}) {
    require(experts > 0 && array->size_in_bytes % experts == 0, "a tensor does not hold all the experts");
    array->size_in_bytes /= experts;
  }
  return {
      .first = checked_linear(weight, bias, input_scale, rounding),
      .data_stride = weight.data.size_in_bytes,
      .scales_stride = weight.scales.size_in_bytes,
      .zeros_stride = weight.zeros.size_in_bytes,
  };
}

// The cosines and sines of RoPE, as [factor sets][capacity][width]. A model may turn different blocks by different
// tables, whose rows lie side by side. A model with LongRoPE has a second set of tables, made with its long factors.
struct RopeTables {
  const float* data;
  int64_t factor_sets;
  int64_t capacity;
  int64_t width;

  const float* tables_of(bool long_factors) const {
    require(!long_factors || factor_sets == 2, "there are no tables of LongRoPE's long factors");
    return long_factors ? data + capacity * width : data;
  }
};

inline RopeTables checked_rope_tables(AtenTensorHandle handle) {
  const Tensor rope(handle);
  require(rope.dims() == 3, "the rotary tables must have three dimensions");
  return {
      .data = rope.array().floats(rope.numel()),
      .factor_sets = rope.size(0),
      .capacity = rope.size(1),
      .width = rope.size(2),
  };
}

// The position of each of a call's tokens in its sequence.
class Positions {
 public:
  Positions(AtenTensorHandle handle, int64_t tokens) : tensor_(handle) {
    require(tensor_.is_int64_list() && tensor_.numel() == tokens, "input_pos must be int64, one for each token");
  }

  int64_t first() const { return tensor_.int64_at(0); }

  // Checks that some tokens have consecutive positions inside the cache, and returns the first of those.
  // `offset` is a number that the caller has added to each.
  int64_t checked_start(int64_t first_token, int64_t tokens, int64_t capacity, int64_t offset = 0) const {
    const int64_t start = tensor_.int64_at(first_token) - offset;
    require(start >= 0 && start <= capacity - tokens, "a position lies outside the maximum sequence length");
    for (int64_t token = 0; token < tokens; ++token) {
      require(tensor_.int64_at(first_token + token) == offset + start + token, "positions must be consecutive");
    }
    return start;
  }

 private:
  const Tensor tensor_;
};

// Returns the memory of some state. That is the tensor's own, unless the tensor is an artifact's stub.
inline uint8_t* state_memory(Array state, int64_t bytes) {
  const bool is_stub = state.size_in_bytes == kStubBytes && bytes > kStubBytes;
  return is_stub ? memory_of_stub(state.data, bytes) : state.bytes(bytes);
}

}  // namespace
}  // namespace qtool
