// Computes y = x W' + bias + residual for an int4 or IQ4_NL weight W, on sm_80 and later.
//
// The ideas are those of Marlin (Frantar et al., 2024): weights stored as the tensor core wants them,
// conversion by bit patterns, a pipeline of asynchronous copies, and equal stripes of work. layout.h defines
// strips, chunks, fragments and stripes. A tile is the part of y that a block computes at once, and a step
// multiplies the next few chunks of that tile's columns, one chunk of one strip in each warp.
//
// The file is compiled for one value of each of these macros:
//
//   TOKENS       a tile's tokens: 8, 16, 32 or 64
//   BF16         whether the 16-bit floats are bf16, and not fp16
//   HAS_ZEROS    whether zero points are stored; a symmetric weight's is 8
//   GROUP_SIZE   the columns that share a scale, or 0 for the whole row
//   LOWER_TABLE  the magnitudes of the eight negative levels, as bytes under 128 from the lowest up; 0 for int4
//   UPPER_TABLE  the same for the eight positive levels
#ifndef DEVICE
#include "device.h"
#endif
#include "layout.h"

using Half = unsigned short;

constexpr int kWarps = 4;
constexpr int kThreads = kWarpSize * kWarps;
constexpr int kStages = 4;

// Few tokens need many loads in flight, so a block's warps take different chunks of one strip. Many tokens
// need to share their activations, so the warps take the same chunk of different strips.
constexpr int kTileStrips = TOKENS <= 16 ? 1 : TOKENS / 16;
constexpr int kTileRows = kTileStrips * kStripRows;
constexpr int kStepChunks = kWarps / kTileStrips;
constexpr int kStepColumns = kStepChunks * kChunkColumns;

constexpr int kMmaTokens = 8;
constexpr int kTokenGroups = TOKENS / kMmaTokens;

// The sums of more tokens take more registers, so fewer blocks fit on a multiprocessor.
#if TOKENS <= 16
constexpr int kBlocksPerMultiprocessor = 4;
#elif TOKENS == 32
constexpr int kBlocksPerMultiprocessor = 3;
#else
constexpr int kBlocksPerMultiprocessor = 2;
#endif

// Each of these words holds the same 16-bit float twice. The magic number is 128 in bf16 and 1024 in fp16,
// whose last bit is worth 1. So setting its low four bits to a code gives the float `magic + code`.
constexpr unsigned kMagicPair = BF16 ? 0x43004300 : 0x64006400;
constexpr unsigned kOnePair = BF16 ? 0x3f803f80 : 0x3c003c00;
constexpr unsigned kSignPair = 0x80008000;  // As a number it is -0, which added to any float leaves it as it is.
constexpr unsigned kLowNibblePair = 0x000f000f;
constexpr unsigned kSymmetricZeros = 0x88888888;
constexpr unsigned kNibbleTops = 0x88888888;

using Table = unsigned long long;
constexpr bool kHasTable = UPPER_TABLE != 0;

// This is the most that a lane loads or copies in one instruction.
struct alignas(16) Vector {
  unsigned words[4];
};
constexpr int kHalvesPerVector = 8;
constexpr int kNibblesPerVector = 32;
constexpr int kCodeVectors = kStripRows * kChunkColumns / kNibblesPerVector;
constexpr int kScaleVectors = kStripRows / kHalvesPerVector;
constexpr int kZeroVectors = kStripRows / kNibblesPerVector;
constexpr int kInputVectors = kChunkColumns / kHalvesPerVector;  // One token has this many in a chunk.

// A stage holds one step's operands. Neighbouring lanes read neighbouring vectors, so no banks conflict.
struct Stage {
  Vector codes[kWarps][kCodeVectors];
  Vector scales[kWarps][kScaleVectors];
  Vector zeros[kWarps][kZeroVectors];
  Vector x[kStepChunks][TOKENS * kInputVectors];
};

// A tile's three phases follow one another, so they use the same memory.
union SharedMemory {
  Stage stages[kStages];
  // The padding sends the four tokens of one store to different banks.
  float warp_sums[kWarps][kMmaTokens][kStripRows + 4];
  unsigned earlier_arrivals;
};

