// Binds the kernels of routed experts to torch, for a decoder that runs one op at a time. These give the bits that the
// fused decoder gives. `ExtendedOps` and `ExpertsKernel` in kernels/interface.py say what each computes.
#include <algorithm>

#include "arguments.h"
#include "ops.h"
#include "routing.h"
#include "thread_pool.h"

namespace qtool {
namespace {

// `gates` may be left out, where only the experts matter.
GroupedChoices checked_choices(const Tensor& ids, Array gates, int64_t experts) {
  require(ids.is_int64_matrix() && ids.numel() > 0, "the chosen experts must be an int64 matrix");
  const float* const gate_values = gates.optional_floats(ids.numel());
  std::vector<Choice> choices(ids.numel());
  for (int64_t i = 0; i < ids.numel(); ++i) {
    require(ids.int64_at(i) >= 0 && ids.int64_at(i) < experts, "there is no such expert");
    choices[i] = {.expert = static_cast<int32_t>(ids.int64_at(i)), .gate = gate_values ? gate_values[i] : 0};
  }
  return GroupedChoices(choices, /*top_k=*/ids.size(1));
}

// Without the experts' weights, only their ids say how many there are. This bounds the memory for sorting by those.
constexpr int64_t kMostExperts = 1 << 16;

}  // namespace
}  // namespace qtool

using namespace qtool;

// The result is [tokens][2 top_k]: each token's experts as floats, and then their gates.
AOTITorchError aoti_torch_cpu_route(AtenTensorHandle logits, AtenTensorHandle* choice_bias, int64_t top_k,
                                    int64_t sigmoid, int64_t normalize, int64_t groups, int64_t top_groups,
                                    double scale, AtenTensorHandle* result) {
  const Activations input = activations_of(logits);
  const Routing routing{
      .experts = input.width,
      .top_k = top_k,
      .sigmoid = sigmoid != 0,
      .normalize = normalize != 0,
      .groups = groups,
      .top_groups = top_groups,
      .scale = static_cast<float>(scale),
      .choice_bias = array_of(choice_bias).optional_floats(input.width),
  };
  check_routing(routing);
  const std::vector<Choice> choices = route(routing, input.data, input.tokens);
  float* y = new_result(input.tokens, 2 * top_k, result);
  for (int64_t token = 0; token < input.tokens; ++token) {
    for (int64_t i = 0; i < top_k; ++i) {
      y[2 * token * top_k + i] = choices[token * top_k + i].expert;
      y[(2 * token + 1) * top_k + i] = choices[token * top_k + i].gate;
    }
  }
  return AOTI_TORCH_SUCCESS;
}

AOTITorchError aoti_torch_cpu_packed_experts(AtenTensorHandle x, AtenTensorHandle ids, AtenTensorHandle data,
                                             AtenTensorHandle* scales, AtenTensorHandle* zeros, AtenTensorHandle* bias,
                                             AtenTensorHandle* input_scale, int64_t experts, int64_t rounding,
                                             int64_t bits, int64_t levels, int64_t scaling, int64_t group_size,
                                             int64_t rows, AtenTensorHandle* result) {
  const Activations input = activations_of(x);
  const WeightArguments weight{
      .data = array_of(data),
      .scales = array_of(scales),
      .zeros = array_of(zeros),
      .bits = bits,
      .levels = levels,
      .scaling = scaling,
      .group_size = group_size,
      .rows = rows,
      .columns = input.width,
  };
  const StackedLinear stacked =
      checked_stacked_linear(experts, weight, array_of(bias), array_of(input_scale), rounding);
  const Tensor chosen(ids);
  const GroupedChoices choices = checked_choices(chosen, /*gates=*/{}, experts);
  const bool reads_tokens = input.tokens == chosen.size(0);
  require(reads_tokens || input.tokens == chosen.numel(), "the experts need an input for each token or each choice");

  const Kernels& kernels = chosen_kernels();
  std::vector<float> sorted(chosen.numel() * rows);
  ExpertsProduct op{
      .stacked = stacked,
      .batches = choices.batches.data(),
      .batch_count = std::ssize(choices.batches),
      .sources = reads_tokens ? choices.tokens.data() : choices.places.data(),
  };
  op.stacked.first.x = input.data;
  op.stacked.first.y = sorted.data();
  op.stacked.first.y_stride = rows;
  with_thread_pool([&] {
    if (reads_tokens) op.prepared = prepare_for_all(kernels, stacked, input.data, input.tokens);
    kernels.experts_product(op);
  });
  float* const y = new_result(chosen.numel(), rows, result);
  for (int64_t i = 0; i < chosen.numel(); ++i) std::copy_n(&sorted[i * rows], rows, y + choices.places[i] * rows);
  return AOTI_TORCH_SUCCESS;
}

AOTITorchError aoti_torch_cpu_combine(AtenTensorHandle y, AtenTensorHandle ids, AtenTensorHandle gates,
                                      AtenTensorHandle* shared, AtenTensorHandle* shared_gate,
                                      AtenTensorHandle* result) {
  const Activations outputs = activations_of(y);
  const Tensor chosen(ids);
  const GroupedChoices choices = checked_choices(chosen, array_of(gates), kMostExperts);
  require(outputs.tokens == chosen.numel(), "each choice needs one output");
  const int64_t tokens = chosen.size(0);
  const int64_t width = outputs.width;
  const float* const shared_outputs = array_of(shared).optional_floats(tokens * width);
  const float* const shared_logits = array_of(shared_gate).optional_floats(tokens);

  std::vector<float> sorted(outputs.tokens * width);
  for (int64_t i = 0; i < outputs.tokens; ++i) {
    std::copy_n(outputs.data + choices.places[i] * width, width, &sorted[i * width]);
  }
  const Kernels& kernels = chosen_kernels();
  float* const total = new_result(tokens, width, result);
  std::fill_n(total, tokens * width, 0.f);
  kernels.add_choices({
      .y = sorted.data(),
      .gates = choices.gates.data(),
      .targets = choices.tokens.data(),
      .total = total,
      .choices = outputs.tokens,
      .tokens = tokens,
      .width = width,
  });
  if (!shared_outputs) return AOTI_TORCH_SUCCESS;

  std::vector<float> shared_gates(tokens, 1.f);
  if (shared_logits) std::transform(shared_logits, shared_logits + tokens, shared_gates.begin(), sigmoid);
  kernels.add_choices({
      .y = shared_outputs,
      .gates = shared_gates.data(),
      .total = total,
      .choices = tokens,
      .tokens = tokens,
      .width = width,
  });
  return AOTI_TORCH_SUCCESS;
}

AOTITorchError aoti_torch_cpu_clamped_swiglu(AtenTensorHandle x, double alpha, double limit, AtenTensorHandle* result) {
  const Activations input = activations_of(x);
  require(input.width % 2 == 0, "expected a gate and a value of one width");
  const int64_t width = input.width / 2;
  const Kernels& kernels = chosen_kernels();
  kernels.clamped_swiglu(input.data, input.tokens, width, alpha, limit, new_result(input.tokens, width, result));
  return AOTI_TORCH_SUCCESS;
}
