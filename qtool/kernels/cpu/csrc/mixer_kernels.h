// The part of kernels.h for the mixers in which a token reads the earlier tokens of its sequence. Each call takes
// consecutive tokens of one sequence, of which the first has the position `start`.
#pragma once

#include "basics.h"

namespace qtool {

// Attention reads the positions in segments of this many, which start at its multiples.
constexpr int64_t kSegment = 256;

// A ring has at least this many rows beyond its window, so a call may have this many tokens. models/ring.py has the
// same number.
constexpr int64_t kRingSlack = 512;

// The ways in which attention may differ from Llama's and Gemma 3's. kernels/interface.py has the same class.
struct AttentionExtras {
  bool gated;             // The output is multiplied by the sigmoid of a gate.
  const float* sinks;     // [heads], or null. Each joins its head's softmax as one more score, whose value is zero.
  bool wide_norms;        // One norm spans all of q's heads, and one all of k's. Their weights are as wide.
  bool value_norm;        // Each head of v passes an RMS norm without a weight.
  bool borrows;           // There is no k or v, since an earlier block has stored these tokens in the cache.
  float growth;           // The query at position p is multiplied by 1 + growth * ln(1 + p / growth_length),
  int64_t growth_length;  // where the division rounds down. A length of 0 leaves the queries as they are.
};

// A call of causal attention. It normalises q and k if it has their weights, rotates them, writes k and v to the cache,
// and attends.
//
// Position p lies in the cache's row p % cache_rows. A cache with fewer rows than the sequence may have positions is a
// ring, which holds whole segments. The layout is keys [kv_heads][rows / 16][head_dim][16], and then values
// [kv_heads][head_dim / 16][rows][16], where both divisions round up.
struct Attention {
  const float* qkv;     // [tokens][projected_width]: q, then k and v unless they are borrowed, and then any gate
  const float* rope;    // [positions][rope_stride]. A row starts with the cosines, and then the sines.
  const float* q_norm;  // [head_dim], or null
  const float* k_norm;  // [head_dim], or null
  float* y;             // [tokens][heads head_dim]
  uint8_t* cache;
  Float cache_type;        // A cache is never bf16.
  const float* kv_scales;  // An e4m3 cache has one scale for its keys, and one for its values.
  int64_t tokens;
  int64_t start;
  int64_t cache_rows;
  int64_t heads;
  int64_t kv_heads;
  int64_t head_dim;
  int64_t rope_stride;
  int64_t window;  // A token sees this many positions, or all of them if this is 0.
  float eps;
  float softcap;  // Unless this is 0, a score becomes softcap * tanh(score / softcap).
  AttentionExtras extras;
};

static constexpr int64_t projected_width(const Attention& op) {
  const int64_t key_and_value_heads = op.extras.borrows ? 0 : 2 * op.kv_heads;
  const int64_t gate_heads = op.extras.gated ? op.heads : 0;
  return (op.heads + key_and_value_heads + gate_heads) * op.head_dim;
}

static constexpr int64_t cache_bytes(const Attention& op) {
  const int64_t elements_per_position = op.head_dim + round_up(op.head_dim, kPanel);
  return op.kv_heads * round_up(op.cache_rows, kPanel) * elements_per_position * size_of(op.cache_type);
}

// A causal depthwise convolution: y[t] = bias + the sum over j of weight[j] x[t - (taps - 1) + j], for each channel.
// Its state is the history, which is the last inputs as floats [taps - 1][channels], with the oldest first.
struct Convolution {
  const float* weight;  // [taps][channels]
  const float* bias;    // [channels], or null
  int64_t channels;
  int64_t taps;
};

// The history has room for a row even where it needs none, since torch gives no memory to an empty tensor.
static constexpr int64_t history_floats(const Convolution& convolution) {
  return (convolution.taps > 1 ? convolution.taps - 1 : 1) * convolution.channels;
}

// The two recurrent mixers below have the same fields for a call. Each updates its state in place. A call at position 0
// takes the state as zeros, whatever the memory holds.

// A call of LFM2's gated short convolution: y = C * convolution(B * x).
struct ShortConvolution {
  Convolution convolution;
  const float* projected;  // [tokens][projected_width]: B, C and x
  float* y;                // [tokens][output_width]
  float* state;            // This is the convolution's history.
  int64_t tokens;
  int64_t start;
};

static constexpr int64_t projected_width(const ShortConvolution& op) { return 3 * op.convolution.channels; }

static constexpr int64_t output_width(const ShortConvolution& op) { return op.convolution.channels; }

static constexpr int64_t state_floats(const ShortConvolution& op) { return history_floats(op.convolution); }

// A call of Gated DeltaNet, whose arithmetic delta_net.h gives. Each key head serves some neighbouring value heads.
//
// The state's layout is the matrices [value_heads][value_dim / 16][key_dim][16], where the division rounds up, and then
// the convolution's history.
struct DeltaNet {
  Convolution convolution;   // Its channels are those of q, k and v.
  const float* decay_rates;  // [value_heads]
  const float* dt_bias;      // [value_heads]
  const float* norm_weight;  // [value_dim]
  int64_t key_heads;
  int64_t value_heads;
  int64_t key_dim;
  int64_t value_dim;
  float eps;
  const float* projected;  // [tokens][projected_width]: q, k, v, z, b and a
  float* y;                // [tokens][output_width]
  float* state;
  int64_t tokens;
  int64_t start;
};

static constexpr int64_t output_width(const DeltaNet& op) { return op.value_heads * op.value_dim; }

static constexpr int64_t projected_width(const DeltaNet& op) {
  return op.convolution.channels + output_width(op) + 2 * op.value_heads;
}

static constexpr int64_t floats_per_matrix(const DeltaNet& op) { return op.key_dim * round_up(op.value_dim, kPanel); }

static constexpr int64_t state_floats(const DeltaNet& op) {
  return op.value_heads * floats_per_matrix(op) + history_floats(op.convolution);
}

struct MixerKernels {
  void (*attention)(const Attention&);
  void (*short_convolution)(const ShortConvolution&);
  void (*delta_net)(const DeltaNet&);
};

}  // namespace qtool
