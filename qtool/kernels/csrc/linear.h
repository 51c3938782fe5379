// y = x W' for packed weights, which are widened only in registers.
#pragma once

#include "rounding.h"
#include "tiles.h"

namespace qtool {
namespace {

template <int R, int V>
INLINE void finish(const Linear& op, int64_t token, int64_t panel, F32 (&sums)[R][V]) {
  UNROLL for (int r = 0; r < R; ++r) UNROLL for (int v = 0; v < V; ++v) {
    const int64_t row = panel * kPanel + v * kLanes, left = op.w.rows - row, at = (token + r) * op.w.rows + row;
    if (left <= 0) continue;
    F32 y = sums[r][v];
    if (op.bias) y += load_some(op.bias + row, left);
    if (op.residual) y += load_some(op.residual + at, left);
    store_some(op.y + at, y, left);
  }
}

// Covers the output with tiles of up to Rows tokens by Panels panels, and calls
// tile(Count<tokens>, Count<panels>, first token, first panel) on each.
template <int Rows, int Panels, class Tile>
void cover(const Linear& op, int64_t bytes_per_token, const Tile& tile) {
  const int64_t panels = ceil_div(op.w.rows, kPanel), strips = ceil_div(panels, Panels);
  // A band of activations stays in L2 while the weights pass by it once.
  const int64_t band = round_up(ceil_div(256 << 10, bytes_per_token), Rows), bands = ceil_div(op.tokens, band);
  // One token is bound by memory, and wants one long stream a thread; many want tasks that even out.
  const int64_t shares = lesser<int64_t>(strips, thread_count() * (op.tokens == 1 ? 1 : 8));
  parallel(bands * shares, [&](int64_t task) {
    const int64_t share = task % shares, first = task / shares * band, last = lesser(op.tokens, first + band);
    for (int64_t strip = strips * share / shares; strip < strips * (share + 1) / shares; ++strip) {
      for (int64_t token = first; token < last; token += Rows) {
        with_count<Rows>(last - token, [&](auto r) {
          if ((strip + 1) * Panels <= panels) return tile(r, Count<Panels>{}, token, strip * Panels);
          for (int64_t panel = strip * Panels; panel < panels; ++panel) tile(r, Count<1>{}, token, panel);
        });
      }
    }
  });
}

template <Float T>
void float_linear(const Linear& op) {
  const int64_t depth = op.w.columns;
  auto tile = [&](auto r, auto p, int64_t token, int64_t panel) __attribute__((noinline)) {
    F32 sums[r.value][p.value * kSplit];
    const uint8_t* data = op.w.data + panel * depth * kPanel * size_of(T);
    float_tile<T>(op.x + token * depth, depth, data, depth * kPanel, depth, sums);
    if constexpr (T == Float::e4m3) {
      UNROLL for (int v = 0; v < p.value * kSplit; ++v) {
        const F32 scales = load_float(op.w.type, op.w.scales, panel * kPanel + v * kLanes) * kE4M3Gain;
        UNROLL for (int i = 0; i < r.value; ++i) sums[i][v] *= scales;
      }
    }
    finish(op, token, panel, sums);
  };
  if (op.tokens == 1) return cover<1, 4 / kSplit>(op, 4 * depth, tile);  // four sums hide the FMA's latency
  cover<kLanes == 4 ? 2 : 6, kRegisters == 32 ? 4 : 1>(op, 4 * depth, tile);
}

template <int Bits, int Columns>
void integer_linear(const Linear& op, const float* steps) {
  // The rare short blocks get small tiles, which keeps the build quick.
  constexpr int kRows = Columns < 32 || kLanes == 4 ? 2 : kRegisters == 32 ? 6 : 4;
  constexpr int kPanels = Columns == 32 && kRegisters == 32 ? 2 : 1;
  const Matrix& w = op.w;
  const int64_t per_group = ceil_div(w.group, Columns), blocks = w.columns / w.group * per_group;
  using Rounded = Block<Bits, Columns>;
  auto* x = static_cast<Rounded*>(scratch(Slot::shared, op.tokens * blocks * sizeof(Rounded)));
  // The tokens of a tile are interleaved, so that it reads one stream.
  for_rows(op.tokens, w.columns, [&](int64_t token) {
    const int64_t first = token / kRows * kRows, rows = lesser<int64_t>(kRows, op.tokens - first);
    Rounded* block = x + first * blocks + (token - first);
    for (int64_t group = 0; group < w.columns; group += w.group) {
      for (int64_t k = 0; k < w.group; k += Columns, block += rows) {
        const int64_t count = Columns == 32 ? 32 : lesser<int64_t>(Columns, w.group - k);
        round_block(op.x + token * w.columns + group + k, count, steps ? steps[token] : 0, *block);
      }
    }
  });
  auto tile = [&](auto r, auto p, int64_t token, int64_t panel) __attribute__((noinline)) {
    F32 sums[r.value][p.value * kSplit];
    integer_tile(x + token * blocks, w, panel, sums);
    finish(op, token, panel, sums);
  };
  if (op.tokens == 1) return cover<1, 1>(op, blocks * sizeof(Rounded), tile);
  cover<kRows, kPanels>(op, blocks * sizeof(Rounded), tile);
}

void linear(const Linear& given) {
  Linear op = given;
  float* steps = nullptr;
  if (op.rounding != Rounding::none) {
    const int64_t width = op.w.columns;
    auto* x = static_cast<float*>(scratch(Slot::input, op.tokens * (width + 1) * sizeof(float)));
    op.x = x, steps = x + op.tokens * width;
    for_rows(op.tokens, width, [&](int64_t t) {
      steps[t] = round_token(op.rounding, op.input_scale, given.x + t * width, width, x + t * width);
    });
  }
  const bool whole = op.w.group % 32 == 0;
  if (op.w.bits == 4) return whole ? integer_linear<4, 32>(op, steps) : integer_linear<4, 8>(op, steps);
  if (op.w.bits == 8) return whole ? integer_linear<8, 32>(op, steps) : integer_linear<8, 8>(op, steps);
  if (op.w.scales) return float_linear<Float::e4m3>(op);
  if (op.w.type == Float::f32) return float_linear<Float::f32>(op);
  return op.w.type == Float::f16 ? float_linear<Float::f16>(op) : float_linear<Float::bf16>(op);
}

// One row, dequantized: an embedding lookup in the layout that a tied head multiplies by.
void read_row(const Matrix& w, int64_t row, float* y) {
  const int64_t panel = row / kPanel, lane = row % kPanel;
  auto element = [&](const uint8_t* p, int64_t column) {
    return load_float(w.type, p, column * kPanel + lane / kLanes * kLanes)[lane % kLanes];
  };
  if (w.bits == 0 && w.scales) {
    const uint8_t* data = w.data + panel * w.columns * kPanel + lane / kLanes * kLanes;
    const float scale = element(w.scales, panel) * kE4M3Gain;
    for (int64_t k = 0; k < w.columns; ++k) y[k] = load_e4m3(data + k * kPanel)[lane % kLanes] * scale;
    return;
  }
  if (w.bits == 0) {
    for (int64_t k = 0; k < w.columns; ++k) y[k] = element(w.data, panel * w.columns + k);
    return;
  }
  const int64_t groups = w.columns / w.group, group_bytes = ceil_div(w.group, 8) * kPanel * w.bits;
  for (int64_t g = panel * groups; g < (panel + 1) * groups; ++g) {
    const uint8_t* data = w.data + g * group_bytes;
    const float scale = element(w.scales, g);
    const int zero = w.zeros ? w.zeros[g * kPanel + lane] : 0;
    for (int64_t k = 0; k < w.group; ++k) {
      int code = w.bits == 4 ? (data[k / 8 * 64 + lane * 4 + k % 4] >> (k & 4) & 15) - 8
                             : static_cast<int8_t>(data[k / 2 * 32 + lane * 2 + k % 2]);
      *y++ = (code - zero) * scale;
    }
  }
}

}  // namespace
}  // namespace qtool
