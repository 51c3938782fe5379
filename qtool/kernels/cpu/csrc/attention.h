// Causal attention, softmax(q K^T / sqrt(head_dim)) V, which reads the cache only from a window's start to the token.
// The keys and the values lie in panels, so both products use the float tile of a linear.
//
// The positions are cut into segments with fixed ends. Each segment has a softmax of its own, and the segments are
// merged in order, as in FlashAttention. A segment's keys then stay in L1 for many queries, threads can share one head
// of one token, and the bits are the same however the work is shared.
#pragma once

#include "cache_lookahead.h"
#include "kv_cache.h"
#include "loops.h"
#include "pointwise.h"
#include "scratch.h"
#include "tiles.h"

namespace qtool {
namespace {

constexpr int64_t kQueriesPerTask = 24;
constexpr int kQueriesPerTile = kFloatTile.tokens;
constexpr float kMinusInfinity = -__builtin_inff();

float query_growth(const AttentionExtras& extras, int64_t position) {
  if (extras.growth_length == 0) return 1;
  return 1 + extras.growth * __builtin_logf(1 + position / extras.growth_length);
}

// A tile of few queries leaves registers for more panels. The registers hold the sums of a full tile, so
// queries * panels <= kQueriesPerTile * kFloatTile.panels. Each panel is read as a stream of its own, so where 4 or
// more fit, the tile takes kPrefetchStreams, which is at most 4. Otherwise it takes 2 if it is at most half full.
constexpr int panels_per_tile(int queries) {
  const int panels_that_fit = kQueriesPerTile * kFloatTile.panels / queries;
  if (panels_that_fit >= 4) return kPrefetchStreams;
  return 2 * queries <= kQueriesPerTile ? 2 : 1;
}

// y [queries][16 panels] = x [queries][columns] times the transpose of some panels of the cache, which stand for a
// linear's weight. Each panel is [columns][16]. The strides count elements.
template <Float Type>
void multiply_by_cache(const float* x, int64_t x_stride, int64_t queries, const uint8_t* first_panel,
                       int64_t panel_stride, int64_t panels, int64_t columns, float* y, int64_t y_stride,
                       CacheRuns read_next) {
  CacheLookahead<Type> shared_lookahead(read_next);
  for (int64_t first_query = 0; first_query < queries; first_query += kQueriesPerTile) {
    with_constant<kQueriesPerTile>(queries - first_query, [&](auto tile_queries) NOINLINE {
      constexpr int kQueries = tile_queries.value;
      constexpr int kPanels = panels_per_tile(kQueries);
      // A tile takes one panel from each of kPanels equal runs, because distant places are read fastest.
      const int64_t run_length = ceil_div(panels, kPanels);
      auto lookahead = shared_lookahead;  // A local copy stays in registers.
      const float* inputs[kQueries];
      UNROLL for (int query = 0; query < kQueries; ++query) inputs[query] = x + (first_query + query) * x_stride;
      for (int64_t offset = 0; offset < run_length; ++offset) {
        const auto panel_in = [&](int run) { return minimum(offset + run * run_length, panels - 1); };
        const uint8_t* data[kPanels];
        UNROLL for (int run = 0; run < kPanels; ++run) {
          data[run] = first_panel + panel_in(run) * panel_stride * size_of(Type);
        }
        F32 sums[kQueries][kPanels * kVectorsPerPanel];
        float_tile<Type>(inputs, data, 0, columns, lookahead, sums);
        UNROLL for (int query = 0; query < kQueries; ++query) {
          UNROLL for (int vector = 0; vector < kPanels * kVectorsPerPanel; ++vector) {
            store(y + (first_query + query) * y_stride + panel_in(panel_of(vector)) * kPanel + first_row_of(vector),
                  sums[query][vector]);
          }
        }
      }
      shared_lookahead = lookahead;
    });
  }
}

// A softmax over some of the positions. Their weights are e^(score - max_score), and are not yet divided by their sum.
struct PartialSoftmax {
  float max_score = kMinusInfinity;
  float weight_sum = 0;
};

// Returns e^x for x <= 0. A weight under e^-60 changes nothing, and its products would be subnormal, which is slow.
INLINE F32 exp_or_zero(F32 x) { return x < -60.f ? F32{} : exp_in_range(x); }

// Turns scores[first, end) into weights, and the rest of scores[0, count) into zeros. `count` is whole panels.
PartialSoftmax scores_to_weights(float* scores, int64_t first, int64_t end, int64_t count) {
  if (first >= end) {
    memset(scores, 0, count * sizeof(float));
    return {};
  }
  for (int64_t i = 0; i < first; ++i) scores[i] = kMinusInfinity;
  for (int64_t i = end; i < count; ++i) scores[i] = kMinusInfinity;
  F32 max_scores = splat(kMinusInfinity);
  F32 weight_sums = {};
  for (int64_t i = 0; i < count; i += kLanes) max_scores = maximum(max_scores, load<F32>(scores + i));
  const float max_score = max_of_lanes(max_scores);
  for (int64_t i = 0; i < count; i += kLanes) {
    const F32 weights = exp_or_zero(load<F32>(scores + i) - max_score);
    store(scores + i, weights);
    weight_sums += weights;
  }
  return {max_score, sum_of_lanes(weight_sums)};
}

// Merges a segment's softmax into `merged`, and its weighted sum of values into y. Each side is multiplied by
// e^(its max_score - the larger max_score).
NOINLINE void merge_segment(PartialSoftmax& merged, float* y, PartialSoftmax segment, const float* segment_y,
                            int64_t head_dim) {
  if (segment.weight_sum == 0) return;
  if (merged.weight_sum == 0) {
    merged = segment;
    memcpy(y, segment_y, head_dim * sizeof(float));
    return;
  }
  const float max_score = maximum(merged.max_score, segment.max_score);
  const F32 factors = exp_or_zero(F32{merged.max_score - max_score, segment.max_score - max_score});
  for (int64_t i = 0; i < head_dim; ++i) y[i] = y[i] * factors[0] + segment_y[i] * factors[1];
  merged = {max_score, merged.weight_sum * factors[0] + segment.weight_sum * factors[1]};
}

// A KV head's queries are numbered token * heads_per_kv_head + head. This is `count` of them, from `first_query`.
// The methods count `query` from `first_query`.
template <Float Type>
struct Queries {
  const KvCache<Type>& cache;
  const int64_t kv_head;
  const int64_t first_query;
  const int64_t count;
  const Attention& op = cache.op;
  const int64_t heads_per_kv_head = op.heads / op.kv_heads;
  const int64_t padded_dim = cache.padded_dim;