struct Problem {
  const Half* x;
  const Vector* codes;
  const Half* scales;
  const unsigned* zeros;
  const Half* bias;
  const Half* residual;
  Half* y;
  int tokens;
  int rows;
  int columns;
};

struct Tile {
  int first_token;
  int first_strip;
};

// These are the blocks whose stripes hold some of one tile's steps.
struct Sharers {
  int first;
  int last;
};

using Accumulators = float[kTokenGroups][kFragments][4];

DEVICE unsigned twice(unsigned half) { return half * 0x10001; }

// Turns a word of codes into a lane's share of A, without the GPU's slow conversion from integers:
//
//   level  = (magic + code) * 1 - (magic + zero), which is exact
//   weight = level * scale, which is rounded once
//
// Registers 0 and 2 are of the lane's lower row, and 1 and 3 of its upper row.
DEVICE void dequantize(unsigned word, const unsigned (&minus_zero)[2], const unsigned (&scale)[2], unsigned (&a)[4]) {
  UNROLL for (int index = 0; index < 4; ++index) {
    const int upper = index % 2;
    const unsigned magic_plus_code = mask_or(word >> (4 * index), kLowNibblePair, kMagicPair);
    const unsigned level = fma_pairs(magic_plus_code, kOnePair, minus_zero[upper]);
    a[index] = fma_pairs(level, scale[upper], kSignPair);
  }
}

// Returns a constant that the compiler must keep in a register. It would otherwise move the constant there anew
// for each instruction that has two. A block has one dimension, so this adds 0.
DEVICE unsigned in_register(unsigned constant) { return constant + threadIdx.y; }

// Looks up four codes at once. A code of 8 or more finds 0, since no byte of a table has its top bit set.
DEVICE unsigned look_up(Table table, unsigned codes) {
  return permute_bytes(in_register(static_cast<unsigned>(table)), static_cast<unsigned>(table >> 32), codes);
}

// Does the same as `dequantize`, for levels that come from a table. Each code finds its magnitude in one half
// of the table, and 0 in the other. bf16 has room under its magic number for a magnitude, but not for a sign:
//
//   level = (magic + positive) - (magic + negative), which is exact
DEVICE void dequantize_by_table(unsigned word, const unsigned (&scale)[2], unsigned (&a)[4]) {
  UNROLL for (int pair = 0; pair < 2; ++pair) {
    const unsigned negatives = look_up(LOWER_TABLE, word >> (16 * pair));
    const unsigned positives = look_up(UPPER_TABLE, (word ^ kNibbleTops) >> (16 * pair));
    UNROLL for (int upper = 0; upper < 2; ++upper) {
      const unsigned under_magic = upper ? 0x5352 : 0x5150;  // Byte 5 is the magic number's high byte.
      const unsigned negative = permute_bytes(negatives, in_register(kMagicPair), under_magic);
      const unsigned positive = permute_bytes(positives, in_register(kMagicPair), under_magic);
      const unsigned level = fma_pairs(negative, kOnePair | kSignPair, positive);
      a[2 * pair + upper] = fma_pairs(level, scale[upper], kSignPair);
    }
  }
}

// Each warp starts to copy the weights that it will multiply. Past an edge of the matrix, it reads the last
// strip or chunk again and so needs no branch: extra rows are not stored, and extra columns meet zeros in x.
DEVICE void fetch_weights(const Problem& problem, Tile tile, int step, Stage& stage) {
  const int warp = threadIdx.x / kWarpSize;
  const int lane = threadIdx.x % kWarpSize;
  const int chunks = problem.columns / kChunkColumns;
  const int strip = minimum(tile.first_strip + warp / kStepChunks, (problem.rows - 1) / kStripRows);
  const int chunk = minimum(step * kStepChunks + warp % kStepChunks, chunks - 1);

  const Vector* codes = problem.codes + (Offset{strip} * chunks + chunk) * kCodeVectors;
  UNROLL for (int first = 0; first < kCodeVectors; first += kWarpSize) {
    copy_async(&stage.codes[warp][first + lane], codes + first + lane);
  }
  const Offset group = group_offset(strip, chunk * kChunkColumns, problem.columns, GROUP_SIZE);
  if (lane < kScaleVectors) {
    copy_async(&stage.scales[warp][lane], problem.scales + group + kHalvesPerVector * lane);
  }
  if (HAS_ZEROS && lane < kZeroVectors) {
    copy_async(&stage.zeros[warp][lane], problem.zeros + group / kNibblesPerWord + 4 * lane);
  }
}

