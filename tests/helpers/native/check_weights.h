// Random packed weights of every layout, and the values that they stand for. See check.cpp.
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
  int64_t groups;
  int64_t group_size;
  int bits;
  Levels levels;
  Scaling scaling;
  bool in_planes;
  bool fp8;
  bool asymmetric;
  Float type;

  bool has_offsets() const {
    return scaling == Scaling::floats_and_offsets || scaling == Scaling::bytes_and_mins ||
           scaling == Scaling::nibbles_and_mins;
  }
};

// Some of these are wider than the kernels' strips, and some end in the middle of a unit.
static WeightShape random_shape_in_planes() {
  const int group_sizes[] = {16, 32, 32, 48, 64, 160};
  WeightShape shape{.group_size = group_sizes[between(0, 5)], .bits = 4, .in_planes = true};
  shape.type = Float(between(0, 2));
  shape.groups = one_in(3) ? between(500, 1100) / shape.group_size : between(1, 3);
  shape.levels = one_in(2) ? Levels::integer : Levels(between(1, 2));
  shape.scaling = one_in(4) ? Scaling::floats : Scaling(between(0, 6));
  if (shape.scaling >= Scaling::signed_bytes) {
    shape.group_size = 16 * between(1, 2);
    shape.groups = between(1, 3) * 256 / shape.group_size;
  }
  if (shape.levels != Levels::integer) return shape;
  do {
    shape.bits = between(2, 6);
  } while (shape.bits == 4 && shape.scaling <= Scaling::floats_and_offsets);
  shape.asymmetric = shape.scaling == Scaling::floats && one_in(2);
  return shape;
}

static WeightShape random_shape() {
  if (one_in(2)) return random_shape_in_planes();
  const int group_sizes[] = {8, 13, 32, 32, 64, 128};
  WeightShape shape{.group_size = group_sizes[between(0, 5)], .bits = between(0, 2) * 4, .type = Float(between(0, 2))};
  shape.fp8 = shape.bits == 0 && one_in(2);
  shape.groups = shape.bits || shape.fp8 ? between(1, 3) : 1;
  if (shape.bits && one_in(4)) shape.scaling = Scaling::floats_and_offsets;
  shape.asymmetric = shape.bits && shape.scaling == Scaling::floats && one_in(2);
  return shape;
}

class Weight {
 public:
  Bytes data;
  Bytes scales;
  std::vector<int8_t> zeros;
  Floats values;                   // [padded rows][columns]
  std::vector<double> magnitudes;  // Each bounds the terms that make up the value at the same index.
  Matrix matrix;

  Weight(const WeightShape& shape, int64_t rows) : shape_(shape), columns_(shape.groups * shape.group_size) {
    values.resize(round_up(rows, kPanel) * columns_);
    magnitudes.resize(values.size());
    for (int64_t first_row = 0; first_row < rows; first_row += kPanel) append_panel(first_row);
    matrix = {
        .data = data.data(),
        .scales = scales.empty() ? nullptr : scales.data(),
        .zeros = shape.asymmetric ? zeros.data() : nullptr,
        .type = shape.type,
        .bits = shape.bits,
        .levels = shape.levels,
        .scaling = shape.scaling,
        .rows = rows,
        .columns = columns_,
        .group_size = shape.group_size,
    };
  }

 private:
  // A panel's scales and offsets, each [groups][16].
  struct Numbers {
    Floats scales;
    Floats offsets;
  };

  Floats append_floats(int64_t count, Float type) {
    Floats appended(count);
    for (float& number : appended) number = append_float(scales, type);
    return appended;
  }

  Bytes append_bytes(int64_t count, int low, int high) {
    Bytes appended(count);
    for (uint8_t& byte : appended) byte = between(low, high);
    scales.insert(scales.end(), appended.begin(), appended.end());
    return appended;
  }

  void append_super_block(Numbers& numbers) {
    const int64_t count = 256 / shape_.group_size * kPanel;
    const Floats d = append_floats(kPanel, Float::f16);
    const Floats dmin = shape_.has_offsets() ? append_floats(kPanel, Float::f16) : Floats(kPanel);
    const Bytes bytes = append_bytes(count, 0, 255);
    const Bytes mins = shape_.scaling == Scaling::bytes_and_mins ? append_bytes(count, 0, 255) : Bytes(count);
    for (int64_t i = 0; i < count; ++i) {
      const bool shares_a_byte = shape_.scaling == Scaling::nibbles_and_mins;
      const int whole = shape_.scaling == Scaling::signed_bytes ? int8_t(bytes[i]) : bytes[i];
      numbers.scales.push_back(d[i % kPanel] * (shares_a_byte ? bytes[i] % 16 : whole));
      numbers.offsets.push_back(dmin[i % kPanel] * (shares_a_byte ? bytes[i] / 16 : mins[i]));
    }
  }

