// A checked view of a tensor, on torch's stable C interface alone.
#pragma once

#include <torch/csrc/inductor/aoti_torch/c/shim.h>

#include <stdexcept>
#include <string>

#include "kernels.h"

namespace qtool {

inline void require(bool holds, const char* message) {
  if (!holds) throw std::invalid_argument(std::string("qtool: ") + message);
}

class Tensor {
 public:
  explicit Tensor(AtenTensorHandle handle) : handle_(handle) {
    int32_t device = -1;
    aoti_torch_get_device_type(handle, &device);
    require(device == aoti_torch_device_type_cpu(), "tensors must be on the CPU");
    aoti_torch_get_dim(handle, &dims);
    aoti_torch_get_numel(handle, &count);
    aoti_torch_get_sizes(handle, &sizes);
    aoti_torch_get_strides(handle, &strides);
    aoti_torch_get_dtype(handle, &dtype);
    aoti_torch_get_data_ptr(handle, &data_);
  }

  // A new float32 matrix, which `*result` owns.
  static float* create(int64_t rows, int64_t columns, AtenTensorHandle* result) {
    const int64_t sizes[] = {rows, columns}, strides[] = {columns, 1};
    if (aoti_torch_empty_strided(2, sizes, strides, aoti_torch_dtype_float32(), aoti_torch_device_type_cpu(), 0, result))
      throw std::bad_alloc();
    void* data;
    aoti_torch_get_data_ptr(*result, &data);
    return static_cast<float*>(data);
  }

  Float float_type() const {
    if (dtype == aoti_torch_dtype_float16()) return Float::f16;
    if (dtype == aoti_torch_dtype_bfloat16()) return Float::bf16;
    require(dtype == aoti_torch_dtype_float32(), "expected a float tensor");
    return Float::f32;
  }

  int64_t byte_count() const { return count * aoti_torch_dtype_element_size(dtype); }

  // The memory of a contiguous tensor that has exactly this many bytes.
  uint8_t* bytes(int64_t size) const {
    bool contiguous = false;
    aoti_torch_is_contiguous(handle_, &contiguous);
    require(contiguous, "expected a contiguous tensor");
    require(byte_count() == size, "a tensor has the wrong size");
    return static_cast<uint8_t*>(data_);
  }

  const float* floats(int64_t size) const {
    require(dtype == aoti_torch_dtype_float32(), "activations must be float32");
    return reinterpret_cast<const float*>(bytes(4 * size));
  }

  const float* matrix() const {
    require(dims == 2 && count > 0, "expected a matrix that is not empty");
    return floats(count);
  }

  // Element i of an int64 tensor that is one row, at any stride.
  int64_t index(int64_t i) const { return static_cast<const int64_t*>(data_)[i * strides[dims - 1]]; }
  bool is_index_row() const { return dtype == aoti_torch_dtype_int64() && dims > 0 && sizes[dims - 1] == count; }

  int64_t dims, count, *sizes, *strides;
  int32_t dtype;

 private:
  AtenTensorHandle handle_;
  void* data_;
};

}  // namespace qtool
