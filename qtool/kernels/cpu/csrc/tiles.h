// The inner loops of the matrix products. A tile multiplies a few tokens by a few panels of weights, over all the
// columns, and keeps its sums in registers. A sum depends only on its own token and row, never on the shape of the
// tile that computed it. That is why a token's result does not depend on the tokens that it is run with.
//
// sums[token][vector] holds kLanes rows of the weight, one in each lane. A token's vectors go through the tile's first
// panel, then its second, and so on.
#pragma once

#include "conversions.h"
#include "dot_products.h"
#include "rounding.h"

namespace qtool {
namespace {

// Decoding is bound by memory. One core reads it fastest from several distant places at once, because each place gets
// a stream of its own in the hardware's prefetcher. So one token's tile is this many panels, which lie far apart.
constexpr int kPrefetchStreams = kLanes == 4 ? 2 : 4;

// One token's tile also asks for the weights and the scales that lie this far ahead in each stream.
constexpr int kPrefetchBytes = 2048;
constexpr int kScalePrefetchBytes = 1024;

constexpr int kCacheLineBytes = 64;

// The line is brought only as far as L2, because L1 has few buffers for lines that are on their way.
INLINE void prefetch_to_l2(const uint8_t* address) { __builtin_prefetch(address, /*write=*/0, /*locality=*/2); }

// Zen 5 reads two streams faster than four, if it asks for their lines from farther ahead and brings them into L1.
// Only this path has tiles of that kind, since it is the one that Zen 5 takes.
#if defined(__AVX512VNNI__)
constexpr bool kHasTwoStreamTiles = true;
#else
constexpr bool kHasTwoStreamTiles = false;
#endif
constexpr int kTwoStreamPrefetchBytes = 3072;

// One token's tile calls this with each line of weights that it reads.
template <int Panels>
INLINE void prefetch_ahead_of(const uint8_t* line) {
  if constexpr (kHasTwoStreamTiles && Panels == 2) {
    __builtin_prefetch(line + kTwoStreamPrefetchBytes);
  } else {
    prefetch_to_l2(line + kPrefetchBytes);
  }
}

// A tile's vector lies in one of the tile's panels, and holds kLanes of that panel's 16 rows. These return the panel,
// and the first of those rows, from 0 to 15.
INLINE int panel_of(int vector) { return vector / kVectorsPerPanel; }
INLINE int first_row_of(int vector) { return vector % kVectorsPerPanel * kLanes; }

// sums = inputs weights^T, where each input is [columns] floats and each panel is [columns][16] of type `Type`.
template <Float Type, int Tokens, int Panels>
INLINE void float_tile(const float* const (&inputs)[Tokens], const uint8_t* const (&panels)[Panels], int64_t columns,
                       F32 (&sums)[Tokens][Panels * kVectorsPerPanel]) {
  constexpr int kVectors = Panels * kVectorsPerPanel;
  // The operands of which there are fewer stay in registers, while the others pass through one at a time.
  constexpr bool kHoldsInputs = Tokens < kVectors;
  UNROLL for (int token = 0; token < Tokens; ++token) {
    UNROLL for (int vector = 0; vector < kVectors; ++vector) sums[token][vector] = F32{};
  }
  for (int64_t column = 0; column < columns; ++column) {
    F32 weights[kVectors];
    UNROLL for (int vector = 0; vector < kVectors; ++vector) {
      const uint8_t* address = panels[panel_of(vector)] + column * kPanel * size_of(Type);
      const int first_row = first_row_of(vector);
      if (Tokens == 1 && first_row == 0) prefetch_ahead_of<Panels>(address);
      weights[vector] = Type == Float::e4m3 ? load_e4m3(address + first_row) : load_float(Type, address, first_row);
      if constexpr (kHoldsInputs) {
        UNROLL for (int token = 0; token < Tokens; ++token) {
          sums[token][vector] += weights[vector] * splat(inputs[token][column]);
        }
      }
    }
    if constexpr (!kHoldsInputs) {
      UNROLL for (int token = 0; token < Tokens; ++token) {
        UNROLL for (int vector = 0; vector < kVectors; ++vector) {
          sums[token][vector] += weights[vector] * splat(inputs[token][column]);
        }
      }
    }
  }
}

// The next two functions compute sums = inputs weight^T, for these panels of an integer weight. `inputs` is
// [blocks][Tokens]. With s for a scale, q for a weight's signed code, z for its zero and c for an input's code,
// a sum is
//
//   the sum over blocks of s_weight s_input sum(q c)  -  the sum over groups of s_weight z sum(s_input c).
//
// This one subtracts the second term, which only an asymmetric weight has.
template <int Bits, int Columns, int Tokens, int Panels>
INLINE void subtract_zero_points(const InputBlock<Bits, Columns>* inputs, const Matrix& weight,
                                 const int64_t (&panels)[Panels], F32 (&sums)[Tokens][Panels * kVectorsPerPanel]) {
  constexpr int kVectors = Panels * kVectorsPerPanel;
  const int64_t groups = weight.columns / weight.group_size;
  const int64_t blocks_per_group = ceil_div(weight.group_size, Columns);
  for (int64_t group = 0; group < groups; ++group) {
    // A block's `offset` is -8 sum(c) at either width of weight, so these come to -8 sum(s_input c) over the group.
    float offsets[Tokens] = {};
    for (int64_t block = 0; block < blocks_per_group; ++block) {
      UNROLL for (int token = 0; token < Tokens; ++token) {
        offsets[token] += inputs->scale * inputs->offset;
        ++inputs;
      }
    }
    UNROLL for (int vector = 0; vector < kVectors; ++vector) {
      const int64_t index = (panels[panel_of(vector)] * groups + group) * kPanel + first_row_of(vector);
      // (s_weight z / 8) * (-8 sum(s_input c)) = -s_weight z sum(s_input c)
      const F32 scaled_zeros =
          to_float(load_i8(weight.zeros + index)) * load_float(weight.type, weight.scales, index) * (1.f / kInt4Middle);
      UNROLL for (int token = 0; token < Tokens; ++token) sums[token][vector] += scaled_zeros * offsets[token];
    }
  }
}

// This one computes the whole formula. For each block it makes the integer sums sum(q c), which are `dots`, and then
// adds them to the float sums with their two scales.
template <int Bits, int Columns, int Tokens, int Panels>
INLINE void integer_tile(const InputBlock<Bits, Columns>* inputs, const Matrix& weight, const int64_t (&panels)[Panels],
                         F32 (&sums)[Tokens][Panels * kVectorsPerPanel]) {
  constexpr int kVectors = Panels * kVectorsPerPanel;
  // A panel's codes for the columns of one input block take this many bytes.
  constexpr int kWeightBytesPerBlock = Columns * kPanel * Bits / 8;
  // One dot product takes a 32-bit word of a token's codes. Two words use up one cache line of a panel.
  constexpr int kWords = sizeof inputs->codes / sizeof(int32_t);
  const int64_t groups = weight.columns / weight.group_size;
  const int64_t blocks_per_group = ceil_div(weight.group_size, Columns);
  const Float scale_type = weight.type;

  const uint8_t* codes[Panels];
  const uint8_t* scales[Panels];
  UNROLL for (int panel = 0; panel < Panels; ++panel) {
    codes[panel] = weight.data + panels[panel] * groups * blocks_per_group * kWeightBytesPerBlock;
    scales[panel] = weight.scales + panels[panel] * groups * kPanel * size_of(scale_type);
  }
  UNROLL for (int token = 0; token < Tokens; ++token) {
    UNROLL for (int vector = 0; vector < kVectors; ++vector) sums[token][vector] = F32{};
  }

  int64_t group = 0;
  int64_t group_end_block = blocks_per_group;  // This is the first block of the next group.
  for (int64_t block = 0; group < groups; ++block) {
    const InputBlock<Bits, Columns>* const block_of = inputs + block * Tokens;
    I32 dots[Tokens][kVectors];
    UNROLL for (int token = 0; token < Tokens; ++token) {
      UNROLL for (int vector = 0; vector < kVectors; ++vector) {
        dots[token][vector] = Bits == 4 ? begin_u4(splat(block_of[token].offset)) : I32{};
      }
    }

    // Returns the codes of one vector's rows, in the columns that one word of a token's codes covers.
    const auto load_weights = [&](int vector, int word) INLINE_LAMBDA {
      const uint8_t* line = codes[panel_of(vector)] + block * kWeightBytesPerBlock + word / 2 * kCacheLineBytes;
      const int first_row = first_row_of(vector);
      // A line's first word is its low nibbles for int4, and its first 32 bytes for int8. The second is the rest.
      const int half = word % 2;
      if (Tokens == 1 && first_row == 0 && half == 0) prefetch_ahead_of<Panels>(line);
      if constexpr (Bits == 8) {
        return load_i8_pairs(line + half * (kCacheLineBytes / 2) + first_row * 2);
      } else {
        constexpr int32_t kLowNibbles = 0x0f0f0f0f;
        return (I32)(load<U32>(line + first_row * 4) >> (half * 4)) & kLowNibbles;
      }
    };
    const auto accumulate = [&](int token, int vector, int word, I32 weights) INLINE_LAMBDA {
      const I32 input_word = splat(load<int32_t>(block_of[token].codes + 4 * word));
      if constexpr (Bits == 4) {
        dots[token][vector] = dot_u4(dots[token][vector], weights, input_word);
      } else {
        dots[token][vector] = dot_i16(dots[token][vector], weights, input_word);
      }
    };
    if constexpr (Tokens == 1) {
      // Each cache line is used up before the next is loaded, so none has to wait in a register.
      UNROLL for (int word = 0; word < kWords; word += 2) {
        UNROLL for (int vector = 0; vector < kVectors; ++vector) {
          accumulate(0, vector, word, load_weights(vector, word));
          accumulate(0, vector, word + 1, load_weights(vector, word + 1));
        }
      }
    } else {
      // The weights are unpacked once for all the tokens.
      UNROLL for (int word = 0; word < kWords; ++word) {
        I32 weights[kVectors];
        UNROLL for (int vector = 0; vector < kVectors; ++vector) weights[vector] = load_weights(vector, word);
        UNROLL for (int token = 0; token < Tokens; ++token) {
          UNROLL for (int vector = 0; vector < kVectors; ++vector) accumulate(token, vector, word, weights[vector]);
        }
      }
    }

    const auto add_scaled_dots = [&](Float type) INLINE_LAMBDA {
      UNROLL for (int vector = 0; vector < kVectors; ++vector) {
        const uint8_t* ahead = scales[panel_of(vector)] + group * kPanel * size_of(type) + kScalePrefetchBytes;
        if (Tokens == 1 && first_row_of(vector) == 0) prefetch_to_l2(ahead);
        const F32 scale = load_float(type, scales[panel_of(vector)], group * kPanel + first_row_of(vector));
        UNROLL for (int token = 0; token < Tokens; ++token) {
          const I32 dot = Bits == 4 ? end_u4(dots[token][vector], splat(block_of[token].offset)) : dots[token][vector];
          sums[token][vector] = multiply_add(to_float(dot), scale * block_of[token].scale, sums[token][vector]);
        }
      }
    };
    // Each call names its type as a constant, so that the type is tested once a block, and not at every load.
    if (scale_type == Float::bf16) {
      add_scaled_dots(Float::bf16);
    } else if (scale_type == Float::f16) {
      add_scaled_dots(Float::f16);
    } else {
      add_scaled_dots(Float::f32);
    }

    // The groups are counted along, because a division would be slow.
    if (block + 1 == group_end_block) {
      ++group;
      group_end_block += blocks_per_group;
    }
  }

  if (weight.zeros) subtract_zero_points(inputs, weight, panels, sums);
}

}  // namespace
}  // namespace qtool
