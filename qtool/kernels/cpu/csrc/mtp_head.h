// An artifact's MTP head, which guesses the token after next from the model's last residual stream.
#pragma once

#include <algorithm>

#include "artifact_call.h"
#include "branch_table.h"
#include "table_reader.h"

namespace qtool {
namespace {

// This repeats models/mtp_head.py. Its state has its block's KV cache, its last output, and the model's streams.
class MtpHead {
 public:
  // export/aoti/mtp_module.py writes `outer`, the table of all that lies around the block.
  MtpHead(Decoder block, TableReader outer, Array state, int64_t capacity)
      : block_(std::move(block)),
        width_(block_.width),
        model_norm_(read_present_norm(outer)),
        embedding_norm_(read_present_norm(outer)),
        hidden_norm_(read_present_norm(outer)),
        norm_(read_present_norm(outer)),
        projection_(outer.read_out_proj(2 * width_, {.width = width_})),
        cache_(state_memory(state, block_.cache_bytes + (capacity + 1) * width_ * sizeof(float))),
        last_output_(reinterpret_cast<float*>(cache_ + block_.cache_bytes)) {}

  const Norm& model_norm() const { return model_norm_; }

  // Returns the place of the model's last residual stream at a position. Those of the later ones follow it.
  float* stream(int64_t position) const { return last_output_ + (position + 1) * width_; }

  // Writes the head's normalized output at `output_tokens`, the last of which is the call's last, to y.
  void run(const Kernels& kernels, const Call& call, const Activations& embedded, const float* rope,
           const std::vector<int64_t>& output_tokens, float* y) const {
    const auto normalize = [&](const Norm& norm, const float* from, float* to) {
      kernels.rms_norm(from, norm.weight, norm.eps, /*tokens=*/1, width_, to);
    };
    const int64_t tokens = embedded.tokens;
    std::vector<float> joined(tokens * 2 * width_);
    for (int64_t token = 0; token < tokens; ++token) {
      float* const row = joined.data() + token * 2 * width_;
      float* const hidden = row + width_;
      normalize(embedding_norm_, embedded.data + token * width_, row);
      if (call.purpose == Purpose::follow) normalize(model_norm_, stream(call.start + token), hidden);
      normalize(hidden_norm_, call.purpose == Purpose::follow ? hidden : last_output_, hidden);
    }
    std::vector<float> x(tokens * width_);
    projection_.multiply(kernels, {.x = joined.data(), .tokens = tokens}, {.y = x.data(), .y_stride = width_});
    const Step step{
        .x = x.data(),
        .tokens = tokens,
        .sequences = {{.first_token = 0, .tokens = tokens, .start = call.start, .cache = cache_, .rope = rope}},
        .output_tokens = output_tokens,
    };
    run_branches(kernels, block_, step, y);
    call.record->head_length = call.end;
    const int64_t rows = std::ssize(output_tokens);
    kernels.rms_norm(y, norm_.weight, norm_.eps, rows, width_, y);
    std::copy_n(y + (rows - 1) * width_, width_, last_output_);
  }

 private:
  Norm read_present_norm(TableReader& table) const {
    const Norm norm = table.read_norm(width_);
    require(norm.weight, "an MTP head lacks a norm");
    return norm;
  }

  // These are read from the table in the order of their declarations.
  const Decoder block_;
  const int64_t width_;
  const Norm model_norm_;
  const Norm embedding_norm_;
  const Norm hidden_norm_;
  const Norm norm_;
  const Projection projection_;
  uint8_t* const cache_;
  float* const last_output_;
};

}  // namespace
}  // namespace qtool