  Numbers append_scales() {
    const int64_t count = shape_.groups * kPanel;
    Numbers numbers;
    if (shape_.bits == 0 && !shape_.fp8) {
      numbers.scales.resize(count, 1);
    } else if (shape_.scaling >= Scaling::signed_bytes) {
      for (int64_t column = 0; column < columns_; column += 256) append_super_block(numbers);
    } else if (shape_.scaling == Scaling::e4m3) {
      const Floats multipliers = append_floats(kPanel, Float::f32);
      numbers.scales = append_floats(count, Float::e4m3);
      for (int64_t i = 0; i < count; ++i) numbers.scales[i] *= multipliers[i % kPanel];
    } else if (shape_.scaling == Scaling::e8m0) {
      for (uint8_t exponent : append_bytes(count, 122, 129)) numbers.scales.push_back(std::ldexp(1, exponent - 127));
    } else {
      numbers.scales = append_floats(count, shape_.type);
      if (shape_.has_offsets()) numbers.offsets = append_floats(count, shape_.type);
    }
    numbers.offsets.resize(count);
    return numbers;
  }

  int code_in_planes(const uint8_t* panel, int lane, int64_t column) const {
    const uint8_t* plane = panel + column / 32 * shape_.bits * 64;
    int code = 0;
    int place = 0;
    for (int plane_bits : {4, 2, 1}) {
      if (!(shape_.bits & plane_bits)) continue;
      const int bit = column % 32 / 4 * plane_bits;
      code |= (plane[bit / 8 * 64 + lane * 4 + column % 4] >> bit % 8) % (1 << plane_bits) << place;
      place += plane_bits;
      plane += plane_bits * 64;
    }
    return code;
  }

  float level_at(const uint8_t* panel, int lane, int64_t column) const {
    const int64_t padded = column / shape_.group_size * round_up(shape_.group_size, 8) + column % shape_.group_size;
    int code;
    if (shape_.in_planes) {
      code = code_in_planes(panel, lane, column);
    } else if (shape_.bits == 4) {
      code = (panel[padded / 8 * 64 + lane * 4 + padded % 4] >> (padded & 4)) & 15;
    } else {
      code = int8_t(panel[padded / 2 * 32 + lane * 2 + padded % 2]) + 128;
    }
    const float iq4[] = {-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113};
    const float e2m1[] = {0, 0.5, 1, 1.5, 2, 3, 4, 6};
    if (shape_.levels == Levels::iq4) return iq4[code];
    if (shape_.levels == Levels::e2m1) return code < 8 ? e2m1[code] : -e2m1[code - 8];
    return shape_.has_offsets() ? code : code - (1 << (shape_.bits - 1));
  }

  void append_panel(int64_t first_row) {
    const Numbers numbers = append_scales();
    const size_t first_zero = zeros.size();
    for (int64_t i = 0; i < shape_.groups * kPanel; ++i) zeros.push_back(shape_.asymmetric ? between(-8, 7) : 0);

    const size_t start = data.size();
    const int64_t padded = shape_.in_planes ? round_up(columns_, 32) : shape_.groups * round_up(shape_.group_size, 8);
    // A panel of the highest codes has the largest sums.
    const bool is_highest = one_in(8);
    for (int64_t byte = 0; byte < padded * kPanel * shape_.bits / 8; ++byte) {
      data.push_back(is_highest ? 255 : generator());
    }
    // The kernels may count a level from the middle of the grid, and make up for that in its offset.
    const double middle = shape_.has_offsets() ? 1 << shape_.bits : 0;
    for (int64_t column = 0; column < columns_; ++column) {
      for (int lane = 0; lane < kPanel; ++lane) {
        const float level = shape_.bits ? level_at(&data[start], lane, column)
                                        : append_float(data, shape_.fp8 ? Float::e4m3 : shape_.type);
        const int64_t number = column / shape_.group_size * kPanel + lane;
        const int zero = zeros[first_zero + number];
        const volatile float product = (level - zero) * numbers.scales[number];  // It must not fuse with the offset.
        const int64_t index = (first_row + lane) * columns_ + column;
        values[index] = product - numbers.offsets[number];
        magnitudes[index] = (std::abs(level) + std::abs(zero) + middle) * std::abs(numbers.scales[number]) +
                            std::abs(numbers.offsets[number]);
      }
    }
  }

  const WeightShape shape_;
  const int64_t columns_;
};
