// The inner loops for a weight in planes. Each adds one strip's share to some sums, from levels of one byte
// (unpacking.h) and float32 scales (scaling.h). With s for a scale, l for a level and c for an input's code, a
// block adds
//
//   s_weight s_input sum(l c)  -  offset s_input sum(c).
//
// Both loops add those two terms in turn, for one block after another, so they give a token the same bits.
#pragma once

#include "scaling.h"

namespace qtool {
namespace {

// One block of a token, rounded to int8.
template <int Columns>
struct ByteInput {
  static constexpr int kWords = Columns / kWordColumns;

  uint8_t codes[Columns];
  float scale;         // This includes the weight's `level_step`.
  int32_t correction;  // This is -level_bias sum(c), from which a dot product starts.
  float minus_total;   // This is -s_input sum(c).
};

template <int Columns>
INLINE F32 add_scaled_dot(F32 sum, I32 dot, F32 scale, const ByteInput<Columns>& input) {
  return multiply_add(to_float(dot), scale * input.scale, sum);
}

template <int Columns>
INLINE F32 subtract_offset(F32 sum, F32 offset, const ByteInput<Columns>& input) {
  return multiply_add(offset, splat(input.minus_total), sum);
}

// Adds the products of Dot::kWords vectors of levels with the input's words from `first_word` on.
template <class Dot, int Columns>
INLINE I32 add_words(I32 dot, const I32 (&levels)[Dot::kWords], const ByteInput<Columns>& input, int first_word) {
  I32 words[Dot::kWords];
  UNROLL for (int word = 0; word < Dot::kWords; ++word) {
    words[word] = splat(load<int32_t>(input.codes + (first_word + word) * kWordColumns));
  }
  return Dot::add(dot, levels, words);
}

// What a loop reads of one strip of each of its panels.
struct Strips {
  const StripScales* scales;
  int64_t blocks;
  bool has_offsets;
};

// One token's loop works on this many panels together, which share the loads of its input.
constexpr int kPanelsInTurn = 2;

template <int Lines>
INLINE void prefetch_units(const uint8_t* const (&units)[kPanelsInTurn], int64_t streams) {
  const auto prefetch = [&](auto constant_streams) INLINE_LAMBDA {
    UNROLL for (int line = 0; line < Lines * kPanelsInTurn; ++line) {
      prefetch_ahead_of<constant_streams.value>(units[line / Lines] + line % Lines * kCacheLineBytes);
    }
  };
  if (kHasTwoStreamTiles && streams == 2) return prefetch(Constant<2>{});
  prefetch(Constant<kPrefetchStreams>{});
}

// Multiplies one token, and unpacks the codes in registers. It takes a unit from each panel in turn, so that each is a
// stream for the hardware's prefetcher. `units` are the panels' first, and `result` is [panels][kVectorsPerPanel].
template <class Codes, int Columns>
NOINLINE void add_strips_to_token(Codes codes, const ByteInput<Columns>* inputs, const uint8_t* const* units,
                                  int64_t panels, Strips strips, F32* result) {
  using Dot = typename Codes::Dot;
  constexpr int kBlocksPerUnit = kUnitColumns / Columns;
  constexpr int kWords = ByteInput<Columns>::kWords;
  int64_t unit_offset = 0;
  for (int64_t first_block = 0; first_block < strips.blocks; first_block += kBlocksPerUnit) {
    NO_UNROLL for (int64_t first_panel = 0; first_panel < panels; first_panel += kPanelsInTurn) {
      const uint8_t* const unit_of[] = {units[first_panel] + unit_offset, units[first_panel + 1] + unit_offset};
      const StripScales* const scales_of = strips.scales + first_panel;
      prefetch_units<Codes::kBits>(unit_of, panels);
      NO_UNROLL for (int vector = 0; vector < kVectorsPerPanel; ++vector) {
        F32* const sums = result + first_panel * kVectorsPerPanel + vector;
        UNROLL for (int in_unit = 0; in_unit < kBlocksPerUnit; ++in_unit) {
          const int64_t block = first_block + in_unit;
          if (in_unit > 0 && block == strips.blocks) break;  // The rest of the unit is padding.
          const ByteInput<Columns>& input = inputs[block];
          I32 dots[] = {splat(input.correction), splat(input.correction)};
          UNROLL for (int word = 0; word < kWords; word += Dot::kWords) {
            UNROLL for (int panel = 0; panel < kPanelsInTurn; ++panel) {
              I32 levels[Dot::kWords];
              UNROLL for (int i = 0; i < Dot::kWords; ++i) {
                levels[i] = codes.levels(unit_of[panel], in_unit * kWords + word + i, vector * kLanes);
              }
              dots[panel] = add_words<Dot>(dots[panel], levels, input, word);
            }
          }
          F32 new_sums[kPanelsInTurn];
          UNROLL for (int panel = 0; panel < kPanelsInTurn; ++panel) {
            const F32 scale = scales_of[panel].scales[block][vector];
            new_sums[panel] = add_scaled_dot(sums[panel * kVectorsPerPanel], dots[panel], scale, input);
          }
          if (strips.has_offsets) {
            UNROLL for (int panel = 0; panel < kPanelsInTurn; ++panel) {
              new_sums[panel] = subtract_offset(new_sums[panel], scales_of[panel].offsets[block][vector], input);
            }
          }
          UNROLL for (int panel = 0; panel < kPanelsInTurn; ++panel) sums[panel * kVectorsPerPanel] = new_sums[panel];
        }
      }
    }
    unit_offset += Codes::kBits * kCacheLineBytes;
  }
}

// A tile of several tokens gets its levels from one of the next two. This one reads strips that are unpacked already.
struct UnpackedSource {
  using Dot = SmallDot;
  const StripLevels* strips;

