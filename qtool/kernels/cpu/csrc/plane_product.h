// The `Product` (see product.h) of every weight in planes. It goes through the columns a strip at a time, in three
// steps that know nothing of each other: scaling.h expands the scales, unpacking.h the codes, and byte_tiles.h
// multiplies. So a grid adds code to only one of the first two, and a new tile serves every grid.
#pragma once

#include "byte_tiles.h"
#include "product.h"
#include "rounding.h"
#include "scheme_rounding.h"
#include "scratch.h"

namespace qtool {
namespace {

template <int Columns>
struct PlaneProduct {
  using Input = ByteInput<Columns>;
  static constexpr TileShape kTile = kIntegerTile;
  static constexpr int kLonePanels = kPrefetchStreams;
  static constexpr int kNarrowPanels = kPanelsInTurn;

  static int64_t inputs_per_token(const Matrix& weight) { return weight.columns / Columns; }

  static void prepare(const Linear& op, int64_t token, void* inputs, int64_t stride) {
    auto* block = static_cast<Input*>(inputs);
    const int64_t columns = op.weight.columns;
    const SchemeToken rounded = normalize_and_round(op, token, scratch_floats(Buffer::task, columns));
    const int bias = level_bias(op.weight);
    const float step = level_step(op.weight);
    // Each of E2M1's magnitudes is a whole number of 120ths of any larger one, so this code keeps an FP4 input exact.
    const int largest_code = is_fp4(op.rounding) ? 120 : INT8_MAX;
    for (int64_t column = 0; column < columns; column += Columns) {
      const auto [scale, sum] =
          round_codes<int8_t, Columns>(rounded.x + column, Columns, rounded.grid_scale, largest_code, block->codes);
      block->scale = scale * step;
      block->correction = -bias * sum;
      block->minus_total = -scale * sum;
      block += stride;
    }
  }

  template <int Tokens, int Panels>
  static constexpr Tiling tiling() {
    if (Tokens > 1) return {.shape = kTile, .multiply = multiply_band, .takes_bands = true};
    const auto multiply = [](const Matrix& weight, const TileOperands& operands, F32* sums) {
      multiply_token(weight, operands, Panels, sums);
    };
    return {.shape = {1, Panels}, .multiply = multiply};
  }

 private:
  NOINLINE static void multiply_token(const Matrix& weight, const TileOperands& operands, int panels, F32* sums) {
    const ScaleReader reader(weight);
    StripScales scales[kLonePanels];
    const uint8_t* units[kLonePanels];
    Strips strips{.scales = scales, .has_offsets = has_offsets_or_zeros(weight)};
    for (int64_t column = 0; column < weight.columns; column += kStripColumns) {
      NO_UNROLL for (int panel = 0; panel < panels; ++panel) {
        const Strip strip = strip_at(weight, operands.panels[panel], column);
        reader.expand(strip, scales[panel]);
        units[panel] = first_unit_of(weight, strip);
        strips.blocks = strip.columns / Columns;
        if (column == 0) memset(sums + panel * kVectorsPerPanel, 0, kPanel * sizeof(float));
      }
      const Input* inputs = static_cast<const Input*>(operands.inputs) + column / Columns;
      with_codes(weight, [&](auto codes) INLINE_LAMBDA {
        add_strips_to_token(codes, inputs, units, panels, strips, sums);
      });
    }
  }

  // Integers are unpacked once for all the tokens, so one tile serves every width of code.
  static void multiply_band(const Matrix& weight, const TileOperands& operands, F32* sums) {
    constexpr int kVectors = kTile.panels * kVectorsPerPanel;
    const ScaleReader reader(weight);
    StripScales scales[kTile.panels];
    StripLevels levels[kTile.panels];
    const uint8_t* units[kTile.panels];
    Strips strips{.scales = scales, .has_offsets = has_offsets_or_zeros(weight)};
    memset(sums, 0, round_up(operands.tokens, kTile.tokens) * kVectors * sizeof(F32));
    for (int64_t column = 0; column < weight.columns; column += kStripColumns) {
      for (int panel = 0; panel < kTile.panels; ++panel) {
        const Strip strip = strip_at(weight, operands.panels[panel], column);
        reader.expand(strip, scales[panel]);
        units[panel] = first_unit_of(weight, strip);
        if (weight.levels == Levels::integer) unpack_strip(weight, strip, levels[panel]);
        strips.blocks = strip.columns / Columns;
      }
      const Input* inputs = static_cast<const Input*>(operands.inputs) + column / Columns * kTile.tokens;
      const auto add_to_tiles = [&](auto source) INLINE_LAMBDA {
        for (int64_t token = 0; token < operands.tokens; token += kTile.tokens) {
          const Input* tile_inputs = inputs + token * inputs_per_token(weight);
          add_strips_to_tile<kTile.tokens, kTile.panels>(source, tile_inputs, strips, sums + token * kVectors);
        }
      };
      if (weight.levels == Levels::integer) {
        add_to_tiles(UnpackedSource{levels});
      } else {
        with_table_codes(weight, [&]<class Codes>(Codes codes) { add_to_tiles(LookupSource<Codes>{codes, units}); });
      }
    }
  }
};

}  // namespace
}  // namespace qtool