  int64_t token(int64_t query) const { return (first_query + query) / heads_per_kv_head; }

  int64_t head(int64_t query) const { return kv_head * heads_per_kv_head + (first_query + query) % heads_per_kv_head; }

  // A query sees the positions in [visible_start, visible_end), of which the last is its own.
  int64_t visible_end(int64_t query) const { return op.start + token(query) + 1; }

  int64_t visible_start(int64_t query) const {
    return op.window ? maximum<int64_t>(0, visible_end(query) - op.window) : 0;
  }

  int64_t first_segment() const { return visible_start(0) / kSegment; }

  int64_t end_segment() const { return ceil_div(visible_end(count - 1), kSegment); }

  struct Span {
    int64_t start;
    int64_t length;
  };

  // Only the panels of a segment that some query sees are read.
  Span span_of(int64_t segment) const {
    const int64_t start = maximum(segment * kSegment, visible_start(0) / kPanel * kPanel);
    return {.start = start, .length = minimum((segment + 1) * kSegment, visible_end(count - 1)) - start};
  }

  CacheRuns values_of(int64_t segment) const {
    constexpr int64_t kRowBytes = kPanel * size_of(Type);
    const auto [start, length] = span_of(segment);
    return {
        .first = cache.values(kv_head, start),
        .count = padded_dim / kPanel,
        .bytes = length * kRowBytes,
        .stride = cache.rows * kRowBytes,
    };
  }

  // After a head's last segment, a thread usually goes on to the first of the next head.
  CacheRuns keys_after(int64_t segment) const {
    const bool is_last = segment + 1 == end_segment();
    if (is_last && kv_head + 1 == op.kv_heads) return {};
    const auto [start, length] = span_of(is_last ? first_segment() : segment + 1);
    return {
        .first = cache.keys(is_last ? kv_head + 1 : kv_head, start),
        .count = 1,
        .bytes = round_up(length, kPanel) * op.head_dim * size_of(Type),
    };
  }

  const float* input(int64_t query) const {
    return op.qkv + token(query) * projected_width(op) + head(query) * op.head_dim;
  }

  float* output(int64_t query) const { return op.y + (token(query) * op.heads + head(query)) * op.head_dim; }