  // `first_word` is that of a block, and `word` counts from there.
  INLINE I32 levels(int panel, int64_t first_word, int word, int vector) const {
    return strips[panel].words[first_word + word][vector];
  }
};

// This one looks the levels up as the tile runs. Reading the weights then overlaps with the arithmetic, as for int4.
template <class Codes>
struct LookupSource {
  using Dot = typename Codes::Dot;
  Codes codes;
  const uint8_t* const* units;  // These are the panels' first.

  INLINE I32 levels(int panel, int64_t first_word, int word, int vector) const {
    return codes.levels(units[panel] + first_word * (kCacheLineBytes / 2), word, vector * kLanes);
  }
};

// Multiplies a tile of tokens. `inputs` is [blocks][Tokens], and `result` is [Tokens][Panels][kVectorsPerPanel].
template <int Tokens, int Panels, class Source, int Columns>
NOINLINE void add_strips_to_tile(Source source, const ByteInput<Columns>* inputs, Strips strips, F32* result) {
  using Dot = typename Source::Dot;
  constexpr int kVectors = Panels * kVectorsPerPanel;
  constexpr int kWords = ByteInput<Columns>::kWords;
  F32 sums[Tokens][kVectors];
  UNROLL for (int token = 0; token < Tokens; ++token) {
    UNROLL for (int vector = 0; vector < kVectors; ++vector) sums[token][vector] = result[token * kVectors + vector];
  }
  for (int64_t block = 0; block < strips.blocks; ++block) {
    const ByteInput<Columns>* const input_of = inputs + block * Tokens;
    I32 dots[Tokens][kVectors];
    UNROLL for (int token = 0; token < Tokens; ++token) {
      UNROLL for (int vector = 0; vector < kVectors; ++vector) dots[token][vector] = splat(input_of[token].correction);
    }
    UNROLL for (int word = 0; word < kWords; word += Dot::kWords) {
      I32 levels[kVectors][Dot::kWords];
      UNROLL for (int vector = 0; vector < kVectors; ++vector) {
        UNROLL for (int i = 0; i < Dot::kWords; ++i) {
          levels[vector][i] = source.levels(panel_of(vector), block * kWords, word + i, vector % kVectorsPerPanel);
        }
      }
      UNROLL for (int token = 0; token < Tokens; ++token) {
        UNROLL for (int vector = 0; vector < kVectors; ++vector) {
          dots[token][vector] = add_words<Dot>(dots[token][vector], levels[vector], input_of[token], word);
        }
      }
    }
    UNROLL for (int vector = 0; vector < kVectors; ++vector) {
      const F32 scale = strips.scales[panel_of(vector)].scales[block][vector % kVectorsPerPanel];
      UNROLL for (int token = 0; token < Tokens; ++token) {
        sums[token][vector] = add_scaled_dot(sums[token][vector], dots[token][vector], scale, input_of[token]);
      }
    }
    if (!strips.has_offsets) continue;
    UNROLL for (int vector = 0; vector < kVectors; ++vector) {
      const F32 offset = strips.scales[panel_of(vector)].offsets[block][vector % kVectorsPerPanel];
      UNROLL for (int token = 0; token < Tokens; ++token) {
        sums[token][vector] = subtract_offset(sums[token][vector], offset, input_of[token]);
      }
    }
  }
  UNROLL for (int token = 0; token < Tokens; ++token) {
    UNROLL for (int vector = 0; vector < kVectors; ++vector) result[token * kVectors + vector] = sums[token][vector];
  }
}

}  // namespace
}  // namespace qtool
