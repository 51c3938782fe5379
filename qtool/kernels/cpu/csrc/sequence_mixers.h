// The mixers in which a token reads the earlier tokens of its sequence. Each one's part of the table starts with its
// kind.
#pragma once

#include "attention_mixer.h"
#include "recurrent_mixer.h"

namespace qtool {
namespace {

// models/branch_table/sequence_mixers.py numbers these in the same order.
enum class SequenceMixerKind : int64_t { attention, short_convolution, delta_net };

std::unique_ptr<const Mixer> read_sequence_mixer(TableReader& table, const DecoderSizes& sizes) {
  switch (static_cast<SequenceMixerKind>(table.read_number())) {
    case SequenceMixerKind::attention:
      return std::make_unique<AttentionMixer>(table, sizes);
    case SequenceMixerKind::short_convolution:
      return std::make_unique<ShortConvolutionMixer>(table, sizes);
    case SequenceMixerKind::delta_net:
      return std::make_unique<DeltaNetMixer>(table, sizes);
  }
  throw std::invalid_argument("qtool: a branch has no mixer that the kernels know");
}

}  // namespace
}  // namespace qtool