  // Calls on_segment(query, its softmax, its weighted sum of values) for each query, in each segment of [first, end).
  template <class OnSegment>
  void attend(int64_t first, int64_t end, const OnSegment& on_segment) const {
    auto* rotated = static_cast<float*>(scratch(Buffer::task, count * (2 * padded_dim + kSegment) * sizeof(float)));
    float* segment_y = rotated + count * padded_dim;
    float* scores = segment_y + count * padded_dim;
    for (int64_t query = 0; query < count; ++query) prefetch_bytes(input(query), op.head_dim * sizeof(float));
    for (int64_t query = 0; query < count; ++query) {
      const int64_t position = visible_end(query) - 1;
      const float scale = cache.scale(kKeys) / __builtin_sqrtf(op.head_dim) * query_growth(op.extras, position);
      normalize_and_rotate(op, input(query), op.q_norm, position, scale, rotated + query * padded_dim);
    }
    for (int64_t segment = first; segment < end; ++segment) {
      const auto [start, length] = span_of(segment);
      const int64_t padded_length = round_up(length, kPanel);

      // scores = q K^T
      multiply_by_cache<Type>(rotated, padded_dim, count, cache.keys(kv_head, start), op.head_dim * kPanel,
                              padded_length / kPanel, op.head_dim, scores, kSegment, values_of(segment));
      PartialSoftmax softmaxes[kQueriesPerTask];
      for (int64_t query = 0; query < count; ++query) {
        float* own_scores = scores + query * kSegment;
        if (op.softcap) rescale(own_scores, padded_length, /*scale=*/1, op.softcap, own_scores);
        softmaxes[query] = scores_to_weights(own_scores, maximum<int64_t>(visible_start(query) - start, 0),
                                             minimum(visible_end(query) - start, length), padded_length);
      }
      // segment_y = weights V. A ring may hold anything before the window, even NaN, which a weight of 0 would keep.
      const int64_t unseen = maximum<int64_t>(visible_start(0) - start, 0);
      multiply_by_cache<Type>(scores + unseen, kSegment, count, cache.values(kv_head, start + unseen),
                              cache.rows * kPanel, padded_dim / kPanel, length - unseen, segment_y, padded_dim,
                              keys_after(segment));
      for (int64_t query = 0; query < count; ++query) {
        on_segment(query, softmaxes[query], segment_y + query * padded_dim);
      }
    }
  }

  // Takes the queries through all their segments, and writes their outputs.
  NOINLINE void attend_to_all() const {
    PartialSoftmax merged[kQueriesPerTask];
    attend(first_segment(), end_segment(), [&](int64_t query, PartialSoftmax segment, const float* segment_y) {
      merge_segment(merged[query], output(query), segment, segment_y, op.head_dim);
    });
    for (int64_t query = 0; query < count; ++query) finish_output(query, merged[query]);
  }

