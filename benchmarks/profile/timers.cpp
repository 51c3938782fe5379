// Linked in with --wrap, this stands between the ops and the kernels, and times every call by its shape.
#include <chrono>
#include <map>
#include <sstream>
#include <string>
#include <tuple>

#include "kernels.h"

using namespace qtool;

extern "C" const Kernels& __real__ZN5qtool7kernelsEv();

namespace {

struct Total {
  double calls, seconds, bytes, products;
};

using Key = std::tuple<const char*, int64_t, int64_t>;
std::map<Key, Total> totals;
Kernels real, timed;

template <class Body>
void record(Key key, double bytes, double products, const Body& body) {
  const auto started = std::chrono::steady_clock::now();
  body();
  const std::chrono::duration<double> taken = std::chrono::steady_clock::now() - started;
  Total& total = totals[key];
  total.calls += 1, total.seconds += taken.count(), total.bytes += bytes, total.products += products;
}

void linear(const Linear& op) {
  const Matrix& w = op.w;
  const double weights = w.rows * w.columns, scale = size_of(w.type) + (w.zeros != nullptr);
  const double each = w.scales ? (w.bits ? w.bits : 8) / 8. + scale / w.group : size_of(w.type);
  record({"linear", w.rows, w.columns}, weights * each, weights * op.tokens, [&] { real.linear(op); });
}

// Counts as if there were no sliding window.
void attention(const Attention& op) {
  const double bytes = 2. * (op.start + op.tokens) * op.kv_heads * op.dim * size_of(op.type);
  const double products = 2. * op.tokens * (op.start + (op.tokens + 1) / 2.) * op.heads * op.dim;
  record({"attention", op.heads, op.dim}, bytes, products, [&] { real.attention(op); });
}

}  // namespace

extern "C" const Kernels& __wrap__ZN5qtool7kernelsEv() {
  timed = real = __real__ZN5qtool7kernelsEv();
  timed.linear = linear, timed.attention = attention;
  return timed;
}

// A line for each shape since the last call: name, calls, seconds, bytes, multiply-adds.
extern "C" __attribute__((visibility("default"))) const char* take_totals() {
  static std::string text;
  std::ostringstream out;
  for (const auto& [key, total] : totals) {
    out << std::get<0>(key) << ' ' << std::get<1>(key) << 'x' << std::get<2>(key) << ',' << total.calls << ','
        << total.seconds << ',' << total.bytes << ',' << total.products << '\n';
  }
  totals.clear();
  return (text = out.str()).c_str();
}
