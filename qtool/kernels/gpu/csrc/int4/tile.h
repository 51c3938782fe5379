// How a product is divided among a block's warps, and what they keep in shared memory.
//
// A tile is the part of y that a block computes at once. A step multiplies the next few slabs of its columns.
// Many tokens need to share their activations, so the warps take different strips. Few tokens need many small
// tiles and many loads in flight, so the warps take different slabs, and add their sums at the end.
// cuda_tiles.py chooses these macros:
//
//   TOKENS        a tile's tokens
//   ROW_WARPS     how many warps lie side by side along the rows; the others lie along the depth
//   WARP_STRIPS   the strips that a warp takes
//   WARP_SLABS    the slabs that a warp takes in each step
//   WARPGROUPS    whether the products are Hopper's wgmma
//   SHARED_BYTES  the block's shared memory, which is filled with as many stages as fit
//
// These say what happens around the product:
//
//   EXPERTS       whether the tokens are choices of an expert, which lie scattered in x and y
//   NORM          whether x passes an RMS norm first
//   GATE          a `Gate`
//   FLOAT_OUTPUT  whether y is float32, as logits are
//   WHOLE_QUADS   whether the four rows of every lane can be read and written at once
//   DEPENDENT     whether the launch starts before the one before it has ended
#pragma once

#include "layout.h"

enum Gate { kNoGate, kSwiglu, kGeglu };

constexpr int kWarps = 8;
constexpr int kThreads = kWarpSize * kWarps;
constexpr int kDepthWarps = kWarps / ROW_WARPS;
constexpr int kTileStrips = ROW_WARPS * WARP_STRIPS;
constexpr int kStepSlabs = kDepthWarps * WARP_SLABS;
constexpr int kWarpPieces = WARP_SLABS * WARP_STRIPS;
constexpr int kShortStep = 16;
constexpr int kMmaTokens = 8;
constexpr int kTokenGroups = (TOKENS + kMmaTokens - 1) / kMmaTokens;
constexpr int kInputVectors = kSlabColumns / kHalvesPerVector;  // One token has this many in a slab.
constexpr int kChunkVectors = kChunkColumns / kHalvesPerVector;

// A short step leaves half of the registers to the next launch, which can then fetch its first weights meanwhile.
constexpr int kBlocksPerMultiprocessor = TOKENS <= 32 ? 2 : 1;

// A span is a run of columns that is sure to lie in one slab and in one group.
constexpr int kSpanColumns = GROUP_SIZE % 64 == 0 ? 64 : GROUP_SIZE % 32 == 0 ? 32 : 16;
constexpr int kSpans = kSlabColumns / kSpanColumns;
constexpr int kRecords = SCALE_TYPE == kSixBitScales ? 1 : kSpans;  // A piece is fetched with this many.
constexpr int kScaleVectors = kRecordBytes / sizeof(Vector);
constexpr int kSuperScaleVectors = kStripRows / kHalvesPerVector;

// These are the float32 results of a lane's four rows, for one token.
struct alignas(16) FourFloats {
  float rows[kLaneRows];
};

// A lane has the results of two tokens in each group of eight.
constexpr int kLaneTokens = 2 * kTokenGroups;
constexpr int kLaneResults = WARP_STRIPS * kLaneTokens;
using Results = FourFloats[kLaneResults];

// Returns how far one of a lane's tokens lies from its first, which is token 2 * lane_in_quad of the tile.
DEVICE int token_offset(int index) { return index / 2 * kMmaTokens + index % 2; }

struct Operands {
  Vector x[kStepSlabs][TOKENS][kInputVectors];  // See `swizzled`.
  Vector codes[kWarps][kWarpPieces][kChunks][kWarpSize];
  Vector scales[kWarps][kWarpPieces][kRecords][kScaleVectors];
  Vector zeros[HAS_ZEROS ? kWarps : 1][kWarpPieces][kSpans];
  Vector super_scales[SCALE_TYPE == kSixBitScales ? kWarps : 1][kWarpPieces][kSuperScaleVectors];
  Vector gains[NORM ? kStepSlabs : 1][kInputVectors];
};

