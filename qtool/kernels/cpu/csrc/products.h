// How each type of weight is multiplied. A `Product` says in what form a token reaches the tiles, and computes a tile:
//
//   Input                 A prepared token is `inputs_per_token` of these.
//   kInterleavesTokens    If this is set, a tile's inputs lie as [inputs][tokens], so that it reads them as one stream.
//                         Otherwise they lie as [tokens][inputs].
//   prepare               Writes one token's inputs, `stride` apart. It may use Buffer::task.
//   kTile, kLonePanels    These are the shape of a tile of several tokens, and the most panels in a tile of one.
//   tile                  Computes the sums of one tile, whose first token is `first_token` of `inputs`.
#pragma once

#include "loops.h"
#include "pointwise.h"
#include "rounding.h"
#include "scratch.h"
#include "tiles.h"

namespace qtool {
namespace {

// An integer product rounds its input in blocks (see InputBlock in rounding.h), each of which lies within one group.
// A block has kBlockColumns columns, or kShortBlockColumns if kBlockColumns does not divide the group size.
constexpr int kBlockColumns = 32;
constexpr int kShortBlockColumns = kPackColumns;

template <int Tokens, int Panels>
using TileSums = F32[Tokens][Panels * kVectorsPerPanel];

// A token after the norm, and after the rounding that its scheme asks for.
struct SchemeToken {
  const float* x;
  float grid_scale;  // This is the scale of the integer grid on which the token lies, or 0.
};

// The result lies in `buffer`, unless there was nothing to do.
SchemeToken normalize_and_round(const Linear& op, int64_t token, float* buffer) {
  const float* x = op.x + token * op.weight.columns;
  if (op.norm_weight) {
    rms_norm_of_one(x, op.norm_weight, op.eps, op.weight.columns, buffer);
    x = buffer;
  }
  if (op.rounding == Rounding::none) return {x, 0};
  return {buffer, round_token(op.rounding, op.input_scale, x, op.weight.columns, buffer)};
}

template <Float Type>
struct FloatProduct {
  using Input = float;
  static constexpr bool kInterleavesTokens = false;
  static constexpr TileShape kTile = kFloatTile;
  static constexpr int kLonePanels = kPrefetchStreams;

  static int64_t inputs_per_token(const Matrix& weight) { return weight.columns; }

  static void prepare(const Linear& op, int64_t token, float* inputs, int64_t /*stride*/) {
    const float* x = normalize_and_round(op, token, inputs).x;
    if (x != inputs) memcpy(inputs, x, op.weight.columns * sizeof(float));
  }

  template <int Tokens, int Panels>
  NOINLINE static void tile(const Linear& op, const float* x, int64_t first_token, const int64_t (&panels)[Panels],
                            TileSums<Tokens, Panels>& result) {
    const int64_t columns = op.weight.columns;
    const float* inputs[Tokens];
    const uint8_t* weights[Panels];
    UNROLL for (int token = 0; token < Tokens; ++token) {
      inputs[token] = x + minimum(first_token + token, op.tokens - 1) * columns;
    }
    UNROLL for (int panel = 0; panel < Panels; ++panel) {
      weights[panel] = op.weight.data + panels[panel] * columns * kPanel * size_of(Type);
    }
    // Local sums stay in registers. `result` would not, since for all the compiler knows it overlaps the weights.
    TileSums<Tokens, Panels> sums;
    float_tile<Type>(inputs, weights, columns, sums);
    UNROLL for (int vector = 0; vector < Panels * kVectorsPerPanel; ++vector) {
      F32 scales = splat(1.f);
      if (Type == Float::e4m3) {
        const int64_t row = panels[panel_of(vector)] * kPanel + first_row_of(vector);
        scales = load_float(op.weight.type, op.weight.scales, row) * kE4M3ToF16Ratio;
      }
      UNROLL for (int token = 0; token < Tokens; ++token) result[token][vector] = sums[token][vector] * scales;
    }
  }
};

template <int Bits, int Columns>
struct IntegerProduct {
  using Input = InputBlock<Bits, Columns>;
  static constexpr bool kInterleavesTokens = true;
  // Groups that need short blocks are rare, so they get small tiles, which compile quickly.
  static constexpr TileShape kTile = Columns == kBlockColumns ? kIntegerTile : TileShape{.tokens = 2, .panels = 1};
  static constexpr int kLonePanels = Columns == kBlockColumns ? kPrefetchStreams : 1;

  static int64_t inputs_per_token(const Matrix& weight) {
    return weight.columns / weight.group_size * ceil_div(weight.group_size, Columns);
  }

  NOINLINE static void prepare(const Linear& op, int64_t token, Input* block, int64_t stride) {
    const int64_t columns = op.weight.columns;
    const int64_t group_size = op.weight.group_size;
    const SchemeToken rounded = normalize_and_round(op, token, scratch_floats(Buffer::task, columns));
    for (int64_t group_start = 0; group_start < columns; group_start += group_size) {
      for (int64_t column = 0; column < group_size; column += Columns) {
        // Only a short block can hang over the end of its group.
        const int64_t count = Columns == kBlockColumns ? kBlockColumns : minimum<int64_t>(Columns, group_size - column);
        round_block(rounded.x + group_start + column, count, rounded.grid_scale, *block);
        block += stride;
      }
    }
  }

  template <int Tokens, int Panels>
  NOINLINE static void tile(const Linear& op, const Input* inputs, int64_t first_token, const int64_t (&panels)[Panels],
                            TileSums<Tokens, Panels>& result) {
    // Local sums stay in registers. `result` would not, since for all the compiler knows it overlaps the weights.
    TileSums<Tokens, Panels> sums;
    integer_tile(inputs + first_token * inputs_per_token(op.weight), op.weight, panels, sums);
    UNROLL for (int token = 0; token < Tokens; ++token) {
      UNROLL for (int vector = 0; vector < Panels * kVectorsPerPanel; ++vector) {
        result[token][vector] = sums[token][vector];
      }
    }
  }
};

// Calls body(Constant<tokens>{}, Constant<panels>{}), with the shape of the tiles for a product of this many tokens.
template <class Product, class Body>
INLINE void with_tile_shape(int64_t tokens, const Body& body) {
  if (tokens > 1) return body(Constant<Product::kTile.tokens>{}, Constant<Product::kTile.panels>{});
  if constexpr (kHasTwoStreamTiles && Product::kLonePanels > 2) {
    if (cpu_prefers_two_streams()) return body(Constant<1>{}, Constant<2>{});
  }
  body(Constant<1>{}, Constant<Product::kLonePanels>{});
}

// Calls body(Product{}), for the Product that multiplies by this weight.
template <class Body>
INLINE auto with_product(const Matrix& weight, const Body& body) {
  const bool has_long_blocks = weight.group_size % kBlockColumns == 0;
  if (weight.bits == 4 && has_long_blocks) return body(IntegerProduct<4, kBlockColumns>{});
  if (weight.bits == 8 && has_long_blocks) return body(IntegerProduct<8, kBlockColumns>{});
  if (weight.bits == 4) return body(IntegerProduct<4, kShortBlockColumns>{});
  if (weight.bits == 8) return body(IntegerProduct<8, kShortBlockColumns>{});
  if (weight.scales) return body(FloatProduct<Float::e4m3>{});
  if (weight.type == Float::f32) return body(FloatProduct<Float::f32>{});
  if (weight.type == Float::f16) return body(FloatProduct<Float::f16>{});
  return body(FloatProduct<Float::bf16>{});
}

}  // namespace
}  // namespace qtool
