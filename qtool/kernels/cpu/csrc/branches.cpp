// Cuts a step into chunks of tokens, and takes each chunk through all the branches.
#include "branches.h"

#include <algorithm>
#include <stdexcept>

#include "chunk.h"
#include "scratch.h"
#include "thread_pool.h"

namespace qtool {
namespace {

// This many tokens in a chunk are enough to hide the reading of the weights, and few enough for their activations to
// stay in the CPU's cache.
constexpr int64_t kMostChunkTokens = 192;

// Experts need more. No ring of keys and values has room for more than this (RING_SLACK in models/ring.py).
constexpr int64_t kMostLongChunkTokens = 512;

// A multiple of this many tokens fills whole tiles on every path.
constexpr int64_t kChunkMultiple = 12;

// The tokens are cut evenly, because a short chunk at the end would read all the weights for little work.
int64_t next_chunk_tokens(int64_t tokens_left, int64_t most_tokens) {
  const int64_t chunks = ceil_div(tokens_left, most_tokens);
  return std::min({tokens_left, most_tokens, round_up(ceil_div(tokens_left, chunks), kChunkMultiple)});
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
  if (!last_to_mix_tokens_) drop_unwanted_tokens();
  for (const Branch& branch : decoder_.branches) {
    if (tokens_ == 0) return;
    branch_ = &branch;
    branch.mixer->run(*this);
  }
  std::copy_n(residual_, tokens_ * width, y + (wanted_.data() - step_.output_tokens.data()) * width);
}

const float* Chunk::block_inputs(int64_t token) const {
  const int64_t token_of_step = has_dropped_tokens_ ? wanted_[token] : first_token_ + token;
  return step_.block_inputs + token_of_step * step_.block_inputs_width;
}

const float* Chunk::normalized_stream() const {
  const Norm& norm = branch_->norm;
  if (!norm.weight) return residual_;
  float* const normalized = scratch_floats(Buffer::normalized, tokens_ * decoder_.width);
  kernels_.rms_norm(residual_, norm.weight, norm.eps, tokens_, decoder_.width, normalized);
  return normalized;
}

float* Chunk::project_stream(const InputGroup& group, bool fuses_swiglu) const {
  const int64_t width = fuses_swiglu ? group.rows / 2 : group.rows;
  float* const projected = scratch_floats(Buffer::projected, tokens_ * width);
  group.multiply(kernels_, stream(), {.y = projected, .y_stride = width, .fuses_swiglu = fuses_swiglu});
  return projected;
}

void Chunk::finish_mixing(float* mixed, int64_t width) {
  if (branch_ != last_to_mix_tokens_) return;
  move_wanted_to_front(mixed, width);
  drop_unwanted_tokens();
}

void Chunk::add_product(const Projection& out_proj, const float* input) const {
  if (tokens_ == 0) return;
  const int64_t width = decoder_.width;
  const LinearInput product_input{.x = input, .tokens = tokens_};
  if (!branch_->post_norm.weight && branch_->residual_scale == 1 && branch_->stream_scale == 1) {
    out_proj.multiply(kernels_, product_input, {.y = residual_, .y_stride = width, .residual = residual_});
    return;
  }
  float* const mixed = scratch_floats(Buffer::update, tokens_ * width);
  out_proj.multiply(kernels_, product_input, {.y = mixed, .y_stride = width});
  add_to_stream(mixed);
}

void Chunk::add_to_stream(float* mixed) const {
  kernels_.update_stream({
      .mixed = mixed,
      .stream = residual_,
      .norm_weight = branch_->post_norm.weight,
      .eps = branch_->post_norm.eps,
      .residual_scale = branch_->residual_scale,
      .stream_scale = branch_->stream_scale,
      .tokens = tokens_,
      .width = decoder_.width,
  });
}

void Chunk::drop_unwanted_tokens() {
  if (std::ssize(wanted_) == tokens_) return;
  move_wanted_to_front(residual_, decoder_.width);
  tokens_ = std::ssize(wanted_);
  has_dropped_tokens_ = true;

  std::vector<Sequence> runs;
  auto sequence = sequences_.begin();
  for (int64_t place = 0; place < tokens_; ++place) {
    const int64_t token = wanted_[place] - first_token_;
    while (token >= sequence->first_token + sequence->tokens) ++sequence;
    const bool continues_run = place > 0 && token > sequence->first_token && wanted_[place] == wanted_[place - 1] + 1;
    if (!continues_run) {
      const int64_t start = sequence->start + token - sequence->first_token;
      runs.push_back({.first_token = place, .start = start, .cache = sequence->cache, .rope = sequence->rope});
    }
    ++runs.back().tokens;
  }
  sequences_ = std::move(runs);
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
  int64_t most_tokens = kMostChunkTokens;
  for (const Branch& branch : decoder.branches) {
    if (branch.mixer->wants_long_chunks()) most_tokens = kMostLongChunkTokens;
    if (branch.mixer->block_input_columns() > step.block_inputs_width) {
      throw std::invalid_argument("qtool: the step lacks the inputs of some blocks");
    }
  }
  with_thread_pool([&] {
    int64_t first_token = 0;
    while (first_token < step.tokens) {
      const int64_t tokens = next_chunk_tokens(step.tokens - first_token, most_tokens);
      Chunk(kernels, decoder, step, first_token, tokens).run(y);
      first_token += tokens;
    }
  });
}

}  // namespace qtool