// A stage holds one step's operands. After a tile's last step, the warps add their sums in that step's stage.
union alignas(WARPGROUPS ? 1024 : 128) Stage {
  Operands operands;
  FourFloats handed_over[kDepthWarps > 1 ? kWarps - ROW_WARPS : 1][kDepthWarps > 1 ? kLaneResults : 1][kWarpSize];
};

// These are what a block knows beside its operands.
struct Notes {
  float squares[kWarps][NORM ? TOKENS : 1];
  unsigned norm_powers[NORM ? TOKENS : 1];
  float norm_factors[NORM ? TOKENS : 1];
  int input_rows[EXPERTS ? TOKENS : 1];
  int output_rows[EXPERTS ? TOKENS : 1];
  int expert;
  int first_choice;
  int choices;
  unsigned earlier_arrivals;
};

constexpr int kMostStages = 8;
constexpr int kFittingStages = (SHARED_BYTES - sizeof(Notes)) / sizeof(Stage);
constexpr int kStages = kFittingStages < kMostStages ? kFittingStages : kMostStages;

// This many steps are on their way while one is multiplied. Warpgroups may still be reading the step before it.
constexpr int kStepsAhead = kStages - (WARPGROUPS ? 2 : 1);
static_assert(kStepsAhead >= 2, "The shared memory is too small to hide the latency of the loads.");

struct SharedMemory {
  Stage stages[kStages];
  Notes notes;
};
static_assert(sizeof(SharedMemory) <= SHARED_BYTES);

struct Problem {
  Matrix w;
  const Half* x;
  const Half* gains;
  const Half* bias;
  const Half* residual;
  void* y;
  int tokens;
  float eps;

  DEVICE int steps_per_tile() const { return ceil_div(w.slabs(), kStepSlabs); }
  DEVICE int token_tiles() const { return ceil_div(tokens, TOKENS); }
  DEVICE int tiles() const { return token_tiles() * ceil_div(w.strips(), kTileStrips); }
};

// This is one step of one tile. Consecutive tiles have the same rows, so that their weights come from the L2 cache.
struct Place {
  int first_token;
  int first_strip;
  int step;

  DEVICE static Place of(const Problem& problem, int step_of_all) {
    const int tile = step_of_all / problem.steps_per_tile();
    const int token_tiles = problem.token_tiles();
    return {tile % token_tiles * TOKENS, tile / token_tiles * kTileStrips, step_of_all % problem.steps_per_tile()};
  }

  DEVICE void next_tile(const Problem& problem) {
    step = 0;
    first_token += TOKENS;
    if (first_token < problem.tokens) return;
    first_token = 0;
    first_strip += kTileStrips;
  }
};

DEVICE unsigned this_lane() { return threadIdx.x % kWarpSize; }
DEVICE int this_quad() { return this_lane() / 4; }
DEVICE unsigned this_warp() { return threadIdx.x / kWarpSize; }
DEVICE int this_depth() { return kDepthWarps == 1 ? 0 : this_warp() / ROW_WARPS; }

// These give the strip of the tile, and the slab of the step, of one of this warp's pieces. A warp takes every
// `kDepthWarps`-th slab whatever a step's length, so tiles with as many such warps add in the same order.
DEVICE int strip_of_piece(int piece) { return this_warp() % ROW_WARPS * WARP_STRIPS + piece % WARP_STRIPS; }
DEVICE int slab_of_piece(int piece) { return piece / WARP_STRIPS * kDepthWarps + this_depth(); }

// Returns where a token's vector lies among its eight. The same vector of eight tokens is then in different banks.
DEVICE int swizzled(int vector, unsigned token) { return vector ^ (token % 8); }
