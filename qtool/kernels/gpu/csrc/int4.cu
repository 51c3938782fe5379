// y = x W' + bias + residual for int4 W, on sm_80 and later. The ideas are those of Marlin (Frantar et al.,
// 2024): weights stored as the tensor core wants them, conversion by bit patterns, a pipeline of asynchronous
// copies, and equal stripes of work. It is compiled for one TOKENS, BF16, ZEROS and GROUP.
#ifndef DEVICE
#include "device.h"
#endif
#include "layout.h"

using Half = unsigned short;

// Few tokens need many loads in flight, so a block's warps divide one strip's depth. Many tokens need to
// share their activations, so each warp takes a strip.
constexpr int kWarps = 4, kThreads = 32 * kWarps, kStages = 4;
constexpr int kRowWarps = TOKENS <= 16 ? 1 : TOKENS / 16, kDepthWarps = kWarps / kRowWarps;
constexpr int kRows = kRowWarps * kStrip, kBlocks = TOKENS <= 16 ? 4 : TOKENS == 32 ? 3 : 2;

constexpr unsigned kOne = BF16 ? 0x3f803f80 : 0x3c003c00, kMinus = 0x80008000;
constexpr unsigned kMagic = BF16 ? 0x43004300 : 0x64006400;  // 128 or 1024, whose last bit is worth 1

struct alignas(16) Words {
  unsigned at[4];
};

// Lanes read neighbouring Words, so no bank is asked twice.
struct Stage {
  Words codes[kWarps][64], scales[kWarps][8], zeros[kWarps][2], x[kDepthWarps][TOKENS * 4];
};

union Shared {
  Stage stages[kStages];
  float sums[kWarps][8][kStrip + 4];  // padded, so that the four tokens of a store meet different banks
  unsigned arrived;
};

struct Problem {
  const Half* x;
  const Words* codes;
  const Half* scales;
  const unsigned* zeros;
  const Half *bias, *residual;
  Half* y;
  int tokens, rows, columns;
};

struct Tile {
  int token, strip;  // the first of each
};

using Sums = float[TOKENS / 8][kTiles][4];

// One word as a lane's share of A. Each pair is (code - zero) * scale, rounded once.
DEVICE void dequantize(unsigned word, const unsigned (&minus_zero)[2], const unsigned (&scale)[2], unsigned (&a)[4]) {
  UNROLL for (int i = 0; i < 4; ++i) {
    const unsigned level = fma_pairs(mask_or(word >> 4 * i, 0x000f000f, kMagic), kOne, minus_zero[i % 2]);
    a[i] = fma_pairs(level, scale[i % 2], kMinus);
  }
}

// Past an edge the last strip or unit is read again, and x is zero.
DEVICE void fetch(const Problem& p, Tile tile, int step, Stage& stage) {
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32, units = p.columns / kUnit;
  const int strip = lesser(tile.strip + warp / kDepthWarps, (p.rows - 1) / kStrip);
  const int unit = lesser(step * kDepthWarps + warp % kDepthWarps, units - 1);
  const Words* codes = p.codes + (1ll * strip * units + unit) * 64;
  UNROLL for (int i = 0; i < 64; i += 32) copy_async(&stage.codes[warp][i + lane], codes + i + lane, true);
  const long long group = group_index(strip, unit * kUnit, p.columns, GROUP);
  if (lane < 8) copy_async(&stage.scales[warp][lane], p.scales + group + 8 * lane, true);
  if (ZEROS && lane < 2) copy_async(&stage.zeros[warp][lane], p.zeros + group / 8 + 4 * lane, true);
  UNROLL for (int turn = 0; turn < TOKENS * kDepthWarps * 4 / kThreads; ++turn) {
    const int i = turn * kThreads + threadIdx.x, token = i / (4 * kDepthWarps), piece = i % (4 * kDepthWarps);
    const int column = step * kDepthWarps * kUnit + 8 * piece;
    const bool real = tile.token + token < p.tokens && column < p.columns;
    const Half* from = p.x + (real ? 1ll * (tile.token + token) * p.columns + column : 0);
    copy_async(&stage.x[piece / 4][4 * token + piece % 4], from, real);
  }
}

DEVICE void multiply(const Stage& stage, Sums& sums) {
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  const Words codes[2] = {stage.codes[warp][lane], stage.codes[warp][32 + lane]}, scales = stage.scales[warp][lane / 4];
  const unsigned zeros = ZEROS ? stage.zeros[warp][lane / 16].at[lane / 4 % 4] : 0x88888888;
  Words x[TOKENS / 8];
  UNROLL for (int j = 0; j < TOKENS / 8; ++j) x[j] = stage.x[warp % kDepthWarps][32 * j + lane];
  UNROLL for (int tile = 0; tile < kTiles; ++tile) {
    unsigned scale[2], minus_zero[2], a[4];
    UNROLL for (int upper = 0; upper < 2; ++upper) {
      scale[upper] = (scales.at[tile] >> 16 * upper & 0xffff) * 0x10001;
      minus_zero[upper] = (zeros >> (8 * tile + 4 * upper) & 15) * 0x10001 + (kMagic | kMinus);
    }
    UNROLL for (int half = 0; half < 2; ++half) {
      dequantize(codes[half].at[tile], minus_zero, scale, a);
      UNROLL for (int j = 0; j < TOKENS / 8; ++j) mma(sums[j][tile], a, x[j].at[2 * half], x[j].at[2 * half + 1]);
    }
  }
}

