// y = x W' for packed weights, which are widened only in registers.
#pragma once

#include "pointwise.h"
#include "rounding.h"
#include "tiles.h"

namespace qtool {
namespace {

// Writes one panel of results for some tokens, whose sums lie `stride` apart. A gate comes before its value.
__attribute__((noinline)) void finish(const Linear& op, int64_t token, int64_t tokens, int64_t panel, const F32* sums,
                                      int64_t stride) {
  const int64_t outputs = op.w.rows >> op.gated;
  const bool value = panel * kPanel >= outputs;
  for (int64_t row = panel * kPanel; row < lesser(op.w.rows, (panel + 1) * kPanel); row += kLanes, ++sums) {
    const int64_t left = op.w.rows - row;
    const F32 bias = op.bias ? load_some(op.bias + row, left) : F32{};
    for (int64_t r = 0; r < tokens; ++r) {
      const int64_t at = (token + r) * op.y_stride + row - value * outputs;
      F32 y = sums[r * stride] + bias;
      if (value) y = gated(load<F32>(op.y + at), y);
      if (op.residual) y += load_some(op.residual + at, left);
      store_some(op.y + at, y, left);
    }
  }
}

// Covers the output with tiles of R tokens by P panels: tile(first token, panels, sums). One that hangs
// over the edge repeats the last token or panel, and that part is dropped.
// A tile's panels lie `step` apart, so consecutive tasks read P streams. A gate's task computes its value too.
template <int R, int P, class Tile>
void cover(const Linear& op, int64_t bytes_per_token, const Tile& tile) {
  const int64_t panels = ceil_div(op.w.rows, kPanel) >> op.gated;
  const int64_t streams = greater(P >> op.gated, 1), step = ceil_div(panels, streams);
  // A band of activations stays in L2 while the weights pass by it once. Many threads need more bands.
  const int64_t fitting = ceil_div(op.tokens, round_up(ceil_div(256 << 10, bytes_per_token), R));
  const int64_t band = round_up(ceil_div(op.tokens, greater(fitting, ceil_div(4 * team_size(), step))), R);
  parallel(ceil_div(op.tokens, band) * step, [&](int64_t task) {
    const int64_t first = task / step * band, last = lesser(op.tokens, first + band);
    for (int done = 0; done < streams << op.gated; done += P) {
      int64_t own[P], chosen[P];  // panels of the output, and of the weight
      for (int p = 0; p < P; ++p) {
        const bool value = done + p >= streams;
        own[p] = task % step + (done + p - value * streams) * step;
        chosen[p] = lesser(own[p], panels - 1) + value * panels;
      }
      for (int64_t token = first; token < last; token += R) {
        const int64_t tokens = lesser<int64_t>(R, last - token);
        for (int p = 0; p < P; ++p) for (int64_t r = token; r < token + tokens && own[p] < panels; ++r) {
          __builtin_prefetch(op.y + r * op.y_stride + own[p] * kPanel, 1);
        }
        F32 sums[R][P * kSplit];
        tile(token, chosen, sums);
        for (int p = 0; p < P; ++p) {
          if (own[p] < panels) finish(op, token, tokens, chosen[p], &sums[0][p * kSplit], P * kSplit);
        }
      }
    }
  });
}

// A token as the product sees it: normalised, and rounded as its scheme says. It may be left in `buffer`.
struct Prepared {
  const float* x;
  float step;  // of the integer grid that it lies on, or 0
};

Prepared prepare(const Linear& op, int64_t token, float* buffer) {
  const float* x = op.x + token * op.w.columns;
  if (op.norm) norm_row(x, op.norm, op.eps, op.w.columns, buffer), x = buffer;
  if (op.rounding == Rounding::none) return {x, 0};
  return {buffer, round_token(op.rounding, op.input_scale, x, op.w.columns, buffer)};
}

template <Float T, int R, int P>
void float_product(const Linear& op, const float* x) {
  const int64_t depth = op.w.columns;
  cover<R, P>(op, 4 * depth, [&](int64_t token, const int64_t(&panels)[P], auto& result) __attribute__((noinline)) {
    const float* a[R];
    const uint8_t* b[P];
    UNROLL for (int r = 0; r < R; ++r) a[r] = x + lesser(token + r, op.tokens - 1) * depth;
    UNROLL for (int p = 0; p < P; ++p) b[p] = op.w.data + panels[p] * depth * kPanel * size_of(T);
    F32 sums[R][P * kSplit];
    float_tile<T>(a, b, depth, sums);
    UNROLL for (int v = 0; v < P * kSplit; ++v) {
      F32 scales = splat(1.f);
      if (T == Float::e4m3) scales = load_float(op.w.type, op.w.scales, panels[v / kSplit] * kPanel + lane_of(v)) * kE4M3Gain;
      UNROLL for (int r = 0; r < R; ++r) result[r][v] = sums[r][v] * scales;
    }
  });
}

template <Float T>
void float_linear(const Linear& op) {
  const int64_t width = op.w.columns;
  const float* x = op.x;
  if (op.norm || op.rounding != Rounding::none) {
    auto* ready = static_cast<float*>(scratch(Slot::shared, op.tokens * width * sizeof(float)));
    for_rows(op.tokens, width, [&](int64_t token) { prepare(op, token, ready + token * width); });
    x = ready;
  }
  op.tokens == 1 ? float_product<T, 1, kStreams>(op, x) : float_product<T, kFloatTile.tokens, kFloatTile.panels>(op, x);
}

template <int Bits, int Columns, int R, int P>
void integer_product(const Linear& op) {
  const Matrix& w = op.w;
  const int64_t blocks = w.columns / w.group * ceil_div(w.group, Columns), padded = round_up(op.tokens, R);
  using Rounded = Block<Bits, Columns>;
  auto* x = static_cast<Rounded*>(scratch(Slot::shared, padded * blocks * sizeof(Rounded)));
  // The tokens of a tile are interleaved, so that it reads one stream.
  for_rows(padded / R, R * w.columns, [&](int64_t tile) {
    auto* buffer = static_cast<float*>(scratch(Slot::task, w.columns * sizeof(float)));
    for (int r = 0; r < R; ++r) {
      const Prepared token = prepare(op, lesser(tile * R + r, op.tokens - 1), buffer);
      Rounded* block = x + tile * R * blocks + r;
      for (int64_t group = 0; group < w.columns; group += w.group) {
        for (int64_t k = 0; k < w.group; k += Columns, block += R) {
          const int64_t count = Columns == 32 ? 32 : lesser<int64_t>(Columns, w.group - k);
          round_block(token.x + group + k, count, token.step, *block);
        }
      }
    }
  });
  auto tile = [&](int64_t token, const int64_t(&panels)[P], auto& result) __attribute__((noinline)) {
    F32 sums[R][P * kSplit];
    integer_tile(x + token * blocks, w, panels, sums);
    UNROLL for (int r = 0; r < R; ++r) UNROLL for (int v = 0; v < P * kSplit; ++v) result[r][v] = sums[r][v];
  };
  cover<R, P>(op, blocks * sizeof(Rounded), tile);
}

template <int Bits>
void integer_linear(const Linear& op) {
  // The rare short blocks get small tiles, which keeps the build quick.
  if (op.w.group % 32) return op.tokens == 1 ? integer_product<Bits, 8, 1, 1>(op) : integer_product<Bits, 8, 2, 1>(op);
  const bool narrow = op.w.rows < kPanel * kStreams * team_size();  // wide tiles would leave threads idle
  if (op.tokens == 1) return narrow ? integer_product<Bits, 32, 1, 1>(op) : integer_product<Bits, 32, 1, kStreams>(op);
  integer_product<Bits, 32, kIntegerTile.tokens, kIntegerTile.panels>(op);
}

void linear(const Linear& op) {
  if (op.w.bits) return op.w.bits == 4 ? integer_linear<4>(op) : integer_linear<8>(op);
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
