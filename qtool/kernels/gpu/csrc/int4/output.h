// Turns a tile's float32 sums into its part of y, straight from the registers.
#pragma once

#include "tile.h"

// Reads the values of a lane's four rows, of which only the first `count` exist.
DEVICE FourFloats load_rows(const Half* values, int count) {
  FourFloats floats = {};
  if (WHOLE_QUADS) {
    const FourHalves halves = count > 0 ? *reinterpret_cast<const FourHalves*>(values) : FourHalves{};
    UNROLL for (int row = 0; row < kLaneRows; ++row) {
      floats.rows[row] = to_float(halves.words[row / 2] >> (row % 2 * 16));
    }
  } else {
    UNROLL for (int row = 0; row < kLaneRows; ++row) floats.rows[row] = row < count ? to_float(values[row]) : 0;
  }
  return floats;
}

DEVICE void store_halves(Half* values, int count, const FourFloats& floats) {
  const float(&rows)[kLaneRows] = floats.rows;
  if (WHOLE_QUADS) {
    *reinterpret_cast<FourHalves*>(values) = {{to_pair(rows[0], rows[1]), to_pair(rows[2], rows[3])}};
  } else {
    UNROLL for (int row = 0; row < kLaneRows; ++row) {
      if (row < count) values[row] = to_half(rows[row]);
    }
  }
}

DEVICE void store_floats(float* values, int count, const FourFloats& floats) {
  if (WHOLE_QUADS) {
    *reinterpret_cast<FourFloats*>(values) = floats;
  } else {
    UNROLL for (int row = 0; row < kLaneRows; ++row) {
      if (row < count) values[row] = floats.rows[row];
    }
  }
}

// SiLU is g sigmoid(g), and GELU in its tanh form is g sigmoid(2 sqrt(2 / pi) (g + 0.044715 g^3)).
DEVICE float gated(float gate, float up) {
  const float logit = GATE == kGeglu ? gate * 1.5957691f * fmaf(gate * 0.044715f, gate, 1) : gate;
  return __fdividef(gate, __fadd_rn(1, __expf(-logit))) * up;
}

// A lane's four rows are two pairs of a gate and an up, which give two values.
DEVICE void store_gated(Half* values, int count, const FourFloats& floats) {
  const unsigned pair = to_pair(gated(floats.rows[0], floats.rows[1]), gated(floats.rows[2], floats.rows[3]));
  if (WHOLE_QUADS) {
    *reinterpret_cast<unsigned*>(values) = pair;
  } else {
    values[0] = pair;
    if (count > 2) values[1] = pair >> 16;
  }
}

DEVICE void store(void* y, Offset offset, int count, const FourFloats& floats) {
  if (GATE != kNoGate) {
    store_gated(static_cast<Half*>(y) + (offset >> 1), count, floats);
  } else if (FLOAT_OUTPUT) {
    store_floats(static_cast<float*>(y) + offset, count, floats);
  } else {
    store_halves(static_cast<Half*>(y) + offset, count, floats);
  }
}

// The residuals of this many of a lane's tokens are loaded before the first of them is stored, or else each load
// would wait for the store before it. More would not fit in the registers.
constexpr int kBatchTokens = kLaneTokens < 8 ? kLaneTokens : 8;

// Scales the sums of one of the warp's strips, adds the bias and the residual, and stores them.
DEVICE void store_strip(const Problem& problem, Place place, const Notes& notes, int strip, Results& results) {
  const int rows = computed_here(problem.w.rows);
  const int row = (place.first_strip + strip_of_piece(strip)) * kStripRows + this_quad() * kLaneRows;
  const int count = rows - row;
  if (count <= 0) return;
  FourFloats super_scales = {{1, 1, 1, 1}};
  if (SCALE_TYPE == kE4m3Scales) {
    super_scales = reinterpret_cast<const FourFloats*>(problem.w.super_scales)[row / kLaneRows];
  }
  const FourFloats bias = load_rows(problem.bias + row, problem.bias ? count : 0);
  const bool has_residual = !EXPERTS && GATE == kNoGate && problem.residual;
  const int lane_token = computed_here(place.first_token + this_lane() % 4 * 2);

  UNROLL for (int first = 0; first < kLaneTokens; first += kBatchTokens) {
    if (lane_token + token_offset(first) >= problem.tokens) return;
    FourFloats* batch = results + strip * kLaneTokens + first;
    UNROLL for (int index = 0; index < kBatchTokens; ++index) {
      const int token = lane_token + token_offset(first + index);
      const float factor = NORM ? notes.norm_factors[token % TOKENS] : 1;
      const Half* residual = problem.residual + Offset{token} * rows + row;
      const FourFloats addend = load_rows(residual, has_residual && token < problem.tokens ? count : 0);
      UNROLL for (int each = 0; each < kLaneRows; ++each) {
        float& sum = batch[index].rows[each];
        sum = fmaf(sum, factor * super_scales.rows[each], bias.rows[each]) + addend.rows[each];
      }
    }
    UNROLL for (int index = 0; index < kBatchTokens; ++index) {
      const int token = lane_token + token_offset(first + index);
      if (token >= problem.tokens) continue;
      store(problem.y, Offset{EXPERTS ? notes.output_rows[token] : token} * rows + row, count, batch[index]);
    }
  }
}

DEVICE void store_tile(const Problem& problem, Place place, const Notes& notes, Results& results) {
  UNROLL for (int strip = 0; strip < WARP_STRIPS; ++strip) store_strip(problem, place, notes, strip, results);
}
