// Checks the arguments of the recurrent mixers, as arguments.h does those of a linear. Each function returns the part
// of a call that is the same in every call of the block, for every sequence.
#pragma once

#include "arguments.h"

namespace qtool {
namespace {

inline Convolution checked_convolution(Array weight, Array bias, int64_t channels) {
  const int64_t taps = weight.size_in_bytes / size_of(Float::f32) / channels;
  require(taps > 0, "a convolution needs a tap for each channel");
  return {
      .weight = weight.floats(taps * channels),
      .bias = bias.optional_floats(channels),
      .channels = channels,
      .taps = taps,
  };
}

inline ShortConvolution checked_short_convolution(int64_t projected_width, Array weight, Array bias) {
  require(projected_width > 0 && projected_width % 3 == 0, "not a short convolution's shapes");
  return {.convolution = checked_convolution(weight, bias, projected_width / 3)};
}

struct DeltaNetArguments {
  int64_t projected_width;
  int64_t key_heads;
  int64_t value_heads;
  int64_t key_dim;
  int64_t value_dim;
  float eps;
  Array taps;
  Array decay_rates;
  Array dt_bias;
  Array norm_weight;
};

inline DeltaNet checked_delta_net(const DeltaNetArguments& given) {
  constexpr const char* kWrongShapes = "not a DeltaNet layer's shapes";
  // The bounds keep the products below from overflowing.
  for (const int64_t size : {given.key_heads, given.value_heads, given.key_dim, given.value_dim}) {
    require(size > 0 && size <= given.projected_width, kWrongShapes);
  }
  const int64_t channels = 2 * given.key_heads * given.key_dim + given.value_heads * given.value_dim;
  const DeltaNet op{
      .convolution = checked_convolution(given.taps, /*bias=*/{}, channels),
      .decay_rates = given.decay_rates.floats(given.value_heads),
      .dt_bias = given.dt_bias.floats(given.value_heads),
      .norm_weight = given.norm_weight.floats(given.value_dim),
      .key_heads = given.key_heads,
      .value_heads = given.value_heads,
      .key_dim = given.key_dim,
      .value_dim = given.value_dim,
      .eps = given.eps,
  };
  require(op.value_heads % op.key_heads == 0 && projected_width(op) == given.projected_width, kWrongShapes);
  return op;
}

}  // namespace
}  // namespace qtool
