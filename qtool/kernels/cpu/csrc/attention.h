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

constexpr int kQueries = kFloatTile.tokens;  // rows of a tile
constexpr int64_t kRows = 24;                // and of a task

// c [rows][16 panels] = a [rows][depth] times b.
template <Float T>
void product(const float* a, int64_t a_stride, int64_t rows, const uint8_t* b, int64_t panel_stride,
             int64_t panels, int64_t depth, float* c, int64_t c_stride) {
  for (int64_t row = 0; row < rows; row += kQueries) {
    with_count<kQueries>(rows - row, [&](auto count) __attribute__((noinline)) {
      // Fewer rows leave registers for more panels, and those that lie far apart are read fastest.
      constexpr int R = count.value, P = kQueries * kFloatTile.panels / R >= 4 ? kStreams : 1 + (2 * R <= kQueries);
      const int64_t step = ceil_div(panels, P);
      const float* queries[R];
      UNROLL for (int r = 0; r < R; ++r) queries[r] = a + (row + r) * a_stride;
      for (int64_t panel = 0; panel < step; ++panel) {
        auto chosen = [&](int p) { return lesser(panel + p * step, panels - 1); };
        const uint8_t* data[P];
        UNROLL for (int p = 0; p < P; ++p) data[p] = b + chosen(p) * panel_stride * size_of(T);
        F32 sums[R][P * kSplit];
        float_tile<T>(queries, data, depth, sums);
        UNROLL for (int r = 0; r < R; ++r) UNROLL for (int v = 0; v < P * kSplit; ++v) {
          store(c + (row + r) * c_stride + chosen(v / kSplit) * kPanel + lane_of(v), sums[r][v]);
        }
      }
    });
  }
}

// Positions are taken in spans with fixed ends, whose results are merged in order. That keeps a span's keys
// in L1 for many queries, lets threads share one token's head, and gives the same bits either way.
constexpr int64_t kSpan = 256;
constexpr float kNone = -__builtin_inff();

// Softmax over part of the positions. The weights are e^(score - top), and not yet divided by their total.
struct Part {
  float top = kNone, total = 0;
};

// Denormal products are slow, and change nothing.
INLINE F32 weight_of(F32 below_top) { return below_top < -60.f ? F32{} : exp(below_top); }

// Turns scores[first, last) into weights. The rest of [0, count) becomes zero.
Part weigh(float* scores, int64_t first, int64_t last, int64_t count) {
  if (first >= last) return memset(scores, 0, count * sizeof(float)), Part{};
  for (int64_t i = 0; i < first; ++i) scores[i] = kNone;
  for (int64_t i = last; i < count; ++i) scores[i] = kNone;
  F32 best = splat(kNone), total = {};
  for (int64_t i = 0; i < count; i += kLanes) best = greater(best, load<F32>(scores + i));
  const float top = max_of(best);
  for (int64_t i = 0; i < count; i += kLanes) {
    const F32 weight = weight_of(load<F32>(scores + i) - top);
    store(scores + i, weight);
    total += weight;
  }
  return {top, sum_of(total)};
}

// Adds a part, and its weighted values, to those before it.
__attribute__((noinline)) void merge(Part& whole, float* y, Part part, const float* values, int64_t dim) {
  if (part.total == 0) return;
  if (whole.total == 0) return whole = part, void(memcpy(y, values, dim * sizeof(float)));
  const float top = greater(whole.top, part.top);
  const F32 factors = weight_of(F32{whole.top - top, part.top - top});
  for (int64_t i = 0; i < dim; ++i) y[i] = y[i] * factors[0] + values[i] * factors[1];
  whole = {top, whole.total * factors[0] + part.total * factors[1]};
}

// Rows [row, row + rows) of the queries that share one KV head, counted token by token.
template <Float T>
struct Queries {
  const Cache<T>& cache;
  const int64_t head, row, rows;
  const Attention& op = cache.op;
  const int64_t share = op.heads / op.kv_heads, width = cache.padded_dim;

  int64_t token(int64_t r) const { return (row + r) / share; }
  int64_t query_head(int64_t r) const { return head * share + (row + r) % share; }
  int64_t end(int64_t r) const { return op.start + token(r) + 1; }
  int64_t begin(int64_t r) const { return op.window ? greater<int64_t>(0, end(r) - op.window) : 0; }
  int64_t first_span() const { return begin(0) / kSpan; }
  int64_t last_span() const { return ceil_div(end(rows - 1), kSpan); }
  float* output(int64_t r) const { return op.y + (token(r) * op.heads + query_head(r)) * op.dim; }