// The whole block starts to copy a step's activations. Neighbouring threads read neighbouring addresses.
DEVICE void fetch_activations(const Problem& problem, Tile tile, int step, Stage& stage) {
  constexpr int kVectorsPerToken = kStepChunks * kInputVectors;
  UNROLL for (int pass = 0; pass < TOKENS * kVectorsPerToken / kThreads; ++pass) {
    const int index = pass * kThreads + threadIdx.x;
    const int token_in_tile = index / kVectorsPerToken;
    const int vector = index % kVectorsPerToken;
    const int token = tile.first_token + token_in_tile;
    const int column = step * kStepColumns + kHalvesPerVector * vector;
    const bool in_bounds = token < problem.tokens && column < problem.columns;
    const Half* source = problem.x + (in_bounds ? Offset{token} * problem.columns + column : 0);
    Vector* target = &stage.x[vector / kInputVectors][kInputVectors * token_in_tile + vector % kInputVectors];
    copy_async(target, source, in_bounds);
  }
}

DEVICE void fetch(const Problem& problem, Tile tile, int step, Stage& stage) {
  fetch_weights(problem, tile, step, stage);
  fetch_activations(problem, tile, step, stage);
}

// Each warp multiplies its chunk of its strip. A fragment is dequantized once, and used for all the tokens.
DEVICE void multiply(const Stage& stage, Accumulators& sums) {
  const int warp = threadIdx.x / kWarpSize;
  const int lane = threadIdx.x % kWarpSize;
  const int quad = lane / 4;
  const Vector codes[2] = {stage.codes[warp][lane], stage.codes[warp][kWarpSize + lane]};
  const Vector scales = stage.scales[warp][quad];
  const unsigned zeros = HAS_ZEROS ? stage.zeros[warp][quad / 4].words[quad % 4] : kSymmetricZeros;
  Vector x[kTokenGroups];
  UNROLL for (int group = 0; group < kTokenGroups; ++group) {
    x[group] = stage.x[warp % kStepChunks][kWarpSize * group + lane];
  }

  UNROLL for (int fragment = 0; fragment < kFragments; ++fragment) {
    unsigned scale[2];
    unsigned minus_zero[2];  // Each is the pair -(magic + zero).
    UNROLL for (int upper = 0; upper < 2; ++upper) {
      scale[upper] = twice((scales.words[fragment] >> (16 * upper)) & 0xffff);
      const unsigned zero = (zeros >> (8 * fragment + 4 * upper)) & 0xf;
      minus_zero[upper] = twice(zero) + (kMagicPair | kSignPair);
    }
    UNROLL for (int half = 0; half < 2; ++half) {
      unsigned a[4];
      if (kHasTable) {
        dequantize_by_table(codes[half].words[fragment], scale, a);
      } else {
        dequantize(codes[half].words[fragment], minus_zero, scale, a);
      }
      UNROLL for (int group = 0; group < kTokenGroups; ++group) {
        mma(sums[group][fragment], a, x[group].words[2 * half], x[group].words[2 * half + 1]);
      }
    }
  }
}

