// Cuts a step into chunks of tokens, and takes each chunk through all the branches.
#include "branches.h"

#include <algorithm>
#include <span>

#include "scratch.h"
#include "thread_pool.h"

namespace qtool {
namespace {

// A chunk is the tokens that go through all the branches together, whichever sequences they belong to. This many are
// enough to hide the reading of the weights, and few enough for their activations to stay in the CPU's cache.
constexpr int64_t kMostChunkTokens = 192;

// A multiple of this many tokens fills whole tiles on every path.
constexpr int64_t kChunkMultiple = 12;

// The tokens are cut evenly, because a short chunk at the end would read all the weights for little work.
int64_t next_chunk_tokens(int64_t tokens_left) {
  const int64_t chunks = ceil_div(tokens_left, kMostChunkTokens);
  return std::min(tokens_left, round_up(ceil_div(tokens_left, chunks), kChunkMultiple));
}

float* scratch_activations(Buffer buffer, int64_t tokens, int64_t width) {
  return static_cast<float*>(scratch(buffer, tokens * width * sizeof(float)));
}

// After this branch's mixer no token reads another, so the tokens whose output is not wanted can be dropped.
const Branch* last_to_mix_tokens(const Decoder& decoder) {
  const Branch* last = &decoder.branches.front();
  for (const Branch& branch : decoder.branches) {
    if (branch.kind == MixerKind::attention) last = &branch;
  }
  return last;
}

// A product can apply SwiGLU as it stores its results, if it has both the gate and `up`, each in whole panels.
// A post_norm needs the buffer of those results for itself.
bool can_fuse_swiglu(const Branch& branch) {
  const bool is_whole_panels = branch.out_proj.linear.weight.columns % kPanel == 0;
  return branch.kind == MixerKind::swiglu && branch.in_proj.size() == 1 && is_whole_panels && !branch.post_norm_weight;
}

// Takes the tokens [first_token, first_token + tokens) of a step through all the branches.
class Chunk {
 public:
  Chunk(const Kernels& kernels, const Decoder& decoder, const Step& step, int64_t first_token, int64_t tokens)
      : kernels_(kernels),
        decoder_(decoder),
        step_(step),
        first_token_(first_token),
        tokens_(tokens),
        residual_(scratch_activations(Buffer::residual, tokens, decoder.width)) {}

  // `y` is the whole step's output, of which this writes the chunk's part.
  void run(float* y) {
    const auto& all_wanted = step_.output_tokens;
    const auto first_wanted = std::lower_bound(all_wanted.begin(), all_wanted.end(), first_token_);
    const auto end_wanted = std::lower_bound(first_wanted, all_wanted.end(), first_token_ + tokens_);
    const std::span<const int64_t> wanted(first_wanted, end_wanted);
    const Branch* const last_mixing_branch = last_to_mix_tokens(decoder_);

    std::copy_n(step_.x + first_token_ * decoder_.width, tokens_ * decoder_.width, residual_);
    for (const Branch& branch : decoder_.branches) {
      const bool fuses_swiglu = can_fuse_swiglu(branch);
      float* const projected = run_in_proj(branch, fuses_swiglu);
      float* const out_proj_input = fuses_swiglu ? projected : run_core(branch, projected);
      if (&branch == last_mixing_branch) {
        // The caches are filled, so only the wanted tokens go on.
        if (wanted.empty()) return;
        move_to_front(wanted, out_proj_input, branch.out_proj.linear.weight.columns);
        move_to_front(wanted, residual_, decoder_.width);
        tokens_ = wanted.size();
      }
      add_to_residual(branch, out_proj_input);
    }
    std::copy_n(residual_, tokens_ * decoder_.width, y + (first_wanted - all_wanted.begin()) * decoder_.width);
  }

 private:
  // Returns in_proj(norm(x)), or SwiGLU of that if it is fused.
  float* run_in_proj(const Branch& branch, bool fuses_swiglu) const {
    const auto outputs_of = [&](const Projection& part) {
      return fuses_swiglu ? part.linear.weight.rows / 2 : part.linear.weight.rows;
    };
    int64_t projected_width = 0;
    for (const Projection& part : branch.in_proj) projected_width += outputs_of(part);

    float* const projected = scratch_activations(Buffer::projected, tokens_, projected_width);
    int64_t first_column = 0;
    for (const Projection& part : branch.in_proj) {
      Linear op = part.linear;
      op.x = residual_;
      op.y = projected + first_column;
      op.y_stride = projected_width;
      op.norm_weight = branch.norm_weight;
      op.fuses_swiglu = fuses_swiglu;
      project(op, part.column_order);
      first_column += outputs_of(part);
    }
    return projected;
  }

