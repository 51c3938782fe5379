// Binds the kernels of mixer_kernels.h to torch, for a decoder that runs one op at a time. The caller owns each state.
// Inside an artifact that is a stub, whose memory attached_memory.h provides.
#include "mixer_ops.h"

#include "attention_arguments.h"
#include "recurrent_arguments.h"
#include "thread_pool.h"

using namespace qtool;

namespace {

// Completes a recurrent mixer's call for one sequence, and runs it.
template <class Op>
void run_recurrent(void (*kernel)(const Op&), Op op, const Activations& input, AtenTensorHandle positions,
                   AtenTensorHandle state, AtenTensorHandle* result) {
  const Array state_array = array_of(state);
  require(state_array.float_type() == Float::f32, "a recurrent state must be float32");
  op.projected = input.data;
  op.tokens = input.tokens;
  op.start = Positions(positions, input.tokens).checked_start(/*first_token=*/0, input.tokens, /*capacity=*/INT64_MAX);
  op.state = reinterpret_cast<float*>(state_memory(state_array, state_floats(op) * size_of(Float::f32)));
  op.y = new_result(op.tokens, output_width(op), result);
  with_thread_pool([&] { kernel(op); });
}

}  // namespace

// This is one attention layer, for one sequence. `rope` is that layer's own table, [capacity][head_dim].
AOTITorchError aoti_torch_cpu_cached_attention(AtenTensorHandle qkv, AtenTensorHandle input_pos, AtenTensorHandle rope,
                                               AtenTensorHandle cache, AtenTensorHandle* q_norm,
                                               AtenTensorHandle* k_norm, int64_t heads, int64_t kv_heads,
                                               int64_t window, double eps, AtenTensorHandle* kv_scales, double softcap,
                                               int64_t gated, AtenTensorHandle* sinks, int64_t wide_norms,
                                               int64_t value_norm, int64_t borrows, double growth,
                                               int64_t growth_length, AtenTensorHandle* result) {
  const Activations input = activations_of(qkv);
  const Activations rope_table = activations_of(rope);
  const Array cache_array = array_of(cache);
  Attention op = checked_attention({
      .qkv_width = input.width,
      .capacity = rope_table.tokens,
      .cache_rows = rope_table.tokens,
      .heads = heads,
      .kv_heads = kv_heads,
      .head_dim = rope_table.width,
      .rope_stride = rope_table.width,
      .window = window,
      .eps = static_cast<float>(eps),
      .softcap = static_cast<float>(softcap),
      .q_norm = array_of(q_norm),
      .k_norm = array_of(k_norm),
      .kv_scales = array_of(kv_scales),
      .cache_type = cache_array.type,
      .extras =
          {
              .gated = gated != 0,
              .wide_norms = wide_norms != 0,
              .value_norm = value_norm != 0,
              .borrows = borrows != 0,
              .growth = static_cast<float>(growth),
              .growth_length = growth_length,
          },
      .sinks = array_of(sinks),
  });
  op.qkv = input.data;
  op.tokens = input.tokens;
  op.rope = rope_table.data;
  op.start = Positions(input_pos, input.tokens).checked_start(/*first_token=*/0, input.tokens, op.cache_rows);
  op.cache = state_memory(cache_array, cache_bytes(op));
  const Kernels& kernels = chosen_kernels();
  op.y = new_result(op.tokens, heads * op.head_dim, result);
  with_thread_pool([&] { kernels.mixers.attention(op); });
  return AOTI_TORCH_SUCCESS;
}

AOTITorchError aoti_torch_cpu_short_convolution(AtenTensorHandle x, AtenTensorHandle positions, AtenTensorHandle state,
                                                AtenTensorHandle taps, AtenTensorHandle* bias,
                                                AtenTensorHandle* result) {
  const Activations input = activations_of(x);
  const ShortConvolution op = checked_short_convolution(input.width, array_of(taps), array_of(bias));
  run_recurrent(chosen_kernels().mixers.short_convolution, op, input, positions, state, result);
  return AOTI_TORCH_SUCCESS;
}

AOTITorchError aoti_torch_cpu_delta_net(AtenTensorHandle x, AtenTensorHandle positions, AtenTensorHandle state,
                                        int64_t key_heads, int64_t value_heads, int64_t key_dim, int64_t value_dim,
                                        AtenTensorHandle taps, AtenTensorHandle decay_rates, AtenTensorHandle dt_bias,
                                        AtenTensorHandle norm, double eps, AtenTensorHandle* result) {
  const Activations input = activations_of(x);
  const DeltaNet op = checked_delta_net({
      .projected_width = input.width,
      .key_heads = key_heads,
      .value_heads = value_heads,
      .key_dim = key_dim,
      .value_dim = value_dim,
      .eps = static_cast<float>(eps),
      .taps = array_of(taps),
      .decay_rates = array_of(decay_rates),
      .dt_bias = array_of(dt_bias),
      .norm_weight = array_of(norm),
  });
  run_recurrent(chosen_kernels().mixers.delta_net, op, input, positions, state, result);
  return AOTI_TORCH_SUCCESS;
}
