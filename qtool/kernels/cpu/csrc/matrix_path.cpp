// The tiles of this architecture's matrix path (see matrix_tiles.h), which the macro QTOOL_PATH names. As for a weight
// in planes, a strip's levels and scales are expanded once, and then serve a whole band of tokens.
#include "byte_tiles.h"
#include "tiles.h"

#if defined(__x86_64__)
#include "amx_tile.h"
#else
#include "i8mm_tile.h"
#endif

namespace qtool {
namespace {

using NibbleInput = InputBlock<4, kUnitColumns>;
using PlaneInput = ByteInput<kUnitColumns>;

// Unpacks a strip, and takes `bias` off each level. In whole blocks, int4's layout is that of a plane of 4 bits. This
// also asks for the next strip's codes, which then arrive while the tiles work on this one.
NOINLINE void unpack_signed(const Matrix& weight, const Strip& strip, uint8_t bias, StripLevels& result) {
  typedef uint8_t U8 __attribute__((vector_size(sizeof(I32))));
  const auto ask_for_next_strip = [](const uint8_t* unit, int lines) INLINE_LAMBDA {
    const uint8_t* next = unit + kStripColumns / kUnitColumns * lines * kCacheLineBytes;
    UNROLL for (int line = 0; line < lines; ++line) prefetch_to_l2(next + line * kCacheLineBytes);
  };
  const auto make_signed = [&](I32* levels) INLINE_LAMBDA {
    UNROLL for (int word = 0; word < kUnitWords; ++word) levels[word] = (I32)((U8)levels[word] - bias);
    UNROLL for (int word = 0; word < kUnitWords; word += 2) arrange_words(levels[word], levels[word + 1]);
  };
  unpack_units(weight, strip, result, ask_for_next_strip, make_signed);
}

// The arguments of a MultiplyBand.
template <class Input>
struct Band {
  const Input* inputs;
  int64_t tiles;
  const int64_t* panels;
  F32* sums;

  Band(const void* prepared, int64_t tokens, const int64_t* weight_panels, float* result)
      : inputs(static_cast<const Input*>(prepared)),
        tiles(ceil_div(tokens, kMatrixTileTokens)),
        panels(weight_panels),
        sums(reinterpret_cast<F32*>(result)) {}
};

int64_t inputs_per_tile(const Matrix& weight) { return weight.columns / kUnitColumns * kMatrixTileTokens; }

template <bool HasOffsets, class Input>
void multiply_strips(const Matrix& weight, int bias, const Band<Input>& band) {
  const ScaleReader reader(weight);
  StripScales scales[kMatrixTilePanels];
  StripLevels levels[kMatrixTilePanels];
  MatrixStrip<Input> strips{
      .inputs_per_tile = inputs_per_tile(weight),
      .tiles = band.tiles,
      .levels = levels,
      .scales = scales,
  };
  memset(band.sums, 0, band.tiles * kMatrixTileTokens * kMatrixTileVectors * sizeof(F32));
  [[maybe_unused]] const MatrixUnit unit{};
  for (int64_t column = 0; column < weight.columns; column += kStripColumns) {
    NO_UNROLL for (int panel = 0; panel < kMatrixTilePanels; ++panel) {
      const Strip strip = strip_at(weight, band.panels[panel], column);
      reader.expand(strip, scales[panel]);
      unpack_signed(weight, strip, bias, levels[panel]);
      strips.blocks = strip.columns / kUnitColumns;
    }
    strips.inputs = band.inputs + column / kUnitColumns * kMatrixTileTokens;
    add_strip<HasOffsets>(strips, band.sums);
  }
}

// As in tiles.h, int4 counts from the middle of its grid, and its zeros or offsets come after all the blocks.
void multiply_nibbles(const Matrix& weight, const void* inputs, int64_t tokens, const int64_t* panels, float* sums) {
  const Band<NibbleInput> band(inputs, tokens, panels, sums);
  const bool is_iq4 = weight.levels == Levels::iq4;
  multiply_strips</*HasOffsets=*/false>(weight, is_iq4 ? kLargeDotBias : kInt4Middle, band);
  if (is_iq4 || !has_offsets_or_zeros(weight)) return;
  auto* const sums_of = reinterpret_cast<F32(*)[kMatrixTileTokens][kMatrixTileVectors]>(sums);
  for (int64_t tile = 0; tile < band.tiles; ++tile) {
    subtract_zero_points<4, kUnitColumns, kMatrixTileTokens, kMatrixTilePanels>(
        band.inputs + tile * inputs_per_tile(weight), weight, panels, sums_of[tile]);
  }
}

void multiply_planes(const Matrix& weight, const void* inputs, int64_t tokens, const int64_t* panels, float* sums) {
  const Band<PlaneInput> band(inputs, tokens, panels, sums);
  if (has_offsets_or_zeros(weight)) return multiply_strips</*HasOffsets=*/true>(weight, level_bias(weight), band);
  multiply_strips</*HasOffsets=*/false>(weight, level_bias(weight), band);
}

}  // namespace

const MatrixTiles matrix_tiles = {
    .name = QTOOL_PATH_NAME,
    .multiply_nibbles = multiply_nibbles,
    .multiply_planes = multiply_planes,
};

}  // namespace qtool
