// The int4 kernel's index arithmetic, which is plain C++.
//
// mma.m16n8k16 multiplies A [16 rows][16] by B [16][8 tokens]. Weights are A, so that few tokens waste little.
// A lane's share of A is four registers of two values: rows lane / 4 and lane / 4 + 8, and four columns.
// That is eight codes, or one word, and its nibbles are ordered so that one mask gives each register.
// Which columns those are is free if B agrees. Here a lane has eight neighbours, so its B is one 128-bit load.
//
//   codes   [strip][unit][half 2][lane 32][tile 4] words. A strip is 64 rows, in tiles of 16; a unit is 32
//           columns, and takes two products
//   scales  [strip][group][lane / 4][tile 4][upper 2]; `upper` is the row 8 further on
//   zeros   the same, as nibbles
#pragma once

constexpr int kStrip = 64, kUnit = 32, kTiles = 4;

DEVICE int ceil_div(int a, int b) { return (a + b - 1) / b; }
DEVICE int lesser(int a, int b) { return a < b ? a : b; }

// Where the code of a row and a column lies, in nibbles.
DEVICE long long code_index(int row, int column, int columns) {
  const int tile = row / 16 % kTiles, upper = row / 8 % 2, lane = row % 8 * 4 + column / 8 % 4;
  const int half = column / 4 % 2, pair = column / 2 % 2, element = column % 2;
  const long long unit = 1ll * (row / kStrip) * (columns / kUnit) + column / kUnit;
  return (((unit * 2 + half) * 32 + lane) * kTiles + tile) * 8 + 4 * element + 2 * pair + upper;
}

// Where a strip's 64 scales or zeros for a column begin. A `group` of 0 is the whole row.
DEVICE long long group_index(int strip, int column, int columns, int group) {
  return (group ? 1ll * strip * (columns / group) + column / group : strip) * kStrip;
}

DEVICE int scale_offset(int row) { return row % 8 * 8 + row / 16 % kTiles * 2 + row / 8 % 2; }

// Register i of a lane's result.
DEVICE int result_row(int lane, int tile, int i) { return 16 * tile + lane / 4 + i / 2 * 8; }
DEVICE int result_token(int lane, int i) { return lane % 4 * 2 + i % 2; }

// The steps of all tiles, end to end, are cut into one equal stripe for each block. So every multiprocessor
// has the same work whatever the shape, and few tiles are shared. There are no more blocks than steps.
struct Stripes {
  long long steps, blocks;

  DEVICE long long begin(int block) const { return steps * block / blocks; }
  DEVICE int owner(long long step) const { return ((step + 1) * blocks - 1) / steps; }
};
