// Checks attention, as check.cpp describes.
#pragma once

#include "check_support.h"

// A block of attention on random inputs and weights, with a random choice of extras.
struct AttentionBlock {
  Attention op;
  Floats qkv;
  Floats q_norm;
  Floats k_norm;
  Floats sinks;

  // `shared` has the fields in which a block must agree with one that borrows its cache.
  AttentionBlock(const Attention& shared, int64_t length, bool borrows) : op(shared) {
    op.extras = {
        .gated = one_in(3),
        .wide_norms = one_in(3),
        .value_norm = !borrows && one_in(3),
        .borrows = borrows,
        .growth = 0.3,
        .growth_length = one_in(3) ? between(1, length) : 0,
    };
    qkv = uniform(length * projected_width(op));
    if (one_in(2)) {
      q_norm = uniform((op.extras.wide_norms ? op.heads : 1) * op.head_dim);
      k_norm = uniform((op.extras.wide_norms ? op.kv_heads : 1) * op.head_dim);
      op.q_norm = q_norm.data();
      op.k_norm = borrows ? nullptr : k_norm.data();
    }
    if (one_in(3)) {
      sinks = uniform(op.heads);
      op.extras.sinks = sinks.data();
    }
  }

  void attend(int64_t start, int64_t end, float* y) const {
    Attention call = op;
    call.qkv = &qkv[start * projected_width(op)];
    call.y = y + start * op.heads * op.head_dim;
    call.start = start;
    call.tokens = end - start;
    chosen_kernels().mixers.attention(call);
  }

  // `index` counts through a token's heads of q, k, v and the gate.
  const float* head_at(int64_t token, int64_t index) const {
    return &qkv[token * projected_width(op) + index * op.head_dim];
  }

  // Returns a head of q or of k after its norm and RoPE. Those are the `count` heads from `first` on.
  std::vector<double> rotated(int64_t token, int64_t first, int64_t count, int64_t head, const float* norm) const {
    const float* own = head_at(token, first + head);
    std::vector<double> x(own, own + op.head_dim);
    if (norm) {
      const bool wide = op.extras.wide_norms;
      const double factor = inverse_rms(wide ? head_at(token, first) : own, (wide ? count : 1) * op.head_dim, op.eps);
      for (int64_t i = 0; i < op.head_dim; ++i) x[i] *= factor * norm[(wide ? head * op.head_dim : 0) + i];
    }
    const int64_t half = op.head_dim / 2;
    const float* cos = op.rope + token * op.rope_stride;
    const float* sin = cos + half;
    for (int64_t i = 0; i < half; ++i) {
      const double a = x[i];
      const double b = x[half + i];
      x[i] = a * cos[i] - b * sin[i];
      x[half + i] = b * cos[i] + a * sin[i];
    }
    return x;
  }

  // Returns one head's output. The keys and the values are those of `owner`.
  std::vector<double> expected(int64_t token, int64_t head, const AttentionBlock& owner) const {
    const AttentionExtras& extras = op.extras;
    const int64_t kv_head = head / (op.heads / op.kv_heads);
    const std::vector<double> query = rotated(token, 0, op.heads, head, op.q_norm);
    const double growth = extras.growth_length ? 1 + extras.growth * std::log(1 + token / extras.growth_length) : 1;
    std::vector<double> y(op.head_dim);
    double weight_sum = extras.sinks ? std::exp(extras.sinks[head]) : 0;
    for (int64_t other = op.window ? std::max<int64_t>(0, token + 1 - op.window) : 0; other <= token; ++other) {
      const std::vector<double> key = owner.rotated(other, op.heads, op.kv_heads, kv_head, owner.op.k_norm);
      double score = 0;
      for (int64_t i = 0; i < op.head_dim; ++i) score += query[i] * key[i];
      const double weight = std::exp(score * growth / std::sqrt(op.head_dim));
      const float* value = owner.head_at(other, op.heads + op.kv_heads + kv_head);
      const double factor = owner.op.extras.value_norm ? inverse_rms(value, op.head_dim, op.eps) : 1;
      for (int64_t i = 0; i < op.head_dim; ++i) y[i] += weight * factor * value[i];
      weight_sum += weight;
    }
    const int64_t first_gate = op.heads + (extras.borrows ? 0 : 2 * op.kv_heads);
    for (int64_t i = 0; i < op.head_dim; ++i) {
      y[i] *= (extras.gated ? sigmoid(head_at(token, first_gate + head)[i]) : 1) / weight_sum;
    }
    return y;
  }
};

// Runs a sequence in several calls through a block, and through one that borrows its cache.
static void check_attention() {
  constexpr int kRingRows = kRingSlack + kSegment;
  const bool is_ring = one_in(12);
  const bool has_wide_heads = !is_ring && one_in(12);
  const int64_t kv_heads = is_ring ? 1 : between(1, 3);
  const int64_t head_dim = has_wide_heads ? 512 : 2 * between(1, 20);
  int64_t length = !has_wide_heads && one_in(4) ? between(250, 290) : between(2, 40);
  int64_t window = one_in(2) ? between(1, length) : 0;
  if (is_ring) {
    length = between(kRingRows, 2 * kRingRows + 40);
    window = one_in(2) ? kRingRows - kRingSlack : between(1, 40);
  }
  const Floats rope = uniform(length * head_dim);
  Attention shared{
      .rope = rope.data(),
      .cache_type = one_in(2) ? Float::f16 : Float::f32,
      .cache_rows = is_ring ? kRingRows : length,
      .heads = kv_heads * between(1, 4),
      .kv_heads = kv_heads,
      .head_dim = head_dim,
      .rope_stride = head_dim,
      .window = window,
      .eps = 0.01,
  };
  Bytes cache(cache_bytes(shared), 0xff);  // Memory that was never written may hold NaN.
  shared.cache = cache.data();
  const AttentionBlock blocks[] = {{shared, length, /*borrows=*/false}, {shared, length, /*borrows=*/true}};
  const int64_t floats_per_block = length * shared.heads * head_dim;
  Floats y(2 * floats_per_block);
  // The calls are cut anew for each of the two runs, which must give the same bits.
  run(y, [&] {
    int64_t start = 0;
    for (const int64_t end : call_ends(length, std::min(length, kRingSlack))) {
      for (int block = 0; block < 2; ++block) blocks[block].attend(start, end, &y[block * floats_per_block]);
      start = end;
    }
  });

  const double tolerance = shared.cache_type == Float::f16 ? 3e-3 : 1e-5;
  for (int block = 0; block < 2; ++block) {
    for (const int64_t token : {int64_t(between(0, length - 1)), length - 1}) {
      for (int64_t head = 0; head < shared.heads; ++head) {
        const std::vector<double> expected = blocks[block].expected(token, head, blocks[0]);
        const float* found = &y[block * floats_per_block + (token * shared.heads + head) * head_dim];
        for (int64_t i = 0; i < head_dim; ++i) require(std::abs(found[i] - expected[i]) <= tolerance, "attention");
      }
    }
  }
}
