// Gated DeltaNet. q, k and v pass a convolution and SiLU. q and k are then scaled to length 1, and q is divided by
// sqrt(key_dim). Each value head has a state S [key_dim][value_dim], which each token updates and reads:
//
//   decay = exp(-decay_rate softplus(a + dt_bias))
//   u = sigmoid(b) (v - decay S^T k)
//   S = decay S + k u^T
//   y = rms_norm(S^T q) silu(z)
//
// No column of S depends on another. So a strip of columns stays in L1 while a whole chunk of tokens passes through it,
// and each token makes one pass over the strip. Every token does the same arithmetic wherever it lies in its chunk, so
// the bits do not depend on how a sequence is cut. The matrix (WY) form of the rule would lose that.
#pragma once

#include "convolution.h"
#include "pointwise.h"
#include "tiles.h"

namespace qtool {
namespace {

// A strip is this many panels wide. It has at least two vectors to a row, so that enough sums are under way at once.
constexpr int kStripPanels = kVectorsPerPanel == 1 ? 2 : 1;

// What the rule needs of a chunk's tokens, for one value head.
struct DeltaInputs {
  const float* queries;  // [tokens][key_stride]
  const float* keys;     // [tokens][key_stride]
  float* values;         // [tokens][value_stride]. S^T q takes the place of each.
  int64_t tokens;
  int64_t key_dim;
  int64_t key_stride;
  int64_t value_stride;
  float decays[kRecurrentChunk];
  float betas[kRecurrentChunk];  // These are sigmoid(b).
  // The parts of the op's input that the task reads next, each for `tokens` rows that lie `projected_width` apart.
  // The scan leaves memory idle, so it fetches them.
  const float* upcoming[4];
  int64_t projected_width;
};

// Takes a chunk through the strip of S that starts at `first_column`.
template <int Panels>
NOINLINE void scan_strip(const DeltaInputs& inputs, float* matrix, int64_t first_column) {
  constexpr int kVectors = Panels * kVectorsPerPanel;
  const int64_t key_dim = inputs.key_dim;
  float* const strip = matrix + first_column * key_dim;
  const auto address = [&](int64_t row, int vector) INLINE_LAMBDA {
    return strip + (panel_of(vector) * key_dim + row) * kPanel + first_row_of(vector);
  };
  // Decoding waits for the state to come from memory. So the first and the last pass each fetch half of the next strip.
  const auto prefetch_next_strip = [&](int64_t row, int half) INLINE_LAMBDA {
    __builtin_prefetch(strip + Panels * key_dim * kPanel + (half * key_dim + row) * Panels * kPanel / 2);
  };

  // This is S^T k for the next token, before its decay.
  F32 recalled[kVectors] = {};
  for (int64_t row = 0; row < key_dim; ++row) {
    prefetch_next_strip(row, /*half=*/0);
    UNROLL for (int vector = 0; vector < kVectors; ++vector) {
      recalled[vector] = multiply_add(load<F32>(address(row, vector)), splat(inputs.keys[row]), recalled[vector]);
    }
  }

  // One pass updates the strip, and reads it with the token's query and with the next token's key.
  const auto update = [&](int64_t token, auto is_last) INLINE_LAMBDA {
    const float* const query = inputs.queries + token * inputs.key_stride;
    const float* const key = inputs.keys + token * inputs.key_stride;
    const float* const next_key = key + inputs.key_stride;
    float* const value = inputs.values + token * inputs.value_stride + first_column;
    const F32 decay = splat(inputs.decays[token]);
    F32 u[kVectors];
    F32 outputs[kVectors] = {};
    UNROLL for (int vector = 0; vector < kVectors; ++vector) {
      u[vector] = multiply_add(-decay, recalled[vector], load<F32>(value + vector * kLanes)) * inputs.betas[token];
      recalled[vector] = F32{};
    }
    for (int64_t row = 0; row < key_dim; ++row) {
      const F32 q = splat(query[row]);
      const F32 k = splat(key[row]);
      const F32 next_k = is_last.value ? F32{} : splat(next_key[row]);
      if (is_last.value) prefetch_next_strip(row, /*half=*/1);
      F32 states[kVectors];
      UNROLL for (int vector = 0; vector < kVectors; ++vector) states[vector] = load<F32>(address(row, vector));
      UNROLL for (int vector = 0; vector < kVectors; ++vector) {
        const F32 state = multiply_add(k, u[vector], states[vector] * decay);
        store(address(row, vector), state);
        outputs[vector] = multiply_add(state, q, outputs[vector]);
        if (!is_last.value) recalled[vector] = multiply_add(state, next_k, recalled[vector]);
      }
    }
    UNROLL for (int vector = 0; vector < kVectors; ++vector) store(value + vector * kLanes, outputs[vector]);
  };
  for (int64_t token = 0; token + 1 < inputs.tokens; ++token) {
    for (const float* part : inputs.upcoming) {
      UNROLL for (int panel = 0; panel < Panels; ++panel) {
        const float* const line = part + token * inputs.projected_width + first_column + panel * kPanel;
        prefetch_to_l2(reinterpret_cast<const uint8_t*>(line));
      }
    }
    update(token, Constant<false>{});
  }
  update(inputs.tokens - 1, Constant<true>{});
}

// Writes silu(convolution(x)) for some channels to y [tokens][stride], whose rows are filled up with zeros.
NOINLINE void convolve_with_silu(const ConvolvedChannels channels, const float* x, int64_t x_stride, int64_t tokens,
                                 float* buffer, float* y, int64_t y_stride) {
  const int64_t width = channels.width;
  const float* const first_input = x + channels.first_channel;
  const auto read = [&](int64_t token, int64_t i) INLINE_LAMBDA {
    return load_partial(first_input + token * x_stride + i, width - i);
  };
  const auto write = [&](int64_t token, int64_t i, F32 sum) INLINE_LAMBDA {
    store(y + token * y_stride + i, silu_times(sum, splat(1.f)));
  };
  channels.convolve(tokens, buffer, read, write);
  for (int64_t i = round_up(width, kLanes); i < y_stride; i += kLanes) {
    for (int64_t token = 0; token < tokens; ++token) store(y + token * y_stride + i, F32{});
  }
}

// Scales each row of x [tokens][stride] to this length.
NOINLINE void scale_to_length(float* x, int64_t tokens, int64_t stride, float length) {
  constexpr float kEps = 1e-6f;  // The model's definition fixes this one, whatever its norms have.
  for (float* row = x; row < x + tokens * stride; row += stride) {
    const float factor = length / __builtin_sqrtf(sum_of_squares(row, stride) + kEps);
    for (int64_t i = 0; i < stride; i += kLanes) store(row + i, load<F32>(row + i) * factor);
  }
}

float decay_of(float a_plus_bias, float rate) {
  // Above this bound softplus(x) is x in float32, and e^x would soon overflow.
  constexpr float kLinearFrom = 20;
  // A decay under e^-60 leaves nothing of the state but subnormal numbers, which are slow.
  constexpr float kForgetsFrom = 60;
  const float softplus = a_plus_bias > kLinearFrom ? a_plus_bias : __builtin_log1pf(__builtin_expf(a_plus_bias));
  return rate * softplus > kForgetsFrom ? 0 : __builtin_expf(-rate * softplus);
}

// One key head and the value heads that it serves. They share nothing with any other head, so they make one task.
class KeyHead {
 public:
  KeyHead(const DeltaNet& op, int64_t key_head) : op_(op), key_head_(key_head) {
    const int64_t tokens = minimum(op.tokens, kRecurrentChunk);
    const int64_t widest = maximum(op.key_dim, op.value_dim);
    const int64_t buffer_floats = ConvolvedChannels::buffer_floats(op.convolution, tokens, widest);
    queries_ = scratch_floats(Buffer::task, tokens * (2 * key_stride_ + value_stride_) + buffer_floats);
    keys_ = queries_ + tokens * key_stride_;
    values_ = keys_ + tokens * key_stride_;
    buffer_ = values_ + tokens * value_stride_;
  }

