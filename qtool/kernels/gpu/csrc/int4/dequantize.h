// Turns codes and scales into a lane's share of A, without the GPU's slow conversion from integers.
#pragma once

#include "layout.h"

// Each of these words holds the same 16-bit float twice. The magic number is 128 in bf16 and 1024 in fp16,
// whose last bit is worth 1. So setting its low four bits to a code gives the float `magic + code`.
constexpr unsigned kMagicPair = BF16 ? 0x43004300 : 0x64006400;
constexpr unsigned kOnePair = BF16 ? 0x3f803f80 : 0x3c003c00;
constexpr unsigned kSignPair = 0x80008000;  // As a number it is -0, which added to any float leaves it as it is.
constexpr unsigned kLowNibblePair = 0x000f000f;
constexpr unsigned kNibbleTops = 0x88888888;

// These are the parameters of one group of a lane's four rows. Each word holds its float twice.
struct Scales {
  unsigned scale[kLaneRows];
  unsigned minus_zero[kLaneRows];  // Each is -(magic + zero).
};

DEVICE unsigned twice(unsigned half) { return half * 0x10001; }

DEVICE unsigned multiply_pairs(unsigned a, unsigned b) { return fma_pairs(a, b, kSignPair); }

// Takes two E4M3 scales, in the low bytes of a word's halves, and returns them times `kFp4Step`, exactly. With
// its mantissa in place, a scale reads as 2^-120 times itself in bf16, and as 2^-8 times itself in fp16.
DEVICE unsigned e4m3_scales(unsigned bytes) {
  constexpr unsigned kFactorPair = BF16 ? 0xfb00fb00 : 0xd800d800;  // These are -2^119 and -2^7.
  return multiply_pairs(bytes << (BF16 ? 4 : 7), kFactorPair);
}

// Returns what multiplies the table's levels in one row and chunk, for IQ4_XS or MXFP4. The pointers are to the
// strip's record and super-scales.
DEVICE float float_scale(const void* record, const void* super_scales, int chunk, int quad, int row) {
  if (SCALE_TYPE == kE8m0Scales) {
    const unsigned bytes = static_cast<const unsigned*>(record)[quad];
    return kFp4Step * __uint_as_float((bytes >> (8 * row) & 0xff) << 23);
  }
  const SixBitScales& fields = *static_cast<const SixBitScales*>(record);
  const unsigned low_bits = fields.low_bits[quad];
  const unsigned bits = chunk ? permute_bytes(low_bits, fields.high_bits[quad], 0x6543) : low_bits;
  constexpr unsigned kMagic = 0x4b000000;  // This is 2^23, whose last bit is worth 1.
  const float scale = __uint_as_float(mask_or(bits >> (6 * row), 0x3f, kMagic)) - (0x1p23f + 32);
  const FourHalves supers = static_cast<const FourHalves*>(super_scales)[quad];
  return scale * fp16_to_float(row < 2 ? supers.words[0] >> (16 * row) : supers.words[1] >> (16 * (row - 2)));
}

// Returns the scales of a quad's rows as 16-bit floats.
DEVICE FourHalves read_scales(const void* record, const void* super_scales, int chunk, int quad) {
  FourHalves halves;
  if (SCALE_TYPE == kFloatScales) {
    halves = static_cast<const FourHalves*>(record)[quad];
  } else if (SCALE_TYPE == kE4m3Scales) {
    const unsigned bytes = static_cast<const unsigned*>(record)[quad];
    halves = {{e4m3_scales(permute_bytes(bytes, 0, 0x4140)), e4m3_scales(permute_bytes(bytes, 0, 0x4342))}};
  } else {
    UNROLL for (int fragment = 0; fragment < kFragments; ++fragment) {
      const float lower = float_scale(record, super_scales, chunk, quad, 2 * fragment);
      const float upper = float_scale(record, super_scales, chunk, quad, 2 * fragment + 1);
      halves.words[fragment] = to_pair(lower, upper);
    }
  }
  return halves;
}

DEVICE Scales load_scales(const void* record, const void* zeros, const void* super_scales, int chunk, int quad) {
  const FourHalves halves = read_scales(record, super_scales, chunk, quad);
  const unsigned nibbles = HAS_ZEROS ? static_cast<const unsigned short*>(zeros)[quad] : kSymmetricZero * 0x1111;
  Scales result;
  UNROLL for (int row = 0; row < kLaneRows; ++row) {
    result.scale[row] = permute_bytes(halves.words[row / 2], 0, row % 2 ? 0x3232 : 0x1010);
    result.minus_zero[row] = twice((nibbles >> (4 * row)) & 0xf) + (kMagicPair | kSignPair);
  }
  return result;
}

// Computes level = (magic + code) * 1 - (magic + zero), which is exact.
DEVICE void integer_levels(unsigned word, const Scales& scales, int fragment, unsigned (&levels)[4]) {
  UNROLL for (int index = 0; index < 4; ++index) {
    const unsigned magic_plus_code = mask_or(word >> (4 * index), kLowNibblePair, kMagicPair);
    levels[index] = fma_pairs(magic_plus_code, kOnePair, scales.minus_zero[2 * fragment + index % 2]);
  }
}

// Returns a constant that the compiler must keep in a register. It would otherwise move the constant there anew
// for each instruction that has two. A block has one dimension, so this adds 0.
DEVICE unsigned in_register(unsigned constant) { return constant + threadIdx.y; }

// Looks up four codes at once. A code of 8 or more finds 0, since no byte of a table has its top bit set.
DEVICE unsigned look_up(Table table, unsigned codes) {
  return permute_bytes(in_register(static_cast<unsigned>(table)), static_cast<unsigned>(table >> 32), codes);
}

// Each code finds its magnitude in one half of the table, and 0 in the other. bf16 has room under its magic
// number for a magnitude, but not for a sign. So level = (magic + positive) - (magic + negative), which is exact.
DEVICE void table_levels(unsigned word, unsigned (&levels)[4]) {
  UNROLL for (int pair = 0; pair < 2; ++pair) {
    const unsigned negatives = look_up(LOWER_TABLE, word >> (16 * pair));
    const unsigned positives = look_up(UPPER_TABLE, (word ^ kNibbleTops) >> (16 * pair));
    UNROLL for (int upper = 0; upper < 2; ++upper) {
      const unsigned under_magic = upper ? 0x5352 : 0x5150;  // Byte 5 is the magic number's high byte.
      const unsigned negative = permute_bytes(negatives, in_register(kMagicPair), under_magic);
      const unsigned positive = permute_bytes(positives, in_register(kMagicPair), under_magic);
      levels[2 * pair + upper] = fma_pairs(negative, kOnePair | kSignPair, positive);
    }
  }
}

// Computes level * scale, which is rounded once. Registers 0 and 2 are of the fragment's lower row, and 1 and 3
// of its upper row. NVFP4's super-scale is left for the sums, so its weights are exact.
DEVICE void dequantize(unsigned word, const Scales& scales, int fragment, unsigned (&a)[4]) {
  if (kHasTable) {
    table_levels(word, a);
  } else {
    integer_levels(word, scales, fragment, a);
  }
  UNROLL for (int index = 0; index < 4; ++index) {
    a[index] = multiply_pairs(a[index], scales.scale[2 * fragment + index % 2]);
  }
}
