// Binds the kernels of mixer_kernels.h to torch, for a decoder that runs one op at a time. The caller owns each state.
// Inside an artifact that is a stub, whose memory attached_memory.h provides.
#include "mixer_ops.h"

#include "attention_arguments.h"
#include "thread_pool.h"

using namespace qtool;

// This is one attention layer, for one sequence. `rope` is that layer's own table, [capacity][head_dim].
AOTITorchError aoti_torch_cpu_cached_attention(AtenTensorHandle qkv, AtenTensorHandle input_pos,
                                               AtenTensorHandle rope, AtenTensorHandle cache,
                                               AtenTensorHandle* q_norm, AtenTensorHandle* k_norm, int64_t heads,
                                               int64_t kv_heads, int64_t window, double eps,
                                               AtenTensorHandle* kv_scales, double softcap, AtenTensorHandle* result) {
  const Activations input = activations_of(qkv);
  const Activations rope_table = activations_of(rope);
  const Array cache_array = array_of(cache);
  Attention op = checked_attention({
      .qkv_width = input.width,
      .capacity = rope_table.tokens,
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
  });
  op.qkv = input.data;
  op.tokens = input.tokens;
  op.rope = rope_table.data;
  op.start = Positions(input_pos, input.tokens).checked_start(/*first_token=*/0, input.tokens, op.capacity);
  op.cache = state_memory(cache_array, cache_bytes(op));
  const Kernels& kernels = chosen_kernels();
  op.y = new_result(op.tokens, heads * op.head_dim, result);
  with_thread_pool([&] { kernels.mixers.attention(op); });
  return AOTI_TORCH_SUCCESS;
}
