// Dequantizes one row of a packed weight. An embedding is looked up in this way, so that it can share its memory with a
// tied head. kernels.h describes the layouts.
#pragma once

#include "conversions.h"
#include "rounding.h"

namespace qtool {
namespace {

// Where a row lies. Numbers are widened a vector at a time, and a panel's 16 rows may take several vectors.
struct RowPlace {
  int64_t row;
  int64_t panel = row / kPanel;
  int64_t row_in_panel = row % kPanel;
  int64_t lane = row_in_panel % kLanes;
  int64_t vector_start = row_in_panel - lane;  // The vector that holds the row starts at this row of the panel.
};

// Returns the row's element of array[index], where the array is [...][16] floats.
INLINE float read_float(Float type, const uint8_t* array, int64_t index, const RowPlace& place) {
  return load_float(type, array, index * kPanel + place.vector_start)[place.lane];
}

// Returns the signed code in one row and column of a panel's group.
INLINE int read_code(const uint8_t* group_data, int bits, int64_t row_in_panel, int64_t column) {
  if (bits == 4) {
    const uint8_t byte = group_data[column / kPackColumns * (kPanel * 4) + row_in_panel * 4 + column % 4];
    const int shift = column & 4;  // The last four columns of a pack are in the high nibbles.
    return ((byte >> shift) & 15) - kInt4Middle;
  }
  return static_cast<int8_t>(group_data[column / 2 * (kPanel * 2) + row_in_panel * 2 + column % 2]);
}

INLINE void read_float_row(const Matrix& weight, const RowPlace& place, float* y) {
  for (int64_t column = 0; column < weight.columns; ++column) {
    y[column] = read_float(weight.type, weight.data, place.panel * weight.columns + column, place);
  }
}

INLINE void read_fp8_row(const Matrix& weight, const RowPlace& place, float* y) {
  const uint8_t* data = weight.data + place.panel * weight.columns * kPanel + place.vector_start;
  const float scale = read_float(weight.type, weight.scales, place.panel, place) * kE4M3ToF16Ratio;
  for (int64_t column = 0; column < weight.columns; ++column) {
    y[column] = load_e4m3(data + column * kPanel)[place.lane] * scale;
  }
}

INLINE void read_integer_row(const Matrix& weight, const RowPlace& place, float* y) {
  const int64_t groups = weight.columns / weight.group_size;
  const int64_t group_bytes = round_up(weight.group_size, kPackColumns) * kPanel * weight.bits / 8;
  for (int64_t group = place.panel * groups; group < (place.panel + 1) * groups; ++group) {
    const uint8_t* data = weight.data + group * group_bytes;
    const float scale = read_float(weight.type, weight.scales, group, place);
    const int zero = weight.zeros ? weight.zeros[group * kPanel + place.row_in_panel] : 0;
    for (int64_t column = 0; column < weight.group_size; ++column) {
      *y++ = (read_code(data, weight.bits, place.row_in_panel, column) - zero) * scale;
    }
  }
}

void read_row(const Matrix& weight, int64_t row, float* y) {
  const RowPlace place{row};
  if (weight.bits != 0) return read_integer_row(weight, place, y);
  if (weight.scales) return read_fp8_row(weight, place, y);
  read_float_row(weight, place, y);
}

}  // namespace
}  // namespace qtool
