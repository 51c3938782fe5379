// How a packed weight lies in memory. packing.py writes these layouts.
//
// A weight is a run of panels in each of its arrays, and the last panel is padded to 16 rows. A panel's `data` is:
//   float  [columns][16]
//   fp8    [columns][16] bytes
//   int4   [groups][packs per group][16][4] bytes. The low nibbles hold a pack's first 4 columns, and the high ones the
//          others. A nibble stands for itself less 8.
//   int8   [groups][packs per group][4][16][2] signed bytes. Two neighbouring columns of a row lie together.
//   planes [units][bits][16][4] bytes, for every other weight. The last unit is padded.
//
// Each group of int4 or int8 is padded to whole packs. But for its padding, a plane of 4 bits is int4's layout.
//
// A plane holds 4, 2 or 1 of the bits of each code, and a code's lowest bits lie in its first and widest plane. So 3
// bits are planes of 2 and 1, and 6 bits are planes of 4 and 2. A plane of n bits takes n cache lines [16][4] of a
// unit. Byte i of a row has column i in its lowest n bits, column i + 4 in the next n, and so on into the next line.
#pragma once

#include "basics.h"

namespace qtool {

constexpr int kPackColumns = 8;
constexpr int kUnitColumns = 32;
constexpr int kSuperColumns = 256;  // On a grid with two levels of scales, this many columns share the upper level.

// packing.py numbers the members of these two in the same order. The first says what level a code stands for.
enum class Levels {
  integer,  // It is the code less 2^(bits - 1). Beside offsets, it is the code itself.
  iq4,      // It is llama.cpp's table of 16 uneven integers.
  e2m1,     // It is the 4-bit float that has these bits.
};

// A weight is (level - zero) * scale - offset. This says what a panel's `scales` hold.
enum class Scaling {
  floats,              // scales [groups][16]. Only this kind may also have `zeros`.
  floats_and_offsets,  // scales [groups][16], and then offsets [groups][16]
  e4m3,                // float32 multipliers [16], and then E4M3 scales [groups][16]
  e8m0,                // exponents [groups][16], of which 127 stands for a scale of 1
  // The rest have these fields for each kSuperColumns. d multiplies the scales, and dmin the mins.
  signed_bytes,      // float16 d [16], and int8 scales [groups][16]
  bytes_and_mins,    // float16 d [16] and dmin [16], and uint8 scales [groups][16] and mins [groups][16]
  nibbles_and_mins,  // float16 d [16] and dmin [16], and bytes [groups][16] with the scale low and the min high
};

struct Matrix {
  const uint8_t* data;
  const uint8_t* scales;  // A float weight has none.
  const int8_t* zeros;    // [groups][16] for each panel, counted from the middle of the grid, or null
  Float type;             // This is the type of float scales and offsets, or of the data if there are no scales.
  int bits;               // This is the width of a code, or 0 for float and fp8.
  Levels levels;
  Scaling scaling;
  int64_t rows;
  int64_t columns;
  int64_t group_size;
};

static constexpr bool has_float_scales(Scaling scaling) {
  return scaling == Scaling::floats || scaling == Scaling::floats_and_offsets;
}

static constexpr bool has_mins(Scaling scaling) {
  return scaling == Scaling::bytes_and_mins || scaling == Scaling::nibbles_and_mins;
}

static constexpr bool has_two_levels(Scaling scaling) { return scaling == Scaling::signed_bytes || has_mins(scaling); }

static constexpr bool has_offsets(Scaling scaling) {
  return scaling == Scaling::floats_and_offsets || has_mins(scaling);
}

static constexpr bool is_in_planes(const Matrix& weight) {
  const bool is_int4_or_int8 = weight.levels == Levels::integer && (weight.bits == 4 || weight.bits == 8);
  return weight.bits != 0 && !(is_int4_or_int8 && has_float_scales(weight.scaling));
}

// Returns the bytes of one panel's `data`.
static constexpr int64_t panel_data_bytes(const Matrix& weight) {
  if (weight.bits == 0) return weight.columns * kPanel * size_of(weight.scales ? Float::e4m3 : weight.type);
  const int64_t padded_columns = is_in_planes(weight)
                                     ? round_up(weight.columns, kUnitColumns)
                                     : weight.columns / weight.group_size * round_up(weight.group_size, kPackColumns);
  return padded_columns * kPanel * weight.bits / 8;
}

// Returns the bytes of one panel's scales for kSuperColumns, which have this many groups.
static constexpr int64_t super_block_bytes(Scaling scaling, int64_t groups) {
  const int64_t float_fields = has_mins(scaling) ? 2 : 1;
  const int64_t byte_fields = scaling == Scaling::bytes_and_mins ? 2 : 1;
  return (float_fields * size_of(Float::f16) + byte_fields * groups) * kPanel;
}

// Returns the bytes of one panel's `scales`, where a row has this many groups.
static constexpr int64_t panel_scale_bytes(const Matrix& weight, int64_t groups) {
  if (weight.scaling == Scaling::floats) return groups * kPanel * size_of(weight.type);
  if (weight.scaling == Scaling::floats_and_offsets) return 2 * groups * kPanel * size_of(weight.type);
  if (weight.scaling == Scaling::e4m3) return (size_of(Float::f32) + groups) * kPanel;
  if (weight.scaling == Scaling::e8m0) return groups * kPanel;
  return weight.columns / kSuperColumns * super_block_bytes(weight.scaling, kSuperColumns / weight.group_size);
}

}  // namespace qtool