// Runs some of a tile's steps. To hide memory's latency, three are always on their way while one is multiplied.
// A group of copies is committed even when it is empty, so that `wait_for_copies` can count them.
DEVICE void accumulate(const Problem& problem, Tile tile, int first_step, int step_count, SharedMemory& shared,
                       Accumulators& sums) {
  UNROLL for (int step = 0; step < kStages - 1; ++step) {
    if (step < step_count) fetch(problem, tile, first_step + step, shared.stages[step]);
    commit_copies();
  }
  // The counter is unsigned so that `% kStages` compiles to a mask.
  for (unsigned step = 0; step < static_cast<unsigned>(step_count); ++step) {
    wait_for_copies<kStages - 2>();
    __syncthreads();  // After this, every thread's copies for this step have landed, and the last stage is free.
    const int ahead = step + kStages - 1;
    Stage& free_stage = shared.stages[(step + kStages - 1) % kStages];
    if (ahead < step_count) fetch(problem, tile, first_step + ahead, free_stage);
    commit_copies();
    multiply(shared.stages[step % kStages], sums);
  }
}

// Stores sum + bias + residual as element `index` of a tile, which is [token][row].
DEVICE void store_output(const Problem& problem, Tile tile, int index, float sum) {
  const int token = tile.first_token + index / kTileRows;
  const int row = tile.first_strip * kStripRows + index % kTileRows;
  if (token >= problem.tokens || row >= problem.rows) return;
  const Offset offset = Offset{token} * problem.rows + row;
  if (problem.bias) sum += to_float(problem.bias[row]);
  if (problem.residual) sum += to_float(problem.residual[offset]);
  problem.y[offset] = to_half(sum);
}

// Adds the sums of the warps that share a strip, into `partial`, or into the output if that is null. They pass
// through shared memory, eight tokens at a time, which also lets neighbouring threads store neighbouring rows.
DEVICE void reduce_warps(const Problem& problem, Tile tile, const Accumulators& sums, SharedMemory& shared,
                         float* partial) {
  const int warp = threadIdx.x / kWarpSize;
  const int lane = threadIdx.x % kWarpSize;
  UNROLL for (int group = 0; group < kTokenGroups; ++group) {
    __syncthreads();
    UNROLL for (int fragment = 0; fragment < kFragments; ++fragment) {
      UNROLL for (int index = 0; index < 4; ++index) {
        const int token = result_token(lane, index);
        const int row = result_row(lane, fragment, index);
        shared.warp_sums[warp][token][row] = sums[group][fragment][index];
      }
    }
    __syncthreads();

    const int tokens = minimum(kMmaTokens, problem.tokens - tile.first_token - kMmaTokens * group);
    for (int index = threadIdx.x; index < tokens * kTileRows; index += kThreads) {
      const int token = index / kTileRows;
      const int strip = index % kTileRows / kStripRows;
      const int row = index % kStripRows;
      float sum = 0;
      UNROLL for (int chunk = 0; chunk < kStepChunks; ++chunk) {
        sum += shared.warp_sums[strip * kStepChunks + chunk][token][row];
      }
      const int index_in_tile = kMmaTokens * group * kTileRows + index;
      if (partial) {
        partial[index_in_tile] = sum;
      } else {
        store_output(problem, tile, index_in_tile, sum);
      }
    }
  }
  __syncthreads();
}

// Returns where a block keeps its partial sums of a shared tile. `partials` is [block][2][token][row], since a
// block shares at most two tiles: one that an earlier block began, and one of which it is the first sharer.
DEVICE float* partial_of(float* partials, int block, Sharers sharers) {
  const int which = block == sharers.first ? 1 : 0;
  return partials + (Offset{2} * block + which) * TOKENS * kTileRows;
}

