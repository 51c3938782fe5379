// Turns an op's arguments into the structures of kernels.h. The kernels trust their pointers, so shapes and indices are
// checked here and in the ops, before anything is written. Only a column order is not: projection.cpp bounds it.
#pragma once

#include "attached_memory.h"
#include "tensor.h"

namespace qtool {
namespace {

// The tensors and the format of a packed weight, as cpu_kernel.py makes them.
struct WeightArguments {
  Array data;
  Array scales;
  Array zeros;
  int64_t bits;
  int64_t rows;
  int64_t columns;
};

inline Matrix checked_matrix(const WeightArguments& given) {
  const bool is_integer = given.scales && (given.bits == 4 || given.bits == 8);
  require(given.rows > 0 && given.columns > 0 && (given.bits == 0 || is_integer), "not a packed weight");
  const int64_t padded_rows = round_up(given.rows, kPanel);
  Matrix weight{
      .type = given.scales ? given.scales.float_type() : given.data.float_type(),
      .bits = static_cast<int>(given.bits),
      .rows = given.rows,
      .columns = given.columns,
      .group_size = given.columns,
  };
  if (!is_integer) {
    const bool is_fp8 = bool(given.scales);
    weight.data = given.data.bytes(padded_rows * given.columns * size_of(is_fp8 ? Float::e4m3 : weight.type));
    if (is_fp8) weight.scales = given.scales.bytes(padded_rows * size_of(weight.type));
    return weight;
  }
  const int64_t groups = given.scales.size_in_bytes / size_of(weight.type) / padded_rows;
  require(groups > 0 && given.columns % groups == 0, "the groups do not divide the width");
  weight.group_size = given.columns / groups;
  const int64_t group_bytes = round_up(weight.group_size, kPackColumns) * given.bits / 8;
  weight.data = given.data.bytes(padded_rows * groups * group_bytes);
  weight.scales = given.scales.bytes(padded_rows * groups * size_of(weight.type));
  if (given.zeros) weight.zeros = reinterpret_cast<const int8_t*>(given.zeros.bytes(padded_rows * groups));
  return weight;
}

// Returns the part of a `Linear` that is the same in every call of the linear.
inline Linear checked_linear(const WeightArguments& weight, Array bias, Array input_scale, int64_t rounding) {
  constexpr auto kStatic = static_cast<int64_t>(Rounding::fp8_static);
  const Matrix matrix = checked_matrix(weight);
  require(rounding >= 0 && rounding <= kStatic && (rounding == kStatic) == bool(input_scale),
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
