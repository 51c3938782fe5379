// Where the int4 kernel's data lies, and how its work is divided. cuda_kernel.py packs weights in this layout.
//
// The instruction mma.m16n8k16 multiplies A [16 rows][16 columns] by B [16 columns][8 tokens]. The weights are
// A, so that a batch of few tokens wastes little of it. A warp's 32 lanes form eight quads of four. A lane's
// share of A is four registers of two values: four columns of row `quad`, and the same four of row `quad + 8`.
// That is eight codes, or one word, and its nibbles are ordered so that one shift and mask gives each register.
// Any columns will do if B agrees. Here a lane has eight neighbouring ones, over two instructions, so that its
// share of B is one 128-bit load.
//
// A strip is 64 rows, in four fragments of 16. A chunk is 32 columns, in two halves of one instruction each.
//
//   row    = 64 strip + 16 fragment + 8 upper + quad
//   column = 32 chunk + 8 lane_in_quad + 4 half + 2 pair + element
//   lane   = 4 quad + lane_in_quad
//
//   codes   [strip][chunk][half 2][lane 32][fragment 4][element 2][pair 2][upper 2], as nibbles
//           or with a table of levels, [strip][chunk][half 2][lane 32][fragment 4][pair 2][upper 2][element 2]
//   scales  [strip][group][quad 8][fragment 4][upper 2], as 16-bit floats
//   zeros   in the order of the scales, as nibbles
#pragma once

constexpr int kWarpSize = 32;
constexpr int kStripRows = 64;
constexpr int kChunkColumns = 32;
constexpr int kFragments = kStripRows / 16;
constexpr int kNibblesPerWord = 8;

using Offset = long long;  // A matrix may have more than 2^31 elements.

DEVICE int ceil_div(int dividend, int divisor) { return (dividend + divisor - 1) / divisor; }

template <class Integer>
DEVICE Integer minimum(Integer a, Integer b) {
  return a < b ? a : b;
}

// Returns the offset of one weight's code, in nibbles.
DEVICE Offset code_offset(int row, int column, int columns, bool has_table) {
  const int strip = row / kStripRows;
  const int fragment = row / 16 % kFragments;
  const int upper = row / 8 % 2;
  const int quad = row % 8;
  const int lane = 4 * quad + column / 8 % 4;
  const int half = column / 4 % 2;
  const int pair = column / 2 % 2;
  const int element = column % 2;
  const Offset chunk = Offset{strip} * (columns / kChunkColumns) + column / kChunkColumns;
  const Offset word = ((chunk * 2 + half) * kWarpSize + lane) * kFragments + fragment;
  const int nibble = has_table ? 4 * pair + 2 * upper + element : 4 * element + 2 * pair + upper;
  return word * kNibblesPerWord + nibble;
}

// Returns the offset of a strip's 64 scales or zeros for a column. A `group_size` of 0 means the whole row.
DEVICE Offset group_offset(int strip, int column, int columns, int group_size) {
  if (group_size == 0) return Offset{strip} * kStripRows;
  return (Offset{strip} * (columns / group_size) + column / group_size) * kStripRows;
}

// Returns the place of a row's scale or zero among its strip's 64.
DEVICE int offset_in_group(int row) {
  const int fragment = row / 16 % kFragments;
  const int upper = row / 8 % 2;
  const int quad = row % 8;
  return (quad * kFragments + fragment) * 2 + upper;
}

// mma leaves four sums in each lane. These give the row of the strip, and the token, of the one at `index`.
DEVICE int result_row(int lane, int fragment, int index) { return 16 * fragment + lane / 4 + index / 2 * 8; }
DEVICE int result_token(int lane, int index) { return lane % 4 * 2 + index % 2; }

// The steps of all the tiles, laid end to end, are cut into one equal stripe for each block. So every
// multiprocessor has the same work whatever the shape, and few tiles are shared. No stripe is empty.
struct Stripes {
  Offset steps;
  Offset blocks;

  DEVICE Offset first_step(int block) const { return steps * block / blocks; }

  // Returns the last block whose first step is not after `step`.
  DEVICE int owner(Offset step) const { return ((step + 1) * blocks - 1) / steps; }
};
