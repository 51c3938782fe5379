// Checks the recurrent mixers, as check.cpp describes.
#pragma once

#include "check_support.h"

// Returns the outputs of a sequence. The calls are cut anew for each of the two runs, which must give the same bits.
template <class Op>
static Floats run_recurrent(void (*kernel)(const Op&), Op op, const Floats& projected, int64_t length) {
  Floats state(state_floats(op), NAN);  // Position 0 must ignore what the state holds.
  Floats y(length * output_width(op));
  op.state = state.data();
  run(y, [&] {
    op.start = 0;
    for (const int64_t end : call_ends(length, length)) {
      op.projected = &projected[op.start * projected_width(op)];
      op.y = &y[op.start * output_width(op)];
      op.tokens = end - op.start;
      kernel(op);
      op.start = end;
    }
  });
  return y;
}

// input(token) is the channel's input.
template <class Input>
static double convolved(const Convolution& convolution, int64_t token, int64_t channel, const Input& input) {
  double sum = convolution.bias ? convolution.bias[channel] : 0;
  for (int64_t back = 0; back < convolution.taps && back <= token; ++back) {
    sum += convolution.weight[(convolution.taps - 1 - back) * convolution.channels + channel] * input(token - back);
  }
  return sum;
}

static int64_t recurrent_length() { return one_in(4) ? between(60, 140) : between(1, 20); }

static void check_short_convolution() {
  const int64_t length = recurrent_length();
  const int64_t channels = between(1, 300);
  const int64_t taps = between(1, 5);
  const Floats weight = uniform(taps * channels);
  const Floats bias = uniform(channels);
  const ShortConvolution op{.convolution = {weight.data(), one_in(2) ? bias.data() : nullptr, channels, taps}};
  const Floats projected = uniform(length * projected_width(op));
  const Floats y = run_recurrent(chosen_kernels().mixers.short_convolution, op, projected, length);
  for (int64_t token = 0; token < length; ++token) {
    for (int64_t channel = 0; channel < channels; ++channel) {
      const auto part = [&](int64_t at, int index) { return double(projected[(3 * at + index) * channels + channel]); };
      const auto input = [&](int64_t at) { return part(at, 0) * part(at, 2); };
      const double expected = part(token, 1) * convolved(op.convolution, token, channel, input);
      require(std::abs(y[token * channels + channel] - expected) <= 2e-6, "a short convolution");
    }
  }
}

// Follows one value head through the sequence, a token at a time.
static void check_value_head(const DeltaNet& op, const Floats& projected, const Floats& y, int64_t head) {
  const int64_t width = projected_width(op);
  const int64_t key_head = head / (op.value_heads / op.key_heads);
  std::vector<double> state(op.key_dim * op.value_dim);
  for (int64_t token = 0; token < int64_t(projected.size()) / width; ++token) {
    const auto activated = [&](int64_t first_channel, int64_t count) {
      std::vector<double> values;
      for (int64_t channel = first_channel; channel < first_channel + count; ++channel) {
        const auto input = [&](int64_t at) { return double(projected[at * width + channel]); };
        values.push_back(silu(convolved(op.convolution, token, channel, input)));
      }
      return values;
    };
    const auto unit = [&](std::vector<double> values) {
      const double factor = inverse_rms(values.data(), op.key_dim, 1e-6 / op.key_dim) / std::sqrt(op.key_dim);
      for (double& value : values) value *= factor;
      return values;
    };
    const std::vector<double> q = unit(activated(key_head * op.key_dim, op.key_dim));
    const std::vector<double> k = unit(activated((op.key_heads + key_head) * op.key_dim, op.key_dim));
    const std::vector<double> v = activated(2 * op.key_heads * op.key_dim + head * op.value_dim, op.value_dim);
    const float* z = &projected[token * width + op.convolution.channels];
    const float* b = z + op.value_heads * op.value_dim;
    const float* a = b + op.value_heads;
    const double decay = std::exp(-op.decay_rates[head] * std::log1p(std::exp(double(a[head]) + op.dt_bias[head])));

    std::vector<double> output(op.value_dim);
    for (int64_t column = 0; column < op.value_dim; ++column) {
      double* s = &state[column * op.key_dim];
      double recalled = 0;
      for (int64_t row = 0; row < op.key_dim; ++row) recalled += decay * s[row] * k[row];
      for (int64_t row = 0; row < op.key_dim; ++row) {
        s[row] = decay * s[row] + k[row] * sigmoid(b[head]) * (v[column] - recalled);
        output[column] += s[row] * q[row] / std::sqrt(op.key_dim);
      }
    }
    const double factor = inverse_rms(output.data(), op.value_dim, op.eps);
    for (int64_t column = 0; column < op.value_dim; ++column) {
      const int64_t index = head * op.value_dim + column;
      const double expected = output[column] * factor * op.norm_weight[column] * silu(z[index]);
      require(std::abs(y[token * output_width(op) + index] - expected) <= 2e-5, "DeltaNet");
    }
  }
}

static void check_delta_net() {
  const int64_t length = recurrent_length();
  DeltaNet op{.key_heads = between(1, 3), .key_dim = between(2, 40), .value_dim = between(1, 70), .eps = 1e-3};
  op.value_heads = op.key_heads * between(1, 3);
  op.convolution.channels = 2 * op.key_heads * op.key_dim + output_width(op);
  op.convolution.taps = between(1, 5);
  const Floats weight = uniform(op.convolution.taps * op.convolution.channels);
  const Floats norm_weight = uniform(op.value_dim);
  Floats decay_rates = uniform(op.value_heads);
  Floats dt_bias = uniform(op.value_heads);
  // The heads range from one that forgets nothing to one that forgets all, and some have a softplus of a large number.
  for (float& rate : decay_rates) rate = std::exp(6 * rate - 1);
  for (float& bias : dt_bias) bias *= one_in(4) ? 100 : 1;
  op.convolution.weight = weight.data();
  op.norm_weight = norm_weight.data();
  op.decay_rates = decay_rates.data();
  op.dt_bias = dt_bias.data();
  const Floats projected = uniform(length * projected_width(op));
  const Floats y = run_recurrent(chosen_kernels().mixers.delta_net, op, projected, length);
  for (int64_t head = 0; head < op.value_heads; ++head) check_value_head(op, projected, y, head);
}
