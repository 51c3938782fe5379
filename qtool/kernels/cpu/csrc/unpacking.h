// Unpacks the codes of a weight in planes (see layouts.h) into levels of one byte each, which a dot product can take.
//
// A word is four neighbouring columns. A vector of levels holds one word of kLanes rows. Each kind of `Codes` has:
//
//   kBits                          This is the width of a code.
//   Dot                            This multiplies its levels (see dot_products.h).
//   levels(unit, word, first_row)  Returns a vector of levels from one panel's unit. Each is too large by `level_bias`.
#pragma once

#include "dot_products.h"
#include "prefetching.h"

namespace qtool {
namespace {

constexpr int kWordColumns = 4;
constexpr int kUnitWords = kUnitColumns / kWordColumns;

// Weights are unpacked, and their scales expanded, up to this many columns at a time. A tile's share then stays in L1.
constexpr int kStripColumns = 2 * kSuperColumns;

// Some columns of one panel. `first_column` is a multiple of kSuperColumns.
struct Strip {
  int64_t panel;
  int64_t first_column;
  int64_t columns;
};

INLINE Strip strip_at(const Matrix& weight, int64_t panel, int64_t first_column) {
  return {panel, first_column, minimum<int64_t>(kStripColumns, weight.columns - first_column)};
}

// Returns the bits that a plane has of one word's codes, moved up to bit `Place` of each byte.
template <int PlaneBits, int Place>
INLINE U32 plane_bits(const uint8_t* plane, int word, int first_row) {
  constexpr int kWordsPerLine = 8 / PlaneBits;
  constexpr uint32_t kMask = 0x01010101u * ((1 << PlaneBits) - 1) << Place;
  const U32 line = load<U32>(plane + word / kWordsPerLine * kCacheLineBytes + first_row * kWordColumns);
  const int shift = word % kWordsPerLine * PlaneBits - Place;
  return (shift >= 0 ? line >> shift : line << -shift) & kMask;
}

template <int Bits>
struct IntegerCodes {
  static constexpr int kBits = Bits;
  using Dot = SmallDot;

  INLINE I32 levels(const uint8_t* unit, int word, int first_row) const {
    constexpr int kLowBits = Bits < 4 ? 2 : 4;
    U32 codes = plane_bits<kLowBits, 0>(unit, word, first_row);
    if constexpr (Bits > kLowBits) {
      codes |= plane_bits<Bits - kLowBits, kLowBits>(unit + kLowBits * kCacheLineBytes, word, first_row);
    }
    return (I32)codes;
  }
};

template <class DotOfTable>
struct TableCodes {
  static constexpr int kBits = 4;
  using Dot = DotOfTable;
  I32 table;

  INLINE I32 levels(const uint8_t* unit, int word, int first_row) const {
    return look_up_bytes(table, (I32)plane_bits<4, 0>(unit, word, first_row));
  }
};

// A table of 16 levels and their bias, repeated to fill a vector.
struct LevelTable {
  uint8_t bytes[sizeof(I32)];

  constexpr LevelTable(const int (&levels)[16], int bias) : bytes{} {
    for (size_t i = 0; i < sizeof bytes; ++i) bytes[i] = levels[i % 16] + bias;
  }
};

// The first table is that of IQ4_NL, from llama.cpp. E2M1's levels are doubled, which makes them integers.
constexpr int kIq4Levels[] = {-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113};
constexpr int kE2M1Levels[] = {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12};
constexpr int kE2M1Bias = 12;
constexpr LevelTable kIq4Table(kIq4Levels, kLargeDotBias);
constexpr LevelTable kE2M1Table(kE2M1Levels, kE2M1Bias);

// A weight's true level is (the unpacked one - level_bias) * level_step.
INLINE int level_bias(const Matrix& weight) {
  if (weight.levels == Levels::iq4) return kLargeDotBias;
  if (weight.levels == Levels::e2m1) return kE2M1Bias;
  return has_offsets(weight.scaling) ? 0 : 1 << (weight.bits - 1);
}

INLINE float level_step(const Matrix& weight) { return weight.levels == Levels::e2m1 ? 0.5f : 1.f; }

// Each of these three calls body(codes), with the `Codes` of this weight.
template <class Body>
INLINE void with_table_codes(const Matrix& weight, const Body& body) {
  const I32 table = load<I32>(weight.levels == Levels::iq4 ? kIq4Table.bytes : kE2M1Table.bytes);
  if (weight.levels == Levels::iq4) return body(TableCodes<LargeDot>{table});
  body(TableCodes<SmallDot>{table});
}

template <class Body>
INLINE void with_integer_codes(const Matrix& weight, const Body& body) {
  if (weight.bits == 2) return body(IntegerCodes<2>{});
  if (weight.bits == 3) return body(IntegerCodes<3>{});
  if (weight.bits == 4) return body(IntegerCodes<4>{});
  if (weight.bits == 5) return body(IntegerCodes<5>{});
  body(IntegerCodes<6>{});
}

template <class Body>
INLINE void with_codes(const Matrix& weight, const Body& body) {
  if (weight.levels == Levels::integer) return with_integer_codes(weight, body);
  with_table_codes(weight, body);
}

// Returns where a strip's first unit lies. A unit takes as many cache lines as a code has bits.
INLINE const uint8_t* first_unit_of(const Matrix& weight, const Strip& strip) {
  const int64_t unit = strip.panel * ceil_div(weight.columns, kUnitColumns) + strip.first_column / kUnitColumns;
  return weight.data + unit * weight.bits * kCacheLineBytes;
}

// A strip's levels. As bytes, they are [words][16][4].
struct StripLevels {
  I32 words[kStripColumns / kWordColumns][kVectorsPerPanel];
};

// Unpacks a strip, a unit at a time. Before each, it calls ask_ahead(unit, lines), with the unit's address and its
// number of cache lines. adjust(levels) may change one vector's words of a unit before they are stored.
template <class AskAhead, class Adjust>
INLINE void unpack_units(const Matrix& weight, const Strip& strip, StripLevels& result, const AskAhead& ask_ahead,
                         const Adjust& adjust) {
  const uint8_t* unit = first_unit_of(weight, strip);
  const int64_t words = strip.columns / kWordColumns;
  with_codes(weight, [&]<class Codes>(Codes codes) INLINE_LAMBDA {
    for (int64_t first_word = 0; first_word < words; first_word += kUnitWords) {
      ask_ahead(unit, Codes::kBits);
      NO_UNROLL for (int vector = 0; vector < kVectorsPerPanel; ++vector) {
        I32 levels[kUnitWords];
        UNROLL for (int word = 0; word < kUnitWords; ++word) levels[word] = codes.levels(unit, word, vector * kLanes);
        adjust(levels);
        UNROLL for (int word = 0; word < kUnitWords; ++word) result.words[first_word + word][vector] = levels[word];
      }
      unit += Codes::kBits * kCacheLineBytes;
    }
  });
}

// This calls `lookahead` once for each line of codes.
NOINLINE void unpack_strip(const Matrix& weight, const Strip& strip, StripLevels& result, Lookahead lookahead = {}) {
  const uint8_t* const first_unit = first_unit_of(weight, strip);
  const auto ask_ahead = [&](const uint8_t*, int lines) INLINE_LAMBDA { lookahead.advance<1>(&first_unit, lines); };
  unpack_units(weight, strip, result, ask_ahead, [](I32*) INLINE_LAMBDA {});
}

}  // namespace
}  // namespace qtool
