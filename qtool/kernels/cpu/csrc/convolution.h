// The causal depthwise convolution of the recurrent mixers, and LFM2's gated short convolution.
#pragma once

#include "loops.h"
#include "scratch.h"

namespace qtool {
namespace {

// A recurrent mixer takes this many tokens at a time, so that a task's buffers stay in the core's own cache.
constexpr int64_t kRecurrentChunk = 64;

// Some neighbouring channels of a convolution, which one task has to itself.
struct ConvolvedChannels {
  const Convolution convolution;
  float* const history;
  const int64_t first_channel;
  const int64_t width;

  static int64_t buffer_floats(const Convolution& convolution, int64_t tokens, int64_t width) {
    return (convolution.taps - 1 + tokens) * round_up(width, kLanes);
  }

  void forget_history() const {
    for (int64_t row = 0; row < convolution.taps - 1; ++row) memset(history_row(row), 0, width * sizeof(float));
  }

  // Convolves the next tokens, and moves the history past them. The functions read(token, i) and write(token, i, y)
  // handle the vector that starts at channel first_channel + i, which may hang over the end.
  template <class Read, class Write>
  INLINE void convolve(int64_t tokens, float* buffer, const Read& read, const Write& write) const {
    // The history and the inputs are laid end to end, so that no tap needs to ask where its input is.
    const int64_t stride = round_up(width, kLanes);
    const int64_t earlier = convolution.taps - 1;
    for (int64_t row = 0; row < earlier; ++row) {
      for (int64_t i = 0; i < width; i += kLanes) {
        store(buffer + row * stride + i, load_partial(history_row(row) + i, width - i));
      }
    }
    for (int64_t token = 0; token < tokens; ++token) {
      for (int64_t i = 0; i < width; i += kLanes) store(buffer + (earlier + token) * stride + i, read(token, i));
    }
    for (int64_t row = 0; row < earlier; ++row) {
      memcpy(history_row(row), buffer + (tokens + row) * stride, width * sizeof(float));
    }

    const auto convolve_tokens = [&](int64_t first_token, auto count) INLINE_LAMBDA {
      for (int64_t i = 0; i < width; i += kLanes) {
        const int64_t channel = first_channel + i;
        const F32 bias = convolution.bias ? load_partial(convolution.bias + channel, width - i) : F32{};
        F32 sums[count.value];
        UNROLL for (F32& sum : sums) sum = bias;
        for (int64_t tap = 0; tap <= earlier; ++tap) {
          const F32 weight = load_partial(convolution.weight + tap * convolution.channels + channel, width - i);
          const float* x = buffer + (first_token + tap) * stride + i;
          UNROLL for (int token = 0; token < count.value; ++token) {
            sums[token] = multiply_add(weight, load<F32>(x + token * stride), sums[token]);
          }
        }
        UNROLL for (int token = 0; token < count.value; ++token) write(first_token + token, i, sums[token]);
      }
    };
    // A few tokens at a time share each load of a weight, and hide each other's latency.
    constexpr int kTogether = 4;
    int64_t token = 0;
    for (; token + kTogether <= tokens; token += kTogether) convolve_tokens(token, Constant<kTogether>{});
    for (; token < tokens; ++token) convolve_tokens(token, Constant<1>{});
  }

  float* history_row(int64_t row) const { return history + row * convolution.channels + first_channel; }
};

void short_convolution(const ShortConvolution& op) {
  constexpr int64_t kChannelsPerTask = 128;
  const int64_t channels = op.convolution.channels;
  parallel_for_items(ceil_div(channels, kChannelsPerTask), op.tokens * kChannelsPerTask, [&](int64_t task) {
    const int64_t first_channel = task * kChannelsPerTask;
    const int64_t width = minimum(kChannelsPerTask, channels - first_channel);
    const ConvolvedChannels own{op.convolution, op.state, first_channel, width};
    const int64_t floats = own.buffer_floats(op.convolution, minimum(op.tokens, kRecurrentChunk), width);
    float* const buffer = scratch_floats(Buffer::task, floats);
    if (op.start == 0) own.forget_history();
    for (int64_t first_token = 0; first_token < op.tokens; first_token += kRecurrentChunk) {
      // The parts of a token's row are numbered 0 for B, 1 for C and 2 for x.
      const auto part = [&](int index, int64_t token, int64_t i) INLINE_LAMBDA {
        const float* row = op.projected + (first_token + token) * projected_width(op);
        return load_partial(row + index * channels + first_channel + i, width - i);
      };
      const auto read = [&](int64_t token, int64_t i) INLINE_LAMBDA { return part(0, token, i) * part(2, token, i); };
      const auto write = [&](int64_t token, int64_t i, F32 y) INLINE_LAMBDA {
        store_partial(op.y + (first_token + token) * channels + first_channel + i, part(1, token, i) * y, width - i);
      };
      own.convolve(minimum(kRecurrentChunk, op.tokens - first_token), buffer, read, write);
    }
  });
}

}  // namespace
}  // namespace qtool