// The last of a tile's sharers to arrive adds all their partial sums, in order. So no block waits for another,
// and every run gives the same bits.
DEVICE void reduce_blocks(const Problem& problem, Tile tile, Sharers sharers, float* partials, unsigned* counters,
                          SharedMemory& shared) {
  const unsigned other_sharers = sharers.last - sharers.first;
  if (threadIdx.x == 0) {
    __threadfence();  // Coming after a barrier, this publishes the whole block's partial sums.
    // The last arrival wraps the counter to zero, ready for the next launch.
    shared.earlier_arrivals = atomicInc(counters + sharers.first, other_sharers);
    __threadfence();
  }
  __syncthreads();
  const bool is_last = shared.earlier_arrivals == other_sharers;
  __syncthreads();  // The next tile's copies will overwrite that count.
  if (!is_last) return;

  const int tokens = minimum(TOKENS, problem.tokens - tile.first_token);
  for (int index = threadIdx.x; index < tokens * kTileRows; index += kThreads) {
    float sum = 0;
    for (int block = sharers.first; block <= sharers.last; ++block) {
      // This load bypasses the L1 cache, which does not see other multiprocessors' writes.
      sum += __ldcg(partial_of(partials, block, sharers) + index);
    }
    store_output(problem, tile, index, sum);
  }
}

KERNEL(kThreads, kBlocksPerMultiprocessor)
void int4_matmul(const Half* x, const Vector* codes, const Half* scales, const unsigned* zeros, const Half* bias,
                 const Half* residual, Half* y, float* partials, unsigned* counters, int tokens, int rows,
                 int columns) {
  __shared__ SharedMemory shared;
  const Problem problem{x, codes, scales, zeros, bias, residual, y, tokens, rows, columns};
  const int steps_per_tile = ceil_div(columns, kStepColumns);
  const int token_tiles = ceil_div(tokens, TOKENS);
  const Stripes stripes{Offset{steps_per_tile} * token_tiles * ceil_div(rows, kTileRows), gridDim.x};

  const Offset end = stripes.first_step(blockIdx.x + 1);
  Offset step = stripes.first_step(blockIdx.x);
  while (step < end) {
    const int tile_index = step / steps_per_tile;
    const int step_in_tile = step - Offset{tile_index} * steps_per_tile;
    const int step_count = minimum<Offset>(end - step, steps_per_tile - step_in_tile);
    // Consecutive tiles have the same rows, so that their weights come from the L2 cache.
    const Tile tile{tile_index % token_tiles * TOKENS, tile_index / token_tiles * kTileStrips};

    Accumulators sums = {};
    accumulate(problem, tile, step_in_tile, step_count, shared, sums);

    const Offset tile_start = step - step_in_tile;
    const Sharers sharers{stripes.owner(tile_start), stripes.owner(tile_start + steps_per_tile - 1)};
    const bool is_shared = sharers.first != sharers.last;
    float* partial = is_shared ? partial_of(partials, blockIdx.x, sharers) : nullptr;
    reduce_warps(problem, tile, sums, shared, partial);
    if (is_shared) reduce_blocks(problem, tile, sharers, partials, counters, shared);
    step += step_count;
  }
}

DEVICE int read_nibble(const unsigned* words, Offset offset) {
  return (words[offset / kNibblesPerWord] >> (offset % kNibblesPerWord * 4)) & 0xf;
}

DEVICE int table_level(int code) {
  const Table table = code < 8 ? LOWER_TABLE : UPPER_TABLE;
  const int magnitude = (table >> (code % 8 * 8)) & 0xff;
  return code < 8 ? -magnitude : magnitude;
}

// Dequantizes the rows that `ids` name, for an embedding that shares the head's packing. Each thread takes one
// weight. An id that is out of range reads the nearest row.
KERNEL(kThreads, 1)
void int4_rows(const long long* ids, const unsigned* codes, const Half* scales, const unsigned* zeros, Half* y,
               int rows, int columns) {
  const Offset token = blockIdx.x;
  const int column = blockIdx.y * kThreads + threadIdx.x;
  if (column >= columns) return;
  const long long id = ids[token];
  const int row = id < 0 ? 0 : minimum<long long>(id, rows - 1);
  const Offset group = group_offset(row / kStripRows, column, columns, GROUP_SIZE) + offset_in_group(row);
  const int zero = HAS_ZEROS ? read_nibble(zeros, group) : 8;
  const int code = read_nibble(codes, code_offset(row, column, columns, kHasTable));
  const int level = kHasTable ? table_level(code) : code - zero;
  y[token * columns + column] = to_half(level * to_float(scales[group]));
}
