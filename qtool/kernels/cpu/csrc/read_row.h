// Dequantizes one row of a packed weight. An embedding is looked up in this way, so that it can share its memory with a
// tied head. layouts.h describes the layouts.
#pragma once

#include "conversions.h"
#include "rounding.h"
#include "scaling.h"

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
  const int64_t groups = weight.columns / weight.group_size;
  for (int64_t group = 0; group < groups; ++group) {
    const float scale = read_float(weight.type, weight.scales, place.panel * groups + group, place) * kE4M3ToF16Ratio;
    for (int64_t column = group * weight.group_size; column < (group + 1) * weight.group_size; ++column) {
      y[column] = load_e4m3(data + column * kPanel)[place.lane] * scale;
    }
  }
}

// This is not inlined, so that each product is rounded before its offset is subtracted, as it is in Python.
NOINLINE void subtract_from_each(float* y, int64_t count, float offset) {
  NO_UNROLL for (int64_t i = 0; i < count; ++i) y[i] -= offset;
}

INLINE int read_zero(const Matrix& weight, int64_t group, const RowPlace& place) {
  const int64_t groups = weight.columns / weight.group_size;
  return weight.zeros ? weight.zeros[(place.panel * groups + group) * kPanel + place.row_in_panel] : 0;
}

INLINE void read_integer_row(const Matrix& weight, const RowPlace& place, float* y) {
  const int64_t groups = weight.columns / weight.group_size;
  const int64_t group_bytes = panel_data_bytes(weight) / groups;
  const uint8_t* const scales = weight.scales + place.panel * panel_scale_bytes(weight, groups);
  for (int64_t group = 0; group < groups; ++group) {
    const uint8_t* data = weight.data + (place.panel * groups + group) * group_bytes;
    const float scale = read_float(weight.type, scales, group, place);
    const int zero = has_offsets(weight.scaling) ? -(1 << (weight.bits - 1)) : read_zero(weight, group, place);
    for (int64_t column = 0; column < weight.group_size; ++column) {
      y[column] = (read_code(data, weight.bits, place.row_in_panel, column) - zero) * scale;
    }
    if (has_offsets(weight.scaling)) {
      subtract_from_each(y, weight.group_size, read_float(weight.type, scales, groups + group, place));
    }
    y += weight.group_size;
  }
}

// The whole panel is unpacked, which is faster than picking one row's bits.
INLINE void read_row_in_planes(const Matrix& weight, const RowPlace& place, float* y) {
  const ScaleReader reader(weight);
  const int block_columns = block_columns_of(weight);
  const int64_t vector = place.row_in_panel / kLanes;
  StripLevels levels;
  StripScales scales;
  for (int64_t first_column = 0; first_column < weight.columns; first_column += kStripColumns) {
    const Strip strip = strip_at(weight, place.panel, first_column);
    unpack_strip(weight, strip, levels);
    reader.expand(strip, scales);
    for (int64_t block = 0; block * block_columns < strip.columns; ++block) {
      const int64_t start = block * block_columns;
      const float scale = scales.scales[block][vector][place.lane];
      const int zero = read_zero(weight, (first_column + start) / weight.group_size, place);
      NO_UNROLL for (int64_t column = start; column < start + block_columns; ++column) {
        const int32_t word = levels.words[column / kWordColumns][vector][place.lane];
        // The subtraction wraps, because a level's byte is signed on some paths and unsigned on others.
        const auto level = static_cast<int8_t>((word >> 8 * (column % kWordColumns) & 0xff) - level_bias(weight));
        y[first_column + column] = (level - zero) * level_step(weight) * scale;
      }
      if (has_offsets(weight.scaling)) {
        subtract_from_each(y + first_column + start, block_columns, scales.offsets[block][vector][place.lane]);
      }
    }
  }
}

void read_row(const Matrix& weight, int64_t row, float* y) {
  const RowPlace place{row};
  if (is_in_planes(weight)) return read_row_in_planes(weight, place, y);
  if (weight.bits != 0) return read_integer_row(weight, place, y);
  if (weight.scales) return read_fp8_row(weight, place, y);
  read_float_row(weight, place, y);
}

}  // namespace
}  // namespace qtool
