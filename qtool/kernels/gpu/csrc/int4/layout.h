// Where a 4-bit weight's data lies. cuda_layout.py packs weights in this layout.
//
// The instruction mma.m16n8k16 multiplies A [16 rows][16 columns] by B [16 columns][8 tokens]. The weights are
// A, so that a batch of few tokens wastes little of it. A warp's 32 lanes form eight quads of four. A lane's
// share of A is four registers of two neighbouring columns: two pairs of one row, and the same two of an upper
// row. That is eight codes, or one word, whose nibbles are ordered so that each register takes few instructions.
//
// A strip is 32 rows, in two fragments of 16. Any rows will do for a fragment. Here a lane has four neighbouring
// ones, so that it reads their scales and writes their results at once. A slab is 64 columns, in two chunks. A
// chunk has two halves of one instruction each. A piece is one slab of one strip.
//
//   row    = 32 strip + 4 quad + 2 fragment + upper
//   column = 64 slab + 32 chunk + 16 half + 8 pair + 2 lane_in_quad + element
//   lane   = 4 quad + lane_in_quad
//
//   codes         [strip][slab][chunk 2][lane 32][half 2][fragment 2], as words
//   a word        [element 2][pair 2][upper 2], or with a table of levels, [pair 2][upper 2][element 2]
//   scales        [strip][group][row 32], as 16-bit floats or as bytes
//                 or for IQ4_XS, [strip][slab] of `SixBitScales`
//   zeros         in the order of the scales, as nibbles
//   super-scales  [strip][256 columns][row 32] as fp16 for IQ4_XS, and [row] as float32 for NVFP4
//
// Rows and columns are padded with zeros to whole pieces. These macros describe the weight:
//
//   BF16         whether the 16-bit floats are bf16, and not fp16
//   HAS_ZEROS    whether zero points are stored; a symmetric weight's is 8
//   GROUP_SIZE   the columns that share a scale, or 0 for the whole row
//   SCALE_TYPE   a `ScaleType`
//   LOWER_TABLE  the magnitudes of the eight negative levels, as bytes under 128 from the lowest up; 0 for int4
//   UPPER_TABLE  the same for the eight positive levels
#pragma once

#ifndef DEVICE
#include "device.h"
#endif

using Half = unsigned short;
using Offset = long long;  // A matrix may have more than 2^31 elements.
using Table = unsigned long long;

enum ScaleType {
  kFloatScales,   // int4 and IQ4_NL
  kSixBitScales,  // IQ4_XS, where each multiplies its super-scale
  kE4m3Scales,    // NVFP4, where each multiplies its row's super-scale
  kE8m0Scales,    // MXFP4
};

constexpr int kWarpSize = 32;
constexpr int kStripRows = 32;
constexpr int kLaneRows = 4;
constexpr int kFragments = 2;
constexpr int kSlabColumns = 64;
constexpr int kChunkColumns = 32;
constexpr int kChunks = kSlabColumns / kChunkColumns;
constexpr int kSuperGroupColumns = 256;
constexpr int kSymmetricZero = 8;
constexpr bool kHasTable = UPPER_TABLE != 0;

// These are a piece's scales in IQ4_XS, each plus 32. A quad has 48 bits, as [chunk 2][row 4], from the lowest up.
struct SixBitScales {
  unsigned low_bits[8];
  unsigned short high_bits[8];
};

// A record holds a strip's scales for this many columns, or for the whole row if that is 0.
constexpr int kRecordColumns = SCALE_TYPE == kSixBitScales ? kSlabColumns : GROUP_SIZE;
constexpr int kRecordBytes =
    SCALE_TYPE == kSixBitScales ? sizeof(SixBitScales) : kStripRows * (SCALE_TYPE == kFloatScales ? 2 : 1);

// The table of FP4 holds -2 times the levels, so that they are integers and the negative ones come first.
constexpr float kFp4Step = -0.5f;

// This is the most that a lane loads or copies in one instruction.
struct alignas(16) Vector {
  unsigned words[4];
};
constexpr int kHalvesPerVector = 8;
constexpr int kPieceVectors = kChunks * kWarpSize;

// These are the 16-bit floats of a lane's four rows. A word holds those of one fragment.
struct alignas(8) FourHalves {
  unsigned words[kFragments];
};

DEVICE int ceil_div(int dividend, int divisor) { return (dividend + divisor - 1) / divisor; }

template <class Number>
DEVICE Number minimum(Number a, Number b) {
  return a < b ? a : b;
}

struct Matrix {
  const Vector* codes;
  const char* scales;
  const char* zeros;
  const char* super_scales;
  int rows;
  int columns;

  DEVICE int strips() const { return ceil_div(rows, kStripRows); }
  DEVICE int slabs() const { return ceil_div(columns, kSlabColumns); }

  DEVICE const Vector* piece(int strip, int slab) const {
    return codes + Offset{strip * slabs() + slab} * kPieceVectors;
  }

  // Returns the index of the scales, and of the zeros, that a strip has for a column.
  DEVICE Offset record(int strip, unsigned column) const {
    if (kRecordColumns == 0) return strip;
    constexpr int kSize = kRecordColumns ? kRecordColumns : 1;
    return strip * ceil_div(slabs() * kSlabColumns, kSize) + static_cast<int>(column / kSize);
  }

  DEVICE const char* scales_of(int strip, int column) const { return scales + record(strip, column) * kRecordBytes; }
  DEVICE const char* zeros_of(int strip, int column) const { return zeros + record(strip, column) * (kStripRows / 2); }

  DEVICE const char* super_scales_of(int strip, unsigned column) const {
    if (SCALE_TYPE == kE4m3Scales) return super_scales + strip * (kStripRows * sizeof(float));
    const int index = strip * (columns / kSuperGroupColumns) + column / kSuperGroupColumns;
    return super_scales + index * (kStripRows * sizeof(Half));
  }

  // Returns one of several matrices of this shape, whose tensors lie one after another.
  DEVICE Matrix expert(int index) const {
    const int strip = index * strips();
    const char* its_zeros = HAS_ZEROS ? zeros_of(strip, 0) : nullptr;
    const char* its_super_scales = super_scales ? super_scales_of(strip, 0) : nullptr;
    return {piece(strip, 0), scales_of(strip, 0), its_zeros, its_super_scales, rows, columns};
  }
};
