// What the C interface does differently for a CPU and for a GPU. An artifact has cpu_device.cpp or cuda_device.cpp.
#pragma once

#include <torch/csrc/inductor/aoti_torch/c/shim.h>

#include <memory>
#include <string>

#include "failure.h"

namespace qtool {

using OwnedTensor = std::unique_ptr<AtenTensorOpaque, AOTITorchError (*)(AtenTensorHandle)>;

inline OwnedTensor own(AtenTensorHandle handle) { return {handle, aoti_torch_delete_tensor_object}; }

// torch prints the cause of a failure, and returns only that there was one.
inline void check_torch(AOTITorchError status, const char* action) {
  if (status != AOTI_TORCH_SUCCESS) throw Failure(QTOOL_FAILED, std::string("torch could not ") + action + ".");
}

namespace device {

// In each of these, `gpu` is the field of qtool_options.

// Makes the device the calling thread's current one, until the result is dropped.
std::shared_ptr<void> make_current(int32_t gpu);

// Returns the device's name, as AOTInductor takes it.
std::string name(int32_t gpu);

void* current_stream(int32_t gpu);

// These two take a contiguous tensor, and return when its values have arrived.
OwnedTensor from_host(OwnedTensor tensor, int32_t gpu);
OwnedTensor to_host(OwnedTensor tensor);

}  // namespace device
}  // namespace qtool