  void run_chunk(int64_t first_token, int64_t tokens) const {
    convolve(first_token, tokens, query_column(key_head_), op_.key_dim, queries_);
    convolve(first_token, tokens, key_column(key_head_), op_.key_dim, keys_);
    scale_to_length(queries_, tokens, key_stride_, 1 / __builtin_sqrtf(op_.key_dim));
    scale_to_length(keys_, tokens, key_stride_, 1);
    for (int64_t head = key_head_ * served_; head < (key_head_ + 1) * served_; ++head) {
      convolve(first_token, tokens, value_column(head), op_.value_dim, values_);
      scan(first_token, tokens, head);
      write_outputs(first_token, tokens, head);
    }
  }

 private:
  const float* projected(int64_t token) const { return op_.projected + token * projected_width(op_); }

  // These say where a head's part of a token starts. The first three are also channels of the convolution.
  int64_t query_column(int64_t key_head) const { return key_head * op_.key_dim; }
  int64_t key_column(int64_t key_head) const { return query_column(op_.key_heads + key_head); }
  int64_t value_column(int64_t head) const { return key_column(op_.key_heads) + head * op_.value_dim; }
  int64_t z_column(int64_t head) const { return value_column(op_.value_heads + head); }

  void convolve(int64_t first_token, int64_t tokens, int64_t first_channel, int64_t width, float* y) const {
    float* const history = op_.state + op_.value_heads * floats_per_matrix(op_);
    const ConvolvedChannels channels{op_.convolution, history, first_channel, width};
    if (op_.start + first_token == 0) channels.forget_history();
    convolve_with_silu(channels, projected(first_token), projected_width(op_), tokens, buffer_, y,
                       round_up(width, kPanel));
  }