// Three steps are always on their way while one is multiplied.
DEVICE void accumulate(const Problem& p, Tile tile, int first, int count, Shared& shared, Sums& sums) {
  UNROLL for (int i = 0; i < kStages - 1; ++i) {
    if (i < count) fetch(p, tile, first + i, shared.stages[i]);
    commit_copies();
  }
  for (unsigned i = 0; i < static_cast<unsigned>(count); ++i) {
    wait_for_copies<kStages - 2>();
    __syncthreads();  // this stage is whole, and the last one is free
    const int ahead = i + kStages - 1;
    if (ahead < count) fetch(p, tile, first + ahead, shared.stages[(i + kStages - 1) % kStages]);
    commit_copies();
    multiply(shared.stages[i % kStages], sums);
  }
}

// Element `index` of a tile, which is [token][row].
DEVICE void write(const Problem& p, Tile tile, int index, float value) {
  const int token = tile.token + index / kRows, row = tile.strip * kStrip + index % kRows;
  if (token >= p.tokens || row >= p.rows) return;
  const long long at = 1ll * token * p.rows + row;
  if (p.bias) value += widen(p.bias[row]);
  if (p.residual) value += widen(p.residual[at]);
  p.y[at] = narrow(value);
}

// Adds up the warps' sums, eight tokens at a time, into the output or else into `part`.
DEVICE void gather(const Problem& p, Tile tile, const Sums& sums, Shared& shared, float* part) {
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  UNROLL for (int j = 0; j < TOKENS / 8; ++j) {
    __syncthreads();
    UNROLL for (int t = 0; t < kTiles; ++t) UNROLL for (int i = 0; i < 4; ++i) {
      shared.sums[warp][result_token(lane, i)][result_row(lane, t, i)] = sums[j][t][i];
    }
    __syncthreads();
    for (int i = threadIdx.x; i < lesser(8, p.tokens - tile.token - 8 * j) * kRows; i += kThreads) {
      float total = 0;
      UNROLL for (int d = 0; d < kDepthWarps; ++d) {
        total += shared.sums[i % kRows / kStrip * kDepthWarps + d][i / kRows][i % kStrip];
      }
      part ? void(part[8 * j * kRows + i] = total) : write(p, tile, 8 * j * kRows + i, total);
    }
  }
  __syncthreads();
}

// A block shares at most the tile that it begins in and the one that it ends in, so it has two parts.
DEVICE float* part_of(float* parts, int block, int first) {
  return parts + (2ll * block + (block == first)) * TOKENS * kRows;
}

// The last of a tile's blocks to arrive adds all their parts, in order. So none waits for another, and
// every run gives the same bits. The counter wraps to zero, ready for the next launch.
DEVICE void settle(const Problem& p, Tile tile, int first, int last, float* parts, unsigned* counters, Shared& shared) {
  if (threadIdx.x == 0) {
    __threadfence();  // after the barrier, this publishes the whole block's part
    shared.arrived = atomicInc(counters + first, last - first);
    __threadfence();
  }
  __syncthreads();
  const bool final = shared.arrived == static_cast<unsigned>(last - first);
  __syncthreads();
  for (int i = threadIdx.x; final && i < lesser(TOKENS, p.tokens - tile.token) * kRows; i += kThreads) {
    float total = 0;
    for (int block = first; block <= last; ++block) total += __ldcg(part_of(parts, block, first) + i);
    write(p, tile, i, total);
  }
}

KERNEL(kThreads, kBlocks)
void int4_matmul(const Half* x, const Words* codes, const Half* scales, const unsigned* zeros, const Half* bias,
                 const Half* residual, Half* y, float* parts, unsigned* counters, int tokens, int rows, int columns) {
  __shared__ Shared shared;
  const Problem p{x, codes, scales, zeros, bias, residual, y, tokens, rows, columns};
  const int depth = ceil_div(columns, kDepthWarps * kUnit), token_tiles = ceil_div(tokens, TOKENS);
  const Stripes stripes{1ll * depth * token_tiles * ceil_div(rows, kRows), gridDim.x};
  const long long end = stripes.begin(blockIdx.x + 1);
  for (long long step = stripes.begin(blockIdx.x); step < end;) {
    const int index = step / depth, done = step - 1ll * index * depth;
    const int count = end - step < depth - done ? end - step : depth - done;
    const Tile tile{index % token_tiles * TOKENS, index / token_tiles * kRowWarps};
    Sums sums = {};
    accumulate(p, tile, done, count, shared, sums);
    const int first = stripes.owner(step - done), last = stripes.owner(step - done + depth - 1);
    gather(p, tile, sums, shared, first == last ? nullptr : part_of(parts, blockIdx.x, first));
    if (first != last) settle(p, tile, first, last, parts, counters, shared);
    step += count;
  }
}

// Rows of the weight, for an embedding that shares the head's packing.
KERNEL(kThreads, 1)
void int4_rows(const long long* ids, const unsigned* codes, const Half* scales, const unsigned* zeros, Half* y, int rows,
               int columns) {
  const int column = blockIdx.y * kThreads + threadIdx.x;
  const long long id = ids[blockIdx.x];
  if (column >= columns) return;
  const int row = id < 0 ? 0 : id < rows ? id : rows - 1;
  const auto nibble = [](const unsigned* words, long long at) { return static_cast<int>(words[at / 8] >> at % 8 * 4 & 15); };
  const long long group = group_index(row / kStrip, column, columns, GROUP) + scale_offset(row);
  const int level = nibble(codes, code_index(row, column, columns)) - (ZEROS ? nibble(zeros, group) : 8);
  y[1ll * blockIdx.x * columns + column] = narrow(level * widen(scales[group]));
}
