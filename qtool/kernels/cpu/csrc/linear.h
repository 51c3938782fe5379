// Linears on packed weights, which are widened only in registers. This file prepares the input, and chooses the tiles
// for the weight's type and the number of tokens. tile_schedule.h shares those tiles among threads and stores their
// sums, and tiles.h has their arithmetic. To follow a call, start from `linear` at the end.
#pragma once

#include "loops.h"
#include "pointwise.h"
#include "rounding.h"
#include "scratch.h"
#include "tile_schedule.h"
#include "tiles.h"

namespace qtool {
namespace {

// An integer product rounds its input in blocks (see InputBlock in rounding.h), each of which lies within one group.
// A block has kBlockColumns columns, or kShortBlockColumns if kBlockColumns does not divide the group size.
constexpr int kBlockColumns = 32;
constexpr int kShortBlockColumns = kPackColumns;

// A token after the norm, and after the rounding that its scheme asks for.
struct PreparedToken {
  const float* x;
  float grid_scale;  // This is the scale of the integer grid on which the token lies, or 0.
};

// The result lies in `buffer`, unless there was nothing to do.
PreparedToken prepare_token(const Linear& op, int64_t token, float* buffer) {
  const float* x = op.x + token * op.weight.columns;
  if (op.norm_weight) {
    rms_norm_of_one(x, op.norm_weight, op.eps, op.weight.columns, buffer);
    x = buffer;
  }
  if (op.rounding == Rounding::none) return {x, 0};
  return {buffer, round_token(op.rounding, op.input_scale, x, op.weight.columns, buffer)};
}

// `x` is the prepared input, which takes the place of op.x.
template <Float Type, int Tokens, int Panels>
void float_product(const Linear& op, const float* x) {
  const int64_t columns = op.weight.columns;
  const auto compute_tile = [&](int64_t first_token, const int64_t(&panels)[Panels], auto& result) NOINLINE {
    const float* inputs[Tokens];
    const uint8_t* weights[Panels];
    UNROLL for (int token = 0; token < Tokens; ++token) {
      inputs[token] = x + minimum(first_token + token, op.tokens - 1) * columns;
    }
    UNROLL for (int panel = 0; panel < Panels; ++panel) {
      weights[panel] = op.weight.data + panels[panel] * columns * kPanel * size_of(Type);
    }
    // Local sums stay in registers. `result` would not, since for all the compiler knows it overlaps the weights.
    F32 sums[Tokens][Panels * kVectorsPerPanel];
    float_tile<Type>(inputs, weights, columns, sums);
    UNROLL for (int vector = 0; vector < Panels * kVectorsPerPanel; ++vector) {
      F32 scales = splat(1.f);
      if (Type == Float::e4m3) {
        const int64_t row = panels[panel_of(vector)] * kPanel + first_row_of(vector);
        scales = load_float(op.weight.type, op.weight.scales, row) * kE4M3ToF16Ratio;
      }
      UNROLL for (int token = 0; token < Tokens; ++token) result[token][vector] = sums[token][vector] * scales;
    }
  };
  for_each_tile<Tokens, Panels>(op, columns * size_of(Float::f32), compute_tile);
}

template <Float Type>
void float_linear(const Linear& op) {
  const int64_t columns = op.weight.columns;
  const float* x = op.x;
  if (op.norm_weight || op.rounding != Rounding::none) {
    auto* prepared = static_cast<float*>(scratch(Buffer::shared, op.tokens * columns * sizeof(float)));
    parallel_for_items(op.tokens, columns, [&](int64_t token) {
      prepare_token(op, token, prepared + token * columns);
    });
    x = prepared;
  }
  if (op.tokens == 1) {
    float_product<Type, /*Tokens=*/1, /*Panels=*/kPrefetchStreams>(op, x);
  } else {
    float_product<Type, kFloatTile.tokens, kFloatTile.panels>(op, x);
  }
}

// Returns the prepared input, rounded into `blocks` blocks for each token. They lie as [tiles][blocks][Tokens], so that
// a tile reads all its tokens as one stream. The last tile is filled up with copies of the last token.
template <int Bits, int Columns, int Tokens>
const InputBlock<Bits, Columns>* round_into_blocks(const Linear& op, int64_t blocks) {
  using Block = InputBlock<Bits, Columns>;
  const Matrix& weight = op.weight;
  const int64_t tiles = ceil_div(op.tokens, Tokens);
  auto* inputs = static_cast<Block*>(scratch(Buffer::shared, tiles * blocks * Tokens * sizeof(Block)));
  parallel_for_items(tiles, Tokens * weight.columns, [&](int64_t tile) {
    auto* buffer = static_cast<float*>(scratch(Buffer::task, weight.columns * sizeof(float)));
    for (int token = 0; token < Tokens; ++token) {
      const PreparedToken prepared = prepare_token(op, minimum(tile * Tokens + token, op.tokens - 1), buffer);
      Block* block = inputs + tile * Tokens * blocks + token;
      for (int64_t group_start = 0; group_start < weight.columns; group_start += weight.group_size) {
        for (int64_t column = 0; column < weight.group_size; column += Columns) {
          // Only a short block can hang over the end of its group.
          const int64_t count =
              Columns == kBlockColumns ? kBlockColumns : minimum<int64_t>(Columns, weight.group_size - column);
          round_block(prepared.x + group_start + column, count, prepared.grid_scale, *block);
          block += Tokens;
        }
      }
    }
  });
  return inputs;
}

template <int Bits, int Columns, int Tokens, int Panels>
void integer_product(const Linear& op) {
  using Block = InputBlock<Bits, Columns>;
  const Matrix& weight = op.weight;
  const int64_t groups = weight.columns / weight.group_size;
  const int64_t blocks = groups * ceil_div(weight.group_size, Columns);
  const Block* inputs = round_into_blocks<Bits, Columns, Tokens>(op, blocks);
  const auto compute_tile = [&](int64_t first_token, const int64_t(&panels)[Panels], auto& result) NOINLINE {
    // Local sums stay in registers. `result` would not, since for all the compiler knows it overlaps the weights.
    F32 sums[Tokens][Panels * kVectorsPerPanel];
    integer_tile(inputs + first_token * blocks, weight, panels, sums);
    UNROLL for (int token = 0; token < Tokens; ++token) {
      UNROLL for (int vector = 0; vector < Panels * kVectorsPerPanel; ++vector) {
        result[token][vector] = sums[token][vector];
      }
    }
  };
  for_each_tile<Tokens, Panels>(op, blocks * sizeof(Block), compute_tile);
}

// Chooses the size of the input blocks, and the shape of the tiles.
template <int Bits>
void integer_linear(const Linear& op) {
  if (op.weight.group_size % kBlockColumns != 0) {
    // Such groups are rare, so they get small tiles, which compile quickly.
    if (op.tokens == 1) return integer_product<Bits, kShortBlockColumns, /*Tokens=*/1, /*Panels=*/1>(op);
    return integer_product<Bits, kShortBlockColumns, /*Tokens=*/2, /*Panels=*/1>(op);
  }
  const bool wide_tiles_leave_threads_idle = op.weight.rows < kPanel * kPrefetchStreams * thread_count();
  if (op.tokens == 1) {
    if (wide_tiles_leave_threads_idle) return integer_product<Bits, kBlockColumns, /*Tokens=*/1, /*Panels=*/1>(op);
    return integer_product<Bits, kBlockColumns, /*Tokens=*/1, /*Panels=*/kPrefetchStreams>(op);
  }
  integer_product<Bits, kBlockColumns, kIntegerTile.tokens, kIntegerTile.panels>(op);
}

void linear(const Linear& op) {
  const Matrix& weight = op.weight;
  if (weight.bits != 0) return weight.bits == 4 ? integer_linear<4>(op) : integer_linear<8>(op);
  if (weight.scales) return float_linear<Float::e4m3>(op);
  if (weight.type == Float::f32) return float_linear<Float::f32>(op);
  if (weight.type == Float::f16) return float_linear<Float::f16>(op);
  float_linear<Float::bf16>(op);
}

}  // namespace
}  // namespace qtool
