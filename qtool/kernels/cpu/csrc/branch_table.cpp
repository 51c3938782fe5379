#include "branch_table.h"

#include "block_input_mixer.h"
#include "experts_mixer.h"
#include "gated_mlp_mixer.h"
#include "sequence_mixers.h"

namespace qtool {
namespace {

// models/branch_table/branches.py numbers these in the same order.
enum class MixerKind : int64_t { sequence, gated_mlp, experts, block_input };

std::unique_ptr<const Mixer> read_mixer(MixerKind kind, TableReader& table, const DecoderSizes& sizes) {
  switch (kind) {
    case MixerKind::sequence:
      return read_sequence_mixer(table, sizes);
    case MixerKind::gated_mlp:
      return std::make_unique<GatedMlpMixer>(table, sizes);
    case MixerKind::experts:
      return std::make_unique<ExpertsMixer>(table, sizes);
    case MixerKind::block_input:
      return std::make_unique<BlockInputMixer>(table, sizes);
  }
  throw std::invalid_argument("qtool: a branch has no mixer that the kernels know");
}

Branch read_branch(TableReader& table, const DecoderSizes& sizes) {
  const auto kind = static_cast<MixerKind>(table.read_number());
  return {
      .norm = table.read_norm(sizes.width),
      .post_norm = table.read_norm(sizes.width),
      .residual_scale = table.read_float(),
      .stream_scale = table.read_float(),
      .mixer = read_mixer(kind, table, sizes),
  };
}

}  // namespace

Decoder read_decoder(const Tensor& numbers, Array weights, int64_t capacity, int64_t rope_width, int64_t width) {
  TableReader table(numbers, weights);
  const DecoderSizes sizes{
      .width = width,
      .capacity = capacity,
      .rope_width = rope_width,
      .cache_bytes = table.read_number(),
  };
  Decoder decoder{.width = width, .cache_bytes = sizes.cache_bytes};
  do {
    decoder.branches.push_back(read_branch(table, sizes));
  } while (!table.is_at_end());
  return decoder;
}

}  // namespace qtool
