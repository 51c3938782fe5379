#include "branches.h"

#include <algorithm>

namespace qtool {
namespace {

// Tokens that go through all the branches together: enough to hide the reading of the weights, few enough
// for their activations to stay in cache, and whole tiles on every path.
constexpr int64_t kChunk = 192;

float* rows(Slot slot, int64_t tokens, int64_t width) {
  return static_cast<float*>(scratch(slot, tokens * width * sizeof(float)));
}

void project(const Kernels& path, Projection op) {
  if (const int64_t width = op.w.columns; op.order) {
    float *const y = rows(Slot::ordered, op.tokens + 1, width), *const normed = y + op.tokens * width;
    for (int64_t t = 0; t < op.tokens; ++t) {
      const float* x = op.x + t * width;
      if (op.norm) path.rms_norm(x, op.norm, op.eps, 1, width, normed), x = normed;
      for (int64_t i = 0; i < width; ++i) y[t * width + i] = x[std::min<int64_t>(op.order[i], width - 1)];
    }
    op.x = y, op.norm = nullptr;
  }
  path.linear(op);
}

// The out_proj linear's input.
const float* mix(const Kernels& path, const Branch& branch, const float* x, int64_t tokens, int64_t start, float eps) {
  const int64_t width = branch.out_proj.w.columns;
  const bool attends = branch.attention.heads;
  const bool gated = !attends && !branch.gelu && !branch.post_norm && branch.in_proj.size() == 1 && width % kPanel == 0;
  int64_t inner_width = 0;
  for (const Linear& part : branch.in_proj) inner_width += part.w.rows >> gated;
  float *const inner = rows(Slot::inner, tokens, inner_width), *y = inner;
  for (Projection op : branch.in_proj) {
    op.x = x, op.tokens = tokens, op.norm = branch.norm, op.eps = eps;
    op.y = y, op.y_stride = inner_width, op.gated = gated;
    project(path, op);
    y += op.w.rows >> gated;
  }
  if (gated) return inner;
  float* const mixed = rows(Slot::mixed, tokens, width);
  if (attends) {
    Attention op = branch.attention;
    op.qkv = inner, op.y = mixed, op.tokens = tokens, op.start = start;
    path.attention(op);
  } else {
    path.swiglu(inner, tokens, width, branch.gelu, mixed);
  }
  return mixed;
}

void run_chunk(const Kernels& path, const std::vector<Branch>& branches, const Stream& stream, int64_t first,
               int64_t tokens) {
  const int64_t width = stream.width;
  const bool final = first + tokens == stream.tokens;
  float* x = stream.last_only ? rows(Slot::stream, tokens, width) : stream.y + first * width;
  std::copy_n(stream.x + first * width, tokens * width, x);
  // After the last attention, no token depends on another.
  const auto last = std::find_if(branches.rbegin(), branches.rend(), [](auto& b) { return b.attention.heads > 0; });
  for (const Branch& branch : branches) {
    Projection op = branch.out_proj;
    op.x = mix(path, branch, x, tokens, stream.start + first, stream.eps);
    if (stream.last_only && last != branches.rend() && &branch == &*last) {
      if (!final) return;
      op.x += (tokens - 1) * op.w.columns, x += (tokens - 1) * width, tokens = 1;
    }
    op.residual = op.y = x, op.tokens = tokens, op.y_stride = width;
    if (branch.post_norm) op.residual = nullptr, op.y = rows(Slot::inner, tokens, width);
    project(path, op);
    if (!branch.post_norm) continue;
    path.rms_norm(op.y, branch.post_norm, stream.eps, tokens, width, op.y);
    for (int64_t i = 0; i < tokens * width; ++i) x[i] += op.y[i];
  }
  if (stream.last_only) std::copy_n(x + (tokens - 1) * width, width, stream.y);
}

}  // namespace

void run_branches(const Kernels& path, const std::vector<Branch>& branches, const Stream& stream) {
  with_team([&] {
    for (int64_t first = 0, tokens; first < stream.tokens; first += tokens) {
      const int64_t left = stream.tokens - first;
      tokens = std::min(left, round_up(ceil_div(left, ceil_div(left, kChunk)), 12));  // no short chunk at the end
      run_chunk(path, branches, stream, first, tokens);
    }
  });
}

}  // namespace qtool
