// Times every call of a kernel, by its shape. It is linked in with --wrap, so that the ops get their kernels from here.
#include <chrono>
#include <map>
#include <sstream>
#include <string>
#include <tuple>

#include "kernels.h"

using namespace qtool;

// The linker knows qtool::chosen_kernels() by its mangled name.
extern "C" const Kernels& __real__ZN5qtool14chosen_kernelsEv();

namespace {

struct Total {
  double calls;
  double seconds;
  double bytes;
  double multiply_adds;
};

// A shape is a kernel's name and two sizes.
using Shape = std::tuple<const char*, int64_t, int64_t>;

std::map<Shape, Total> totals;
Kernels real_kernels;
Kernels timed_kernels;

template <class Body>
void record(Shape shape, double bytes, double multiply_adds, const Body& body) {
  const auto started = std::chrono::steady_clock::now();
  body();
  const std::chrono::duration<double> taken = std::chrono::steady_clock::now() - started;
  Total& total = totals[shape];
  total.calls += 1;
  total.seconds += taken.count();
  total.bytes += bytes;
  total.multiply_adds += multiply_adds;
}

double bytes_per_weight(const Matrix& weight) {
  if (!weight.scales) return size_of(weight.type);
  const double code_bytes = weight.bits == 4 ? 0.5 : 1;
  const double group_bytes = size_of(weight.type) + (weight.zeros ? 1 : 0);
  return code_bytes + group_bytes / weight.group_size;
}

void timed_linear(const Linear& op) {
  const double weights = op.weight.rows * op.weight.columns;
  record({"linear", op.weight.rows, op.weight.columns}, weights * bytes_per_weight(op.weight), weights * op.tokens,
         [&] { real_kernels.linear(op); });
}

void timed_experts_product(const ExpertsProduct& op) {
  const Matrix& weight = op.stacked.first.weight;
  const double weights = weight.rows * weight.columns;
  double choices = 0;
  for (int64_t batch = 0; batch < op.batch_count; ++batch) choices += op.batches[batch].choices;
  const double bytes = op.batch_count * weights * bytes_per_weight(weight);
  record({"experts", weight.rows, weight.columns}, bytes, weights * choices, [&] { real_kernels.experts_product(op); });
}

// The work is counted as if there were no sliding window.
void timed_attention(const Attention& op) {
  const double bytes = 2. * (op.start + op.tokens) * op.kv_heads * op.head_dim * size_of(op.cache_type);
  const double mean_positions_seen = op.start + (op.tokens + 1) / 2.;
  const double multiply_adds = 2. * op.tokens * mean_positions_seen * op.heads * op.head_dim;
  record({"attention", op.heads, op.head_dim}, bytes, multiply_adds, [&] { real_kernels.mixers.attention(op); });
}

// The state is read and written once a call. A token makes four multiplications with each of its elements.
void timed_delta_net(const DeltaNet& op) {
  const double bytes = 2. * state_floats(op) * sizeof(float);
  const double multiply_adds = 4. * op.tokens * op.value_heads * op.key_dim * op.value_dim;
  record({"delta_net", op.value_heads, op.value_dim}, bytes, multiply_adds, [&] { real_kernels.mixers.delta_net(op); });
}

void timed_short_convolution(const ShortConvolution& op) {
  const int64_t channels = op.convolution.channels;
  const int64_t taps = op.convolution.taps;
  const double bytes = (2. * state_floats(op) + taps * channels) * sizeof(float);
  record({"convolution", channels, taps}, bytes, op.tokens * taps * channels,
         [&] { real_kernels.mixers.short_convolution(op); });
}

}  // namespace

extern "C" const Kernels& __wrap__ZN5qtool14chosen_kernelsEv() {
  real_kernels = __real__ZN5qtool14chosen_kernelsEv();
  timed_kernels = real_kernels;
  timed_kernels.linear = timed_linear;
  timed_kernels.experts_product = timed_experts_product;
  timed_kernels.mixers.attention = timed_attention;
  timed_kernels.mixers.delta_net = timed_delta_net;
  timed_kernels.mixers.short_convolution = timed_short_convolution;
  return timed_kernels;
}

// Returns a line for each shape that has run since the last call: name, calls, seconds, bytes and multiply-adds.
extern "C" __attribute__((visibility("default"))) const char* take_totals() {
  static std::string text;
  std::ostringstream lines;
  for (const auto& [shape, total] : totals) {
    const auto& [kernel, first_size, second_size] = shape;
    lines << kernel << ' ' << first_size << 'x' << second_size << ',' << total.calls << ',' << total.seconds << ','
          << total.bytes << ',' << total.multiply_adds << '\n';
  }
  totals.clear();
  text = lines.str();
  return text.c_str();
}
