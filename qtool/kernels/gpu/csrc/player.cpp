// A CUDA artifact's one op, which replays the launch plan that is linked in beside it.
//
// export/aoti/cuda.py compiles this file, and defines REPLAY as the name by which Inductor calls the op. The
// tests build it without USE_CUDA, to run on the CPU against a stand-in for the driver.
#include <torch/csrc/inductor/aoti_torch/c/shim.h>

#include <map>
#include <memory>
#include <mutex>
#include <vector>

#include "loaded_plan.h"

asm(R"(.pushsection .rodata
.balign 64
qtool_plan: .incbin "plan.bin"
.popsection)");
extern "C" __attribute__((visibility("hidden"))) const int64_t qtool_plan[];

namespace {

using Tensor = std::unique_ptr<AtenTensorOpaque, AOTITorchError (*)(AtenTensorHandle)>;

Tensor new_matrix(int64_t rows, int64_t columns, int32_t dtype, int32_t device_type, int32_t device_index) {
  const int64_t sizes[] = {rows, columns};
  const int64_t strides[] = {columns, 1};
  AtenTensorHandle handle;
  const auto status = aoti_torch_empty_strided(2, sizes, strides, dtype, device_type, device_index, &handle);
  require(status == AOTI_TORCH_SUCCESS, "out of memory");
  return {handle, aoti_torch_delete_tensor_object};
}

void* data_of(AtenTensorHandle tensor) {
  void* data;
  aoti_torch_get_data_ptr(tensor, &data);
  return data;
}

DeviceAddress address_of(AtenTensorHandle tensor) { return reinterpret_cast<DeviceAddress>(data_of(tensor)); }

struct IntegerMatrix {
  int64_t rows;
  std::vector<int64_t> values;
};

constexpr char kExpectedInputs[] = "tokens must be int64 [R, S] and input_pos int64 [R * S], with at least 1 token";

// Copies an int64 vector or matrix to the host, from any device and at any strides. A vector is one row.
IntegerMatrix read_integers(AtenTensorHandle tensor) {
  int32_t dtype;
  int64_t count;
  int64_t dimensions;
  int64_t* sizes;
  aoti_torch_get_dtype(tensor, &dtype);
  aoti_torch_get_numel(tensor, &count);
  aoti_torch_get_dim(tensor, &dimensions);
  aoti_torch_get_sizes(tensor, &sizes);
  require(dtype == aoti_torch_dtype_int64() && count > 0 && (dimensions == 1 || dimensions == 2), kExpectedInputs);

  const int64_t rows = dimensions == 2 ? sizes[0] : 1;
  const Tensor copy = new_matrix(rows, count / rows, dtype, aoti_torch_device_type_cpu(), 0);
  const auto status = aoti_torch_copy_(copy.get(), tensor, /*non_blocking=*/0);
  require(status == AOTI_TORCH_SUCCESS, "the tokens cannot be read from their device");
  const auto* values = static_cast<const int64_t*>(data_of(copy.get()));
  return {rows, std::vector<int64_t>(values, values + count)};
}

Handle current_stream([[maybe_unused]] int32_t device_index) {
  Handle stream = nullptr;
#ifdef USE_CUDA
  const auto status = aoti_torch_get_current_cuda_stream(device_index, &stream);
  require(status == AOTI_TORCH_SUCCESS, "torch has no stream for the device");
#endif
  return stream;
}

// Inductor gives an op no place for state. But each loaded copy of an artifact has weights of its own, so
// their address names the copy, and its state lives exactly as long as they do. The map itself is never
// destroyed, since a copy may be dropped late in the process's exit.
std::mutex plans_mutex;
auto& plans_by_weights = *new std::map<DeviceAddress, std::unique_ptr<LoadedPlan>>;

LoadedPlan& plan_of(DeviceAddress weights) {
  const std::lock_guard<std::mutex> lock(plans_mutex);
  std::unique_ptr<LoadedPlan>& plan = plans_by_weights[weights];
  if (!plan) plan = std::make_unique<LoadedPlan>(qtool_plan, weights);
  return *plan;
}

// Hands over the plan whose weights are at this address, if there is one.
std::unique_ptr<LoadedPlan> take_plan(void* memory) {
  const std::lock_guard<std::mutex> lock(plans_mutex);
  auto entry = plans_by_weights.extract(reinterpret_cast<DeviceAddress>(memory));
  return entry ? std::move(entry.mapped()) : nullptr;
}

}  // namespace

// Inductor frees the weights when a copy is dropped, and the linker's --wrap sends that call here. The plan goes
// with them. Otherwise its cache would stay on the GPU, and pass to the next copy that got the same address.
#ifdef USE_CUDA
extern "C" int __real_cudaFree(void*);
extern "C" __attribute__((visibility("hidden"))) int __wrap_cudaFree(void* memory) {
  const auto plan = take_plan(memory);
  return __real_cudaFree(memory);  // This waits for the device, so the plan is idle when it is destroyed.
}
#else
extern "C" void __real_free(void*);
extern "C" __attribute__((visibility("hidden"))) void __wrap_free(void* memory) {
  const auto plan = take_plan(memory);
  __real_free(memory);
}
#endif

// `tokens` [R, S] is read row by row, as consecutive positions of the one sequence. Row r of the result
// [R, vocab_size] holds the logits after the last token of row r.
extern "C" AOTITorchError REPLAY(AtenTensorHandle tokens, AtenTensorHandle input_pos, AtenTensorHandle weights,
                                 int64_t vocab_size, AtenTensorHandle* result) {
  const IntegerMatrix ids = read_integers(tokens);
  const IntegerMatrix positions = read_integers(input_pos);
  require(positions.rows == 1, kExpectedInputs);
  LoadedPlan& plan = plan_of(address_of(weights));
  plan.check(ids.values, positions.values);

  int32_t device_type;
  int32_t device_index;
  aoti_torch_get_device_type(weights, &device_type);
  aoti_torch_get_device_index(weights, &device_index);
  Tensor logits = new_matrix(ids.rows, vocab_size, aoti_torch_dtype_float32(), device_type, device_index);
  plan.run(ids.values, positions.values[0], ids.rows, address_of(logits.get()), current_stream(device_index));
  *result = logits.release();
  return AOTI_TORCH_SUCCESS;
}