  // Returns what lies between the two projections: attention, or the gated activation.
  float* run_core(const Branch& branch, const float* projected) const {
    const int64_t width = branch.out_proj.linear.weight.columns;
    float* const out_proj_input = scratch_activations(Buffer::out_proj_input, tokens_, width);
    switch (branch.kind) {
      case MixerKind::attention:
        attend(branch.attention, projected, out_proj_input);
        break;
      case MixerKind::swiglu:
        kernels_.gated_activation(projected, tokens_, width, /*gelu=*/false, out_proj_input);
        break;
      case MixerKind::geglu:
        kernels_.gated_activation(projected, tokens_, width, /*gelu=*/true, out_proj_input);
        break;
    }
    return out_proj_input;
  }

  // Each sequence that has tokens in this chunk attends to its own cache.
  void attend(const AttentionMixer& mixer, const float* qkv, float* y) const {
    Attention op = mixer.op;
    const int64_t qkv_width = (op.heads + 2 * op.kv_heads) * op.head_dim;
    for (const Sequence& sequence : step_.sequences) {
      const int64_t first = std::max(sequence.first_token, first_token_);
      const int64_t end = std::min(sequence.first_token + sequence.tokens, first_token_ + tokens_);
      if (first >= end) continue;
      op.qkv = qkv + (first - first_token_) * qkv_width;
      op.y = y + (first - first_token_) * op.heads * op.head_dim;
      op.tokens = end - first;
      op.start = sequence.start + (first - sequence.first_token);
      op.cache = sequence.cache + mixer.cache_offset;
      op.rope = sequence.rope + mixer.rope_offset;
      kernels_.attention(op);
    }
  }

  // x += post_norm(out_proj(out_proj_input))
  void add_to_residual(const Branch& branch, const float* out_proj_input) const {
    const int64_t width = decoder_.width;
    Linear op = branch.out_proj.linear;
    op.x = out_proj_input;
    op.y_stride = width;
    if (!branch.post_norm_weight) {
      op.residual = residual_;
      op.y = residual_;
      project(op, branch.out_proj.column_order);
      return;
    }
    // This buffer is free. It holds out_proj's input only after a fused SwiGLU, which a post_norm rules out.
    op.y = scratch_activations(Buffer::projected, tokens_, width);
    project(op, branch.out_proj.column_order);
    kernels_.rms_norm(op.y, branch.post_norm_weight, decoder_.eps, tokens_, width, op.y);
    for (int64_t i = 0; i < tokens_ * width; ++i) residual_[i] += op.y[i];
  }

  // Runs a linear on the chunk's tokens.
  void project(Linear op, const uint32_t* column_order) const {
    op.tokens = tokens_;
    op.eps = decoder_.eps;
    if (column_order) {
      op.x = normalize_and_reorder(op, column_order);
      op.norm_weight = nullptr;
    }
    kernels_.linear(op);
  }

  // The norm's weight is in the order of the input, so the norm comes before the columns are permuted.
  const float* normalize_and_reorder(const Linear& op, const uint32_t* column_order) const {
    const int64_t width = op.weight.columns;
    // The buffer has room for one more token, in which each token is normalized before it is permuted.
    float* const reordered = scratch_activations(Buffer::reordered, op.tokens + 1, width);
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

  // Packs some tokens of the chunk's activations together at their start. `kept` counts from the start of the step,
  // and ascends, so no token is overwritten before it has moved.
  void move_to_front(std::span<const int64_t> kept, float* activations, int64_t width) const {
    float* to = activations;
    for (const int64_t token : kept) {
      const float* from = activations + (token - first_token_) * width;
      if (from != to) std::copy_n(from, width, to);
      to += width;
    }
  }

  const Kernels& kernels_;
  const Decoder& decoder_;
  const Step& step_;
  const int64_t first_token_;
  int64_t tokens_;         // This falls when the tokens that are not wanted are dropped.
  float* const residual_;  // [tokens][width]
};

}  // namespace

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
