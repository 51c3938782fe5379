// A GPU's artifact links to libtorch, which holds its tensors and its streams.
#define USE_CUDA  // With this, torch's header declares its functions for CUDA. It needs no header of NVIDIA's.

#include "device.h"

namespace qtool::device {
namespace {

// torch keeps a device's index in one signed byte, in which a greater one would name another device.
constexpr int32_t kLastIndex = 127;

// The copy is queued on the current stream, after the model's own work, and is waited for.
OwnedTensor copy_to(const OwnedTensor& tensor, int32_t device_type, int32_t device_index) {
  int64_t dims;
  int64_t* sizes;
  int64_t* strides;
  int32_t dtype;
  aoti_torch_get_dim(tensor.get(), &dims);
  aoti_torch_get_sizes(tensor.get(), &sizes);
  aoti_torch_get_strides(tensor.get(), &strides);
  aoti_torch_get_dtype(tensor.get(), &dtype);
  AtenTensorHandle handle;
  check_torch(aoti_torch_empty_strided(dims, sizes, strides, dtype, device_type, device_index, &handle),
              "allocate a tensor");
  OwnedTensor copy = own(handle);
  check_torch(aoti_torch_copy_(handle, tensor.get(), /*non_blocking=*/0), "copy between the host and the GPU");
  return copy;
}

}  // namespace

std::shared_ptr<void> make_current(int32_t gpu) {
  CUDAGuardHandle guard;
  if (gpu < 0 || gpu > kLastIndex || aoti_torch_create_cuda_guard(gpu, &guard) != AOTI_TORCH_SUCCESS) {
    throw Failure(QTOOL_FAILED, "torch cannot use GPU " + std::to_string(gpu) + ". Check the option gpu.");
  }
  return {guard, aoti_torch_delete_cuda_guard};
}

std::string name(int32_t gpu) { return "cuda:" + std::to_string(gpu); }

void* current_stream(int32_t gpu) {
  void* stream;
  check_torch(aoti_torch_get_current_cuda_stream(gpu, &stream), "find the GPU's stream");
  return stream;
}

OwnedTensor from_host(OwnedTensor tensor, int32_t gpu) { return copy_to(tensor, aoti_torch_device_type_cuda(), gpu); }

OwnedTensor to_host(OwnedTensor tensor) { return copy_to(tensor, aoti_torch_device_type_cpu(), /*device_index=*/0); }

}  // namespace qtool::device