  // Calls take(r, part, weighted values) for each row in each of these spans.
  template <class Take>
  void attend(int64_t first, int64_t last, const Take& take) const {
    auto* q = static_cast<float*>(scratch(Slot::task, rows * (2 * width + kSpan) * sizeof(float)));
    float *mixed = q + rows * width, *scores = mixed + rows * width;
    for (int64_t r = 0; r < rows; ++r) {
      const float* x = op.qkv + (token(r) * (op.heads + 2 * op.kv_heads) + query_head(r)) * op.dim;
      rotate(op, x, op.q_norm, end(r) - 1, cache.gain(0) / __builtin_sqrtf(op.dim), q + r * width);
    }
    for (int64_t span = first; span < last; ++span) {
      const int64_t base = greater(span * kSpan, begin(0) / kPanel * kPanel);
      const int64_t depth = lesser((span + 1) * kSpan, end(rows - 1)) - base, count = round_up(depth, kPanel);
      product<T>(q, width, rows, cache.keys(head, base), op.dim * kPanel, count / kPanel, op.dim, scores, kSpan);
      Part parts[kRows];
      for (int64_t r = 0; r < rows; ++r) {
        if (op.cap) rescale(scores + r * kSpan, count, 1, op.cap, scores + r * kSpan);
        parts[r] = weigh(scores + r * kSpan, greater<int64_t>(begin(r) - base, 0), lesser(end(r) - base, depth), count);
      }
      product<T>(scores, kSpan, rows, cache.values(head, base), cache.positions * kPanel, width / kPanel, depth, mixed,
                 width);
      for (int64_t r = 0; r < rows; ++r) take(r, parts[r], mixed + r * width);
    }
  }

  void finish(int64_t r, Part whole) const {
    float* y = output(r);
    const float factor = cache.gain(1) / whole.total;
    for (int64_t i = 0; i < op.dim; ++i) y[i] *= factor;
  }
};

// Many queries: each task takes some of them through all their spans.
template <Float T>
void attend_by_rows(const Cache<T>& cache, int64_t rows) {
  const Attention& op = cache.op;
  const int64_t tiles = ceil_div(rows, kRows), runs = ceil_div(op.tokens, 2 * kPanel);
  parallel(op.kv_heads * runs, [&](int64_t task) {
    const int64_t first = task % runs * 2 * kPanel, last = lesser(op.tokens, first + 2 * kPanel);
    for (int64_t token = first; token < last; ++token) append(op, cache, token, task / runs);
  });
  parallel(op.kv_heads * tiles, [&](int64_t task) {
    const int64_t row = (tiles - 1 - task % tiles) * kRows;  // the longest first
    const Queries<T> queries{cache, task / tiles, row, lesser(kRows, rows - row)};
    Part wholes[kRows];
    queries.attend(queries.first_span(), queries.last_span(), [&](int64_t r, Part part, const float* values) {
      merge(wholes[r], queries.output(r), part, values, op.dim);
    });
    for (int64_t r = 0; r < queries.rows; ++r) queries.finish(r, wholes[r]);
  });
}

// One token: there may be fewer heads than threads, so each span of a head is a task.
template <Float T>
void attend_by_spans(const Cache<T>& cache, int64_t rows) {
  const Attention& op = cache.op;
  auto queries = [&](int64_t head) { return Queries<T>{cache, head, 0, rows}; };
  const int64_t first = queries(0).first_span(), spans = queries(0).last_span() - first, count = op.kv_heads * spans;
  auto* parts = static_cast<Part*>(scratch(Slot::shared, count * rows * (sizeof(Part) + op.dim * sizeof(float))));
  auto* mixed = reinterpret_cast<float*>(parts + count * rows);
  parallel(count, [&](int64_t task) {
    const int64_t head = task / spans, span = first + task % spans;
    if (span == first + spans - 1) append(op, cache, 0, head);  // no other task reads that span, which saves a wait
    queries(head).attend(span, span + 1, [&](int64_t r, Part part, const float* values) {
      parts[task * rows + r] = part;
      memcpy(mixed + (task * rows + r) * op.dim, values, op.dim * sizeof(float));
    });
  });
  for_rows(op.heads, spans * op.dim, [&](int64_t query) {
    const int64_t head = query / rows, r = query % rows;
    Part whole;
    for (int64_t slot = head * spans * rows + r; slot < (head + 1) * spans * rows; slot += rows) {
      merge(whole, queries(head).output(r), parts[slot], mixed + slot * op.dim, op.dim);
    }
    queries(head).finish(r, whole);
  });
}

template <Float T>
void attention_with(const Attention& op) {
  const int64_t rows = op.tokens * (op.heads / op.kv_heads);
  (op.tokens == 1 && rows <= kRows ? attend_by_spans<T> : attend_by_rows<T>)(Cache<T>{op}, rows);
}

void attention(const Attention& op) {
  if (op.type == Float::e4m3) return attention_with<Float::e4m3>(op);
  op.type == Float::f16 ? attention_with<Float::f16>(op) : attention_with<Float::f32>(op);
}

}  // namespace
}  // namespace qtool
