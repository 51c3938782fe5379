// Checks the products of packed weights, as check.cpp describes.
#pragma once

#include "check_support.h"

// Appends a random number of this type, whose magnitude lies between 2^-5 and 2, and returns its value.
static double append_float(Bytes& bytes, Float type) {
  const int exponent_bits_of[] = {8, 5, 8, 4};
  const int exponent_bits = exponent_bits_of[int(type)];
  const int mantissa_bits = 8 * size_of(type) - 1 - exponent_bits;
  const int bias = (1 << (exponent_bits - 1)) - 1;
  const uint32_t sign = between(0, 1);
  const uint32_t mantissa = generator() % (1u << mantissa_bits);
  const int exponent = -between(0, 5);
  const uint32_t bits = sign << (exponent_bits + mantissa_bits) | (bias + exponent) << mantissa_bits | mantissa;
  for (int byte = 0; byte < size_of(type); ++byte) bytes.push_back(bits >> (8 * byte));
  return (sign ? -1 : 1) * std::ldexp(1 + mantissa / double(1u << mantissa_bits), exponent);
}

struct WeightShape {
  int64_t rows;
  int64_t groups;
  int64_t group_size;
  int bits;
  bool fp8;
  bool asymmetric;
  Float type;
};

// A random packed weight, and the values that it stands for.
struct Weight {
  Bytes data;
  Bytes scales;
  std::vector<int8_t> zeros;
  std::vector<double> values;      // [padded rows][columns]
  std::vector<double> magnitudes;  // Each bounds the terms that make up the value at the same index.
  Matrix matrix;

  explicit Weight(const WeightShape& shape) {
    const int64_t columns = shape.groups * shape.group_size;
    values.resize(round_up(shape.rows, kPanel) * columns);
    magnitudes.resize(values.size());
    for (int64_t first_row = 0; first_row < shape.rows; first_row += kPanel) {
      for (int64_t group = 0; group < shape.groups; ++group) append_group(shape, first_row, group);
    }
    matrix = {
        .data = data.data(),
        .scales = scales.empty() ? nullptr : scales.data(),
        .zeros = shape.asymmetric ? zeros.data() : nullptr,
        .type = shape.type,
        .bits = shape.bits,
        .rows = shape.rows,
        .columns = columns,
        .group_size = shape.group_size,
    };
  }

  // Appends one group of each of a panel's rows.
  void append_group(const WeightShape& shape, int64_t first_row, int64_t group) {
    double scale[kPanel];
    int zero[kPanel];
    for (int lane = 0; lane < kPanel; ++lane) {
      scale[lane] = shape.bits || shape.fp8 ? append_float(scales, shape.type) : 1;
      zero[lane] = shape.asymmetric ? between(-8, 7) : 0;
      zeros.push_back(zero[lane]);
    }
    const size_t start = data.size();
    const int64_t code_bytes = round_up(shape.group_size, kPackColumns) * kPanel * shape.bits / 8;
    for (int64_t byte = 0; byte < code_bytes; ++byte) data.push_back(generator());
    for (int64_t column = 0; column < shape.group_size; ++column) {
      for (int lane = 0; lane < kPanel; ++lane) {
        double code;
        if (shape.bits == 4) {
          const uint8_t byte = data[start + column / 8 * 64 + lane * 4 + column % 4];
          code = (column % 8 < 4 ? byte & 15 : byte >> 4) - 8;
        } else if (shape.bits == 8) {
          code = int8_t(data[start + column / 2 * 32 + lane * 2 + column % 2]);
        } else {
          code = append_float(data, shape.fp8 ? Float::e4m3 : shape.type);
        }
        const int64_t index = ((first_row + lane) * shape.groups + group) * shape.group_size + column;
        values[index] = (code - zero[lane]) * scale[lane];
        magnitudes[index] = (std::abs(code) + std::abs(zero[lane])) * std::abs(scale[lane]);
      }
    }
  }
};

static void check_linear() {
  const int group_sizes[] = {8, 13, 32, 32, 64, 128};
  const int bits = between(0, 2) * 4;
  const bool fuses_swiglu = one_in(4);
  const int halves = fuses_swiglu ? 2 : 1;
  const int64_t outputs = fuses_swiglu ? kPanel * between(1, 9) : between(1, 300);
  const int64_t rows = halves * outputs;
  const int64_t tokens = one_in(2) ? 1 : between(2, 14);
  const Weight weight({
      .rows = rows,
      .groups = bits ? between(1, 3) : 1,
      .group_size = group_sizes[between(0, 5)],
      .bits = bits,
      .fp8 = bits == 0 && one_in(2),
      .asymmetric = bits != 0 && one_in(2),
      .type = Float(between(0, 2)),
  });
  const int64_t columns = weight.matrix.columns;

  // Each run of 8 inputs in a group starts with the largest code, so rounding them to int8 or int16 changes nothing.
  const int largest_code = bits == 8 ? INT16_MAX : INT8_MAX;
  Floats x(tokens * columns);
  for (size_t i = 0; i < x.size(); ++i) {
    const bool starts_a_run = i % weight.matrix.group_size % 8 == 0;
    x[i] = (starts_a_run ? largest_code : between(-largest_code, largest_code)) / (largest_code + 1.f);
  }
  const Floats bias = uniform(rows);
  const Floats residual = uniform(tokens * outputs);
  Floats y(tokens * outputs);
  const Linear op{
      .weight = weight.matrix,
      .bias = bias.data(),
      .x = x.data(),
      .residual = fuses_swiglu ? nullptr : residual.data(),
      .y = y.data(),
      .tokens = tokens,
      .y_stride = outputs,
      .fuses_swiglu = fuses_swiglu,
  };
  run(y, [&] { chosen_kernels().linear(op); });

  for (int64_t index = 0; index < tokens * outputs; ++index) {
    double sums[2];
    double magnitudes[2] = {2, 2};  // The bias and the residual are each at most 1.
    for (int half = 0; half < halves; ++half) {
      const int64_t row = index % outputs + half * outputs;
      sums[half] = bias[row];
      for (int64_t column = 0; column < columns; ++column) {
        const double input = x[index / outputs * columns + column];
        sums[half] += input * weight.values[row * columns + column];
        magnitudes[half] += std::abs(input) * weight.magnitudes[row * columns + column];
      }
    }
    const double expected = fuses_swiglu ? sums[0] / (1 + std::exp(-sums[0])) * sums[1] : sums[0] + residual[index];
    const double magnitude = fuses_swiglu ? magnitudes[0] * magnitudes[1] : magnitudes[0];
    require(std::abs(y[index] - expected) <= 2e-6 * magnitude, "a product");
  }

  Floats last_row(columns);
  chosen_kernels().read_row(weight.matrix, rows - 1, last_row.data());
  for (int64_t column = 0; column < columns; ++column) {
    require(last_row[column] == float(weight.values[(rows - 1) * columns + column]), "a row");
  }
}
