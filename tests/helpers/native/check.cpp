// Seeded cases for the kernels without torch, so that they can run under an emulator: `check CASES`.
// The references are scalar, in double, and written from the layouts in kernels.h.
#include <algorithm>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <random>
#include <thread>
#include <vector>

#include "kernels.h"

using namespace qtool;
using Floats = std::vector<float>;
using Bytes = std::vector<uint8_t>;

static int threads;
static std::mt19937 generator;

int qtool::host_threads() { return threads; }

void qtool::host_fork(int count, Task task, const void* context) {
  std::vector<std::jthread> others;
  for (int i = 1; i < count; ++i) others.emplace_back(task, context, i);
  task(context, 0);
}

static int between(int low, int high) { return low + generator() % (high - low + 1); }

static Floats uniform(int64_t count) {
  Floats values(count);
  for (float& value : values) value = between(-1000, 1000) / 1000.f;
  return values;
}

static void require(bool holds, const char* what) {
  if (!holds) printf("failed: %s\n", what), exit(1);
}

// Appends a random number of this type, and returns its value.
static double append_float(Bytes& bytes, Float type) {
  const int exponents[] = {8, 5, 8, 4}, e = exponents[int(type)], m = 8 * size_of(type) - 1 - e;
  const uint32_t sign = between(0, 1), fraction = generator() % (1u << m), power = between(0, 5);
  const uint32_t bits = sign << (e + m) | ((1 << (e - 1)) - 1 - power) << m | fraction;
  for (int i = 0; i < size_of(type); ++i) bytes.push_back(bits >> 8 * i);
  return (sign ? -1 : 1) * std::ldexp(1 + fraction / double(1u << m), -int(power));
}

struct Weight {
  Bytes data, scales;
  std::vector<int8_t> zeros;
  std::vector<double> values, sizes;  // [padded rows][columns]; a size bounds the terms that make up a value
  Matrix matrix;

  Weight(int64_t rows, int64_t groups, int64_t group, int bits, bool fp8, bool asymmetric, Float type) {
    const int64_t columns = groups * group;
    sizes.resize(round_up(rows, kPanel) * columns), values.resize(sizes.size());
    for (int64_t panel = 0; panel < rows; panel += kPanel) {
      for (int64_t g = 0; g < groups; ++g) {
        double scale[kPanel];
        int zero[kPanel];
        for (int lane = 0; lane < kPanel; ++lane) {
          scale[lane] = bits || fp8 ? append_float(scales, type) : 1;
          zeros.push_back(zero[lane] = asymmetric ? between(-8, 7) : 0);
        }
        const size_t start = data.size();
        for (int64_t i = 0; i < round_up(group, 8) * 2 * bits; ++i) data.push_back(generator());
        for (int64_t k = 0; k < group; ++k) {
          for (int lane = 0; lane < kPanel; ++lane) {
            const double code = bits == 4   ? (data[start + k / 8 * 64 + lane * 4 + k % 4] >> (k & 4) & 15) - 8
                                : bits == 8 ? int8_t(data[start + k / 2 * 32 + lane * 2 + k % 2])
                                            : append_float(data, fp8 ? Float::e4m3 : type);
            const int64_t at = (panel + lane) * columns + g * group + k;
            values[at] = (code - zero[lane]) * scale[lane];
            sizes[at] = (std::abs(code) + std::abs(zero[lane])) * std::abs(scale[lane]);
          }
        }
      }
    }
    const uint8_t* stored = scales.empty() ? nullptr : scales.data();
    matrix = {data.data(), stored, asymmetric ? zeros.data() : nullptr, type, bits, rows, columns, group};
  }
};

// Runs the op on several numbers of threads, which must all give the same bits.
template <class Body>
static void run(Floats& y, const Body& body) {
  threads = 1, body();
  const Floats alone = y;
  std::fill(y.begin(), y.end(), NAN);
  threads = between(0, 7) ? between(2, 5) : 64, with_team(body);
  require(y == alone, "the same result on any number of threads");
}