  // Divides a query's output by the sum of its weights, once all its segments are merged, and applies any gate.
  NOINLINE void finish_output(int64_t query, PartialSoftmax merged) const {
    float* y = output(query);
    if (op.extras.sinks) merged.weight_sum += exp(splat(op.extras.sinks[head(query)] - merged.max_score))[0];
    const float factor = cache.scale(kValues) / merged.weight_sum;
    for (int64_t i = 0; i < op.head_dim; ++i) y[i] *= factor;
    if (!op.extras.gated) return;
    const float* gate = op.qkv + (token(query) + 1) * projected_width(op) - (op.heads - head(query)) * op.head_dim;
    for (int64_t i = 0; i < op.head_dim; i += kLanes) {
      const int64_t left = op.head_dim - i;
      store_partial(y + i, load_partial(y + i, left) / (1.f + exp(-load_partial(gate + i, left))), left);
    }
  }
};

// This serves prefill, which has many queries. Each task takes some of them through all their segments.
template <Float Type>
void attend_split_by_queries(const KvCache<Type>& cache, int64_t queries_per_kv_head) {
  // Sixteen neighbouring keys share their cache lines, so a task appends two panels' worth of them. Tasks are cut by
  // token, so two of them share a panel at their border unless `op.start` is a multiple of 16.
  constexpr int64_t kAppendsPerTask = 2 * kPanel;
  const Attention& op = cache.op;
  const int64_t attending_tasks = ceil_div(queries_per_kv_head, kQueriesPerTask);
  const int64_t appending_tasks = op.extras.borrows ? 0 : ceil_div(op.tokens, kAppendsPerTask);
  parallel_for(op.kv_heads * appending_tasks, [&](int64_t task) {
    const int64_t first = task % appending_tasks * kAppendsPerTask;
    const int64_t end = minimum(op.tokens, first + kAppendsPerTask);
    for (int64_t token = first; token < end; ++token) append_to_cache(op, cache, token, task / appending_tasks);
  });
  parallel_for(op.kv_heads * attending_tasks, [&](int64_t task) {
    // The last queries see the most positions. They go first, so that the threads end on short tasks.
    const int64_t first_query = (attending_tasks - 1 - task % attending_tasks) * kQueriesPerTask;
    const Queries<Type> queries{
        .cache = cache,
        .kv_head = task / attending_tasks,
        .first_query = first_query,
        .count = minimum(kQueriesPerTask, queries_per_kv_head - first_query),
    };
    queries.attend_to_all();
  });
}

// This serves decoding, which has few queries. There may be fewer KV heads than threads, so each segment of each KV
// head is a task.
template <Float Type>
void attend_split_by_segments(const KvCache<Type>& cache, int64_t queries_per_kv_head) {
  const Attention& op = cache.op;
  const auto queries_of = [&](int64_t kv_head) {
    return Queries<Type>{.cache = cache, .kv_head = kv_head, .first_query = 0, .count = queries_per_kv_head};
  };
  const int64_t first_segment = queries_of(0).first_segment();
  const int64_t segments = queries_of(0).end_segment() - first_segment;
  const int64_t tasks = op.kv_heads * segments;

  // The results of the segments are [kv_heads][segments][queries_per_kv_head]: first the softmaxes, and then the sums.
  const int64_t bytes = tasks * queries_per_kv_head * (sizeof(PartialSoftmax) + op.head_dim * sizeof(float));
  auto* softmaxes = static_cast<PartialSoftmax*>(scratch(Buffer::shared, bytes));
  auto* segment_ys = reinterpret_cast<float*>(softmaxes + tasks * queries_per_kv_head);
  parallel_for(tasks, [&](int64_t task) {
    const int64_t kv_head = task / segments;
    const int64_t segment = first_segment + task % segments;
    // No other task reads this segment. So this one can append its tokens itself, and no thread waits for that.
    const int64_t first_token = maximum<int64_t>(segment * kSegment - op.start, 0);
    const int64_t end_token = op.extras.borrows ? 0 : minimum((segment + 1) * kSegment - op.start, op.tokens);
    for (int64_t token = first_token; token < end_token; ++token) append_to_cache(op, cache, token, kv_head);
    const auto queries = queries_of(kv_head);
    if (segments == 1) return queries.attend_to_all();
    queries.attend(segment, segment + 1, [&](int64_t query, PartialSoftmax softmax, const float* segment_y) {
      softmaxes[task * queries_per_kv_head + query] = softmax;
      memcpy(segment_ys + (task * queries_per_kv_head + query) * op.head_dim, segment_y, op.head_dim * sizeof(float));
    });
  });
  if (segments == 1) return;

  parallel_for_items(op.kv_heads * queries_per_kv_head, segments * op.head_dim, [&](int64_t item) {
    const int64_t kv_head = item / queries_per_kv_head;
    const int64_t query = item % queries_per_kv_head;
    PartialSoftmax merged;
    for (int64_t result = kv_head * segments * queries_per_kv_head + query;
         result < (kv_head + 1) * segments * queries_per_kv_head; result += queries_per_kv_head) {
      merge_segment(merged, queries_of(kv_head).output(query), softmaxes[result], segment_ys + result * op.head_dim,
                    op.head_dim);
    }
    queries_of(kv_head).finish_output(query, merged);
  });
}

template <Float Type>
void attention_on_cache_of(const Attention& op) {
  const KvCache<Type> cache{op};
  const int64_t queries_per_kv_head = op.tokens * (op.heads / op.kv_heads);
  if (queries_per_kv_head <= kQueriesPerTask) {
    attend_split_by_segments(cache, queries_per_kv_head);
  } else {
    attend_split_by_queries(cache, queries_per_kv_head);
  }
}

// Returns the same call with its norms across all heads already applied, to a copy of its input. Each head would
// otherwise have to read all the others.
Attention after_wide_norms(const Attention& op) {
  const int64_t width = projected_width(op);
  const int64_t query_width = op.heads * op.head_dim;
  float* const normalized = scratch_floats(Buffer::mixer, op.tokens * width);
  parallel_for_items(op.tokens, width, [&](int64_t token) {
    float* const q = normalized + token * width;
    float* const k = q + query_width;
    memcpy(q, op.qkv + token * width, width * sizeof(float));
    if (op.q_norm) rms_norm_of_one(q, op.q_norm, op.eps, query_width, q);
    if (op.k_norm) rms_norm_of_one(k, op.k_norm, op.eps, op.kv_heads * op.head_dim, k);
  });
  Attention rest = op;
  rest.qkv = normalized;
  rest.q_norm = nullptr;
  rest.k_norm = nullptr;
  return rest;
}

void attention(const Attention& given) {
  const Attention op = given.extras.wide_norms ? after_wide_norms(given) : given;
  if (op.cache_type == Float::e4m3) return attention_on_cache_of<Float::e4m3>(op);
  if (op.cache_type == Float::f16) return attention_on_cache_of<Float::f16>(op);
  attention_on_cache_of<Float::f32>(op);
}

}  // namespace
}  // namespace qtool
