// Causal attention that reads the cache only between the window's start and the position.
// Keys and values lie in panels, so both of its products are the float tile of a linear layer.
#pragma once

#include "pointwise.h"
#include "tiles.h"

namespace qtool {
namespace {

template <Float T>
struct Cache {
  const Attention& op;
  const int64_t positions = round_up(op.capacity, kPanel), padded_dim = round_up(op.dim, kPanel);

  uint8_t* keys(int64_t head, int64_t position) const {
    const int64_t lane = position % kPanel;
    return op.cache + ((head * positions + position - lane) * op.dim + lane) * size_of(T);
  }

  uint8_t* values(int64_t head, int64_t position) const {
    return keys(op.kv_heads, 0) + (head * padded_dim * positions + position * kPanel) * size_of(T);
  }

  // What a loaded key (0) or value (1) is to be multiplied by.
  float gain(int which) const { return T == Float::e4m3 ? op.scales[which] * kE4M3Gain : 1; }

  void put(int which, uint8_t* p, int64_t index, float x) const {
    if (T == Float::e4m3) return store(p + index, to_e4m3(x / op.scales[which]));
    T == Float::f16 ? store(p + 2 * index, to_f16(x)) : store(p + 4 * index, x);
  }
};

// One head of q or k: the optional norm, then the rotation of element i with element i + dim / 2.
void rotate(const Attention& op, const float* x, const float* norm, int64_t position, float scale, float* y) {
  if (norm) norm_row(x, norm, op.eps, op.dim, y), x = y;
  const int64_t half = op.dim / 2;
  const float* table = op.rope + position * op.dim;
  for (int64_t i = 0; i < half; i += kLanes) {
    F32 a = load_some(x + i, half - i), b = load_some(x + half + i, half - i);
    F32 cos = load_some(table + i, half - i), sin = load_some(table + half + i, half - i);
    store_some(y + i, (a * cos - b * sin) * scale, half - i);
    store_some(y + half + i, (b * cos + a * sin) * scale, half - i);
  }
}

template <Float T>
void append(const Attention& op, const Cache<T>& cache, int64_t token, int64_t head) {
  const float* k = op.qkv + (token * (op.heads + 2 * op.kv_heads) + op.heads + head) * op.dim;
  const float* v = k + op.kv_heads * op.dim;
  auto* key = static_cast<float*>(scratch(Slot::task, op.dim * sizeof(float)));
  rotate(op, k, op.k_norm, op.start + token, 1, key);
  uint8_t *keys = cache.keys(head, op.start + token), *values = cache.values(head, op.start + token);
  for (int64_t i = 0; i < op.dim; ++i) cache.put(0, keys, i * kPanel, key[i]);
  for (int64_t i = 0; i < cache.padded_dim; ++i) {
    cache.put(1, values, i / kPanel * cache.positions * kPanel + i % kPanel, i < op.dim ? v[i] : 0);
  }
}

constexpr int kQueries = kLanes == 4 ? 2 : 6;  // rows of a tile

// c [rows][16 panels] = a [rows][depth] times b.
template <Float T>
void product(const float* a, int64_t a_stride, int64_t rows, const uint8_t* b, int64_t panel_stride,
             int64_t panels, int64_t depth, float* c, int64_t c_stride) {
  constexpr int kPanels = kRegisters == 32 ? 4 : 1;
  for (int64_t panel = 0; panel < panels;) {
    const bool wide = panel + kPanels <= panels;
    for (int64_t row = 0; row < rows; row += kQueries) {
      auto tile = [&](auto r, auto p) __attribute__((noinline)) {
        F32 sums[r.value][p.value * kSplit];
        float_tile<T>(a + row * a_stride, a_stride, b + panel * panel_stride * size_of(T), panel_stride, depth, sums);
        UNROLL for (int i = 0; i < r.value; ++i) UNROLL for (int v = 0; v < p.value * kSplit; ++v) {
          store(c + (row + i) * c_stride + panel * kPanel + v * kLanes, sums[i][v]);
        }
      };
      with_count<kQueries>(rows - row, [&](auto r) { wide ? tile(r, Count<kPanels>{}) : tile(r, Count<1>{}); });
    }
    panel += wide ? kPanels : 1;
  }
}

// Turns scores[first, last) into softmax weights that are not yet divided by their sum, which it
// returns. The rest of [0, count) becomes zero.
float weigh(float* scores, int64_t first, int64_t last, int64_t count) {
  const float none = -__builtin_inff();
  for (int64_t i = 0; i < first; ++i) scores[i] = none;
  for (int64_t i = last; i < count; ++i) scores[i] = none;
  F32 best = splat(none), total = {};
  for (int64_t i = 0; i < count; i += kLanes) best = greater(best, load<F32>(scores + i));
  const float top = max_of(best);
  for (int64_t i = 0; i < count; i += kLanes) {
    F32 x = load<F32>(scores + i) - top;
    F32 weight = x < -60.f ? F32{} : exp(x);  // denormal products are slow, and change nothing
    store(scores + i, weight);
    total += weight;
  }
  return sum_of(total);
}

// Rows [row, row + rows) of the queries that share one KV head, counted token by token.
template <Float T>
void attend(const Attention& op, const Cache<T>& cache, int64_t head, int64_t row, int64_t rows) {
  const int64_t share = op.heads / op.kv_heads, width = cache.padded_dim;
  auto token = [&](int64_t r) { return (row + r) / share; };
  auto query_head = [&](int64_t r) { return head * share + (row + r) % share; };
  auto end = [&](int64_t r) { return op.start + token(r) + 1; };
  auto begin = [&](int64_t r) { return op.window ? greater<int64_t>(0, end(r) - op.window) : 0; };
  const int64_t base = begin(0) / kPanel * kPanel, depth = end(rows - 1) - base, count = round_up(depth, kPanel);

  auto* q = static_cast<float*>(scratch(Slot::task, rows * (width + count + 1) * sizeof(float)));
  float *scores = q + rows * width, *totals = scores + rows * count, *mixed = q;
  for (int64_t r = 0; r < rows; ++r) {
    const float* x = op.qkv + (token(r) * (op.heads + 2 * op.kv_heads) + query_head(r)) * op.dim;
    rotate(op, x, op.q_norm, end(r) - 1, cache.gain(0) / __builtin_sqrtf(op.dim), q + r * width);
  }
  product<T>(q, width, rows, cache.keys(head, base), op.dim * kPanel, count / kPanel, op.dim, scores, count);
  for (int64_t r = 0; r < rows; ++r) totals[r] = weigh(scores + r * count, begin(r) - base, end(r) - base, count);
  product<T>(scores, count, rows, cache.values(head, base), cache.positions * kPanel, width / kPanel, depth, mixed,
             width);
  for (int64_t r = 0; r < rows; ++r) {
    float* y = op.y + (token(r) * op.heads + query_head(r)) * op.dim;
    for (int64_t i = 0; i < op.dim; ++i) y[i] = mixed[r * width + i] * cache.gain(1) / totals[r];
  }
}

template <Float T>
void attention_with(const Attention& op) {
  const Cache<T> cache{op};
  const int64_t rows = op.tokens * (op.heads / op.kv_heads), step = 4 * kQueries, tiles = ceil_div(rows, step);
  auto append_all = [&](int64_t head) {
    for (int64_t token = 0; token < op.tokens; ++token) append(op, cache, token, head);
  };
  if (tiles > 1) parallel(op.kv_heads, append_all);
  parallel(op.kv_heads * tiles, [&](int64_t task) {
    const int64_t head = task / tiles, row = (tiles - 1 - task % tiles) * step;  // the longest first
    if (tiles == 1) append_all(head);  // no other task reads this head, which saves a barrier
    attend(op, cache, head, row, lesser(step, rows - row));
  });
}

void attention(const Attention& op) {
  if (op.type == Float::e4m3) return attention_with<Float::e4m3>(op);
  op.type == Float::f16 ? attention_with<Float::f16>(op) : attention_with<Float::f32>(op);
}

}  // namespace
}  // namespace qtool