static void check_linear() {
  const int bits = between(0, 2) * 4, groups[] = {8, 13, 32, 32, 64, 128};
  const bool gated = between(0, 3) == 0, fp8 = !bits && between(0, 1);
  const int64_t outputs = gated ? kPanel * between(1, 9) : between(1, 300), rows = outputs << gated;
  const int64_t tokens = between(0, 1) ? 1 : between(2, 14), group = groups[between(0, 5)];
  const Weight w(rows, bits ? between(1, 3) : 1, group, bits, fp8, bits && between(0, 1), Float(between(0, 2)));
  const int64_t columns = w.matrix.columns;
  // Each run of 8 in a group starts with the largest code, so rounding to int8 or int16 changes nothing.
  const int top = bits == 8 ? 32767 : 127;
  Floats x(tokens * columns), bias = uniform(rows), residual = uniform(tokens * outputs), y(residual.size());
  for (size_t i = 0; i < x.size(); ++i) x[i] = (i % group % 8 ? between(-top, top) : top) / (top + 1.f);
  Linear op{w.matrix, bias.data(), Rounding::none, nullptr, x.data(), gated ? nullptr : residual.data()};
  op.y = y.data(), op.tokens = tokens, op.y_stride = outputs, op.gated = gated;
  run(y, [&] { kernels().linear(op); });
  for (int64_t at = 0; at < tokens * outputs; ++at) {
    double sums[2], sizes[2] = {2, 2};
    for (int half = 0; half <= gated; ++half) {
      const int64_t row = at % outputs + half * outputs;
      sums[half] = bias[row];
      for (int64_t k = 0; k < columns; ++k) {
        const double input = x[at / outputs * columns + k];
        sums[half] += input * w.values[row * columns + k], sizes[half] += std::abs(input) * w.sizes[row * columns + k];
      }
    }
    const double expected = gated ? sums[0] / (1 + std::exp(-sums[0])) * sums[1] : sums[0] + residual[at];
    require(std::abs(y[at] - expected) <= 2e-6 * sizes[0] * (gated ? sizes[1] : 1), "a product");
  }
  Floats row(columns);
  kernels().read_row(w.matrix, rows - 1, row.data());
  for (int64_t k = 0; k < columns; ++k) require(row[k] == float(w.values[(rows - 1) * columns + k]), "a row");
}

static void check_attention() {
  const int64_t kv_heads = between(1, 3), share = between(1, 4), heads = kv_heads * share, dim = 2 * between(1, 20);
  const int64_t length = between(0, 3) ? between(2, 40) : between(250, 290), width = (heads + 2 * kv_heads) * dim;
  const int64_t window = between(0, 1) * between(1, length), last = between(0, 1) ? 1 : between(1, length - 1);
  const Float type = Float(between(0, 1));
  const Floats qkv = uniform(length * width), rope = uniform(length * dim);
  Bytes cache(kv_heads * round_up(length, kPanel) * (dim + round_up(dim, kPanel)) * size_of(type), 255);
  Floats y(length * heads * dim);
  run(y, [&] {
    for (const int64_t start : {int64_t(0), length - last}) {
      kernels().attention({&qkv[start * width], rope.data(), nullptr, nullptr, &y[start * heads * dim], cache.data(), type,
                           nullptr, start ? last : length - last, start, length, heads, kv_heads, dim, window, 0});
    }
  });
  auto turned = [&](int64_t token, int64_t head, int64_t i) {
    const int64_t half = dim / 2, pair = i % half;
    const double a = qkv[token * width + head * dim + pair], b = qkv[token * width + head * dim + half + pair];
    const double cos = rope[token * dim + pair], sin = rope[token * dim + half + pair];
    return i < half ? a * cos - b * sin : b * cos + a * sin;
  };
  for (const int64_t token : {int64_t(between(0, length - 1)), length - last, length - 1}) {
    for (int64_t head = 0; head < heads; ++head) {
      std::vector<double> mixed(dim);
      double total = 0;
      for (int64_t other = window ? std::max<int64_t>(0, token + 1 - window) : 0; other <= token; ++other) {
        double score = 0;
        for (int64_t i = 0; i < dim; ++i) score += turned(token, head, i) * turned(other, heads + head / share, i);
        const double weight = std::exp(score / std::sqrt(dim));
        for (int64_t i = 0; i < dim; ++i) mixed[i] += weight * qkv[other * width + (heads + kv_heads + head / share) * dim + i];
        total += weight;
      }
      for (int64_t i = 0; i < dim; ++i) {
        const double error = y[(token * heads + head) * dim + i] - mixed[i] / total;
        require(std::abs(error) <= (type == Float::f16 ? 1e-3 : 1e-5), "attention");
      }
    }
  }
}

int main(int, char** arguments) {
  for (int i = 0; i < atoi(arguments[1]); ++i) i % 6 ? check_linear() : check_attention();
  puts(kernels().name);
}