  void scan(int64_t first_token, int64_t tokens, int64_t head) const {
    DeltaInputs inputs{
        .queries = queries_,
        .keys = keys_,
        .values = values_,
        .tokens = tokens,
        .key_dim = op_.key_dim,
        .key_stride = key_stride_,
        .value_stride = value_stride_,
        .projected_width = projected_width(op_),
    };
    // After its last chunk, a thread most likely goes on to the first chunk of the next head.
    const int64_t is_last = first_token + tokens == op_.tokens;
    const float* const next_chunk = projected(is_last ? 0 : first_token + tokens);
    inputs.upcoming[0] = projected(first_token) + z_column(head);
    inputs.upcoming[1] = next_chunk + query_column(key_head_ + is_last);
    inputs.upcoming[2] = next_chunk + key_column(key_head_ + is_last);
    inputs.upcoming[3] = next_chunk + value_column(head + is_last * served_);
    for (int64_t token = 0; token < tokens; ++token) {
      const float* b = projected(first_token + token) + z_column(op_.value_heads);
      const float* a = b + op_.value_heads;
      inputs.betas[token] = 1 / (1 + __builtin_expf(-b[head]));
      inputs.decays[token] = decay_of(a[head] + op_.dt_bias[head], op_.decay_rates[head]);
    }
    float* const matrix = op_.state + head * floats_per_matrix(op_);
    if (op_.start + first_token == 0) memset(matrix, 0, floats_per_matrix(op_) * sizeof(float));
    for (int64_t column = 0; column < value_stride_; column += kStripPanels * kPanel) {
      with_constant<kStripPanels>((value_stride_ - column) / kPanel, [&](auto panels) {
        scan_strip<panels.value>(inputs, matrix, column);
      });
    }
  }

  // y = rms_norm(S^T q) silu(z)
  void write_outputs(int64_t first_token, int64_t tokens, int64_t head) const {
    const int64_t width = op_.value_dim;
    for (int64_t token = 0; token < tokens; ++token) {
      float* const output = values_ + token * value_stride_;
      rms_norm_of_one(output, op_.norm_weight, op_.eps, width, output);
      const float* z = projected(first_token + token) + z_column(head);
      float* const y = op_.y + ((first_token + token) * op_.value_heads + head) * width;
      for (int64_t i = 0; i < width; i += kLanes) {
        store_partial(y + i, silu_times(load_partial(z + i, width - i), load<F32>(output + i)), width - i);
      }
    }
  }

  const DeltaNet& op_;
  const int64_t key_head_;
  const int64_t served_ = op_.value_heads / op_.key_heads;
  const int64_t key_stride_ = round_up(op_.key_dim, kPanel);
  const int64_t value_stride_ = round_up(op_.value_dim, kPanel);
  float* queries_;
  float* keys_;
  float* values_;
  float* buffer_;  // The convolution works in this.
};

void delta_net(const DeltaNet& op) {
  parallel_for(op.key_heads, [&](int64_t key_head) {
    const KeyHead head(op, key_head);
    for (int64_t first_token = 0; first_token < op.tokens; first_token += kRecurrentChunk) {
      head.run_chunk(first_token, minimum(kRecurrentChunk, op.tokens - first_token));
    }
  });
}

}  // namespace
}  // namespace qtool
