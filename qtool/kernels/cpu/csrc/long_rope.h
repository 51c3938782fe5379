// LongRoPE turns every position of a sequence by its short factors until the sequence passes the model's original
// length, and from then on by its long ones. An artifact follows that by itself: it keeps the inputs of the first
// positions, and fills its cache again whenever the factors change.
#pragma once

#include <algorithm>

#include "arguments.h"
#include "branches.h"

namespace qtool {
namespace {

// A caller who knows that the sequence will be long adds this to the positions, and gets the long factors at once.
constexpr int64_t kLongSequence = int64_t{1} << 32;

class LongRope {
 public:
  // `history` is a header and then [original length][width] floats. A model that never switches has none.
  LongRope(Array history, int64_t width) : history_(history), width_(width) {
    if (!history) return;
    original_length_ = (history.size - kHeader) / (width * size_of(Float::f32));
    require(original_length_ > 0, "LongRoPE has no room for its inputs");
  }

  // Whether the rotary tables come twice: with the short factors, and then with the long ones.
  bool switches() const { return bool(history_); }

  // What the caller has added to these positions.
  int64_t offset(const Tensor& positions) const {
    const bool readable = positions.is_index_row() && positions.count > 0;
    return switches() && readable && positions.index(0) >= kLongSequence ? kLongSequence : 0;
  }

  bool is_long(int64_t length, int64_t offset) const { return switches() && (offset || length > original_length_); }

  // Makes the cache hold the positions before `stream` under the factors that `branches` have, and keeps its inputs.
  void follow(const Kernels& path, const std::vector<Branch>& branches, const Stream& stream, bool is_long) const {
    if (!switches()) return;
    bool& was_long = *reinterpret_cast<bool*>(history_.data);
    float* const inputs = reinterpret_cast<float*>(history_.data + kHeader);
    // One of the two sequences is short, so all that they share lies within the original length.
    if (is_long != was_long && stream.start > 0) {
      run_branches(path, branches, {inputs, stream.y, stream.start, width_, 0, stream.eps, true});
    }
    was_long = is_long;
    const int64_t kept = std::min(stream.tokens, original_length_ - stream.start);
    if (kept > 0) std::copy_n(stream.x, kept * width_, inputs + stream.start * width_);
  }

 private:
  const Array history_;
  const int64_t width_;
  int64_t original_length_ = 0;
};

}  // namespace
}  // namespace qtool
