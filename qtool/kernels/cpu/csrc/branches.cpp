// Cuts a step into chunks of tokens, and takes each chunk through all the branches.
#include "branches.h"

#include <algorithm>

#include "chunk.h"
#include "scratch.h"
#include "thread_pool.h"

namespace qtool {
namespace {

// This many tokens in a chunk are enough to hide the reading of the weights, and few enough for their activations to
// stay in the CPU's cache.
constexpr int64_t kMostChunkTokens = 192;

// A multiple of this many tokens fills whole tiles on every path.
constexpr int64_t kChunkMultiple = 12;

// The tokens are cut evenly, because a short chunk at the end would read all the weights for little work.
int64_t next_chunk_tokens(int64_t tokens_left) {
  const int64_t chunks = ceil_div(tokens_left, kMostChunkTokens);
  return std::min(tokens_left, round_up(ceil_div(tokens_left, chunks), kChunkMultiple));
}

}  // namespace

Chunk::Chunk(const Kernels& kernels, const Decoder& decoder, const Step& step, int64_t first_token, int64_t tokens)
    : kernels_(kernels),
      decoder_(decoder),
      step_(step),
      first_token_(first_token),
      tokens_(tokens),
      residual_(scratch_floats(Buffer::residual, tokens * decoder.width)) {
  const int64_t end_token = first_token + tokens;
  const auto first_wanted = std::ranges::lower_bound(step.output_tokens, first_token);
  wanted_ = {first_wanted, std::ranges::lower_bound(step.output_tokens, end_token)};
  for (Sequence part : step.sequences) {
    const int64_t first = std::max(part.first_token, first_token);
    const int64_t end = std::min(part.first_token + part.tokens, end_token);
    if (first >= end) continue;
    part.start += first - part.first_token;
    part.first_token = first - first_token;
    part.tokens = end - first;
    sequences_.push_back(part);
  }
  for (const Branch& branch : decoder.branches) {
    if (branch.mixer->mixes_tokens()) last_to_mix_tokens_ = &branch;
  }
}

void Chunk::run(float* y) {
  const int64_t width = decoder_.width;
  std::copy_n(step_.x + first_token_ * width, tokens_ * width, residual_);
  if (!last_to_mix_tokens_) {
    move_wanted_to_front(residual_, width);
    tokens_ = wanted_.size();
  }
  for (const Branch& branch : decoder_.branches) {
    if (tokens_ == 0) return;
    branch_ = &branch;
    branch.mixer->run(*this);
  }
  std::copy_n(residual_, tokens_ * width, y + (wanted_.data() - step_.output_tokens.data()) * width);
}

float* Chunk::project_stream(const InputGroup& group, bool fuses_swiglu) const {
  const int64_t rows_per_output = fuses_swiglu ? 2 : 1;
  const int64_t width = group.rows / rows_per_output;
  float* const projected = scratch_floats(Buffer::projected, tokens_ * width);
  int64_t first_column = 0;
  for (const Projection& part : group.parts) {
    Linear op = part.linear;
    op.x = residual_;
    op.y = projected + first_column;
    op.y_stride = width;
    op.norm_weight = branch_->norm.weight;
    op.eps = branch_->norm.eps;
    op.fuses_swiglu = fuses_swiglu;
    project(op, part.column_order);
    first_column += op.weight.rows / rows_per_output;
  }
  return projected;
}

void Chunk::finish_mixing(float* mixed, int64_t width) {
  if (branch_ != last_to_mix_tokens_) return;
  move_wanted_to_front(mixed, width);
  move_wanted_to_front(residual_, decoder_.width);
  tokens_ = wanted_.size();
}

void Chunk::add_product(const Projection& out_proj, const float* input) const {
  if (tokens_ == 0) return;
  const int64_t width = decoder_.width;
  const Norm& post_norm = branch_->post_norm;
  Linear op = out_proj.linear;
  op.x = input;
  op.y_stride = width;
  if (!post_norm.weight && branch_->residual_scale == 1) {
    op.residual = residual_;
    op.y = residual_;
    project(op, out_proj.column_order);
    return;
  }
  op.y = scratch_floats(Buffer::update, tokens_ * width);
  project(op, out_proj.column_order);
  if (post_norm.weight) kernels_.rms_norm(op.y, post_norm.weight, post_norm.eps, tokens_, width, op.y);
  if (branch_->residual_scale != 1) kernels_.rescale(op.y, tokens_ * width, branch_->residual_scale, 0, op.y);
  for (int64_t i = 0; i < tokens_ * width; ++i) residual_[i] += op.y[i];
}

// Runs a linear on the chunk's tokens.
void Chunk::project(Linear op, const uint32_t* column_order) const {
  op.tokens = tokens_;
  if (column_order) {
    op.x = normalize_and_reorder(op, column_order);
    op.norm_weight = nullptr;
  }
  kernels_.linear(op);
}

// The norm's weight is in the order of the input, so the norm comes before the columns are permuted.
const float* Chunk::normalize_and_reorder(const Linear& op, const uint32_t* column_order) const {
  const int64_t width = op.weight.columns;
  // The buffer has room for one more token, in which each token is normalized before it is permuted.
  float* const reordered = scratch_floats(Buffer::reordered, (op.tokens + 1) * width);
  float* const normalized = reordered + op.tokens * width;
  for (int64_t token = 0; token < op.tokens; ++token) {
    const float* x = op.x + token * width;
    if (op.norm_weight) {
      kernels_.rms_norm(x, op.norm_weight, op.eps, /*tokens=*/1, width, normalized);
      x = normalized;
    }
    for (int64_t column = 0; column < width; ++column) {
      // The bound keeps a damaged order from reading outside the token.
      reordered[token * width + column] = x[std::min<int64_t>(column_order[column], width - 1)];
    }
  }
  return reordered;
}

// Packs the wanted tokens of some activations together at their start. They ascend, so no token is overwritten before
// it has moved.
void Chunk::move_wanted_to_front(float* activations, int64_t width) const {
  float* to = activations;
  for (const int64_t token : wanted_) {
    const float* from = activations + (token - first_token_) * width;
    if (from != to) std::copy_n(from, width, to);
    to += width;
  }
}

void run_branches(const Kernels& kernels, const Decoder& decoder, const Step& step, float* y) {
  with_thread_pool([&] {
    int64_t first_token = 0;
    while (first_token < step.tokens) {
      const int64_t tokens = next_chunk_tokens(step.tokens - first_token);
      Chunk(kernels, decoder, step, first_token, tokens).run(y);
      first_token += tokens;
    }
  });
}

}  // namespace qtool
